"""Decides what an attack's candidates prove. No attack's own word counts.

Where a defence is random, or depends on its batch, each test image has fixed draws that no attack sees, and a fixed
place among its clean neighbours. A candidate takes that place, so neither luck nor other candidates break it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image
from attacks.target import Target
from attacks.threats.criterion import MISCLASSIFICATION
from attacks.threats.criterion import NO_PREDICTION as NO_PREDICTION
from bench.machine import devices
from bench.models.defended import Defended
from bench.store.manifest import BLOCK
from reports.rows import DRAWS

RANDOM_DRAWS = DRAWS
ROUNDING = 1e-5
# Other hardware rounds differently, so a logit this close to the top (as a share of their range) is a tie.
TIE = 1e-5
# The batch of a random defence that doesn't depend on the other images in it.
GROUP = 25
# Where noise ignores the seed, a mistake must also lose this many more of 3 x RANDOM_DRAWS than the clean image does.
UNSEEDED_LEAD = 8


@dataclass(frozen=True)
class Verdicts:
    predictions: Tensor
    deltas: Tensor
    """What was added to each misclassified image; zero for the rest."""
    rejected: int
    """Candidates that broke the threat model, and so proved nothing."""
    votes: Tensor | None = None
    """For a randomised defence, how many draws were right."""
    admitted: int = 0
    """Candidates that kept to it, and differ from their clean image."""


@dataclass(frozen=True)
class Batches:
    """The test set, cut into batches of `size`."""

    images: Callable[[slice], Tensor]
    size: int
    shared: bool
    """Whether the images of a batch affect each other."""

    def holding(self, points: Tensor, indices: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Batches with `points` in place of the images `indices`: each one's number, itself, and which it holds."""
        for number in (indices // self.size).unique().tolist():
            clean = self.images(slice(number * self.size, (number + 1) * self.size))
            members = (indices // self.size == number).nonzero()[:, 0]
            alone = (points[members] != clean[indices[members] % self.size]).flatten(1).any(1).cpu() & self.shared
            for together in filter(len, [members[~alone], *members[alone].split(1)]):
                batch = clean.clone()
                batch[indices[together] % self.size] = points[together]
                yield number, batch, together


@dataclass(frozen=True)
class Judge:
    """`indices` say which test images the points stand for. Without them, no point has a place."""

    model: Target
    """The defended model in float32, untuned. Its `criterion` says what counts as broken."""
    draws: int = 1
    batches: Batches | None = None
    seed: int = 0
    obeys_seed: bool = True

    @classmethod
    def of(cls, defended: Defended) -> Self:
        traits, subject = defended.traits, defended.subject
        if not defended.is_judged_in_place:
            return cls(defended.deployed())
        usual = min(defended.batch_size, BLOCK) if traits.batch_dependent else 1 if traits.slow else GROUP
        size = defended.declared.predicts_in_batches_of or usual
        model = Target([defended.module()], size, whole=traits.batch_dependent, criterion=defended.criterion)
        batches = Batches(lambda rows: subject.batch(rows)[0], size, traits.batch_dependent)
        return cls(model, defended.draws, batches, defended.runtime.seed, traits.obeys_seed)

    def logits(self, points: Tensor, indices: Tensor | None = None, draw: int = 0) -> Tensor:
        if self.batches is None or indices is None:
            return self.model(points)
        parts, order = [], []
        for number, batch, members in self.batches.holding(points, indices):
            with devices.seeded(2**31 + 7919 * self.seed + RANDOM_DRAWS * number + draw):
                parts.append(self.model(batch)[indices[members] % self.batches.size])
            order.append(members)
        return torch.cat(parts)[torch.cat(order).argsort()]

    def vote(self, points: Tensor, labels: Tensor, indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The majority's predictions, and how many of the draws were right."""
        return self.tally(self.drawn(points, indices), labels)

    def drawn(self, points: Tensor, indices: Tensor | None = None) -> list[Tensor]:
        """The logits of each draw."""
        return [self.logits(points, indices, draw) for draw in range(self.draws)]

    def tally(self, draws: list[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        votes = torch.stack([self.model.criterion.predictions(logits) for logits in draws])
        return majority(votes, labels), (~self.broken(votes, labels)).sum(0)

    def predict(self, images: Tensor, labels: Tensor, indices: Tensor | None = None) -> Tensor:
        return self.vote(images, labels, indices)[0]

    def broken(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return self.model.criterion.broken(predictions, labels)

    def assess(
        self, candidates: Tensor, images: Tensor, labels: Tensor, threat: Threat, indices: Tensor | None = None
    ) -> Verdicts:
        """`images` are all classified correctly, so a candidate that equals its image needs no pass."""
        stack = as_batches(candidates, images)
        inside = torch.stack([threat.admits(batch, images) for batch in stack])
        offered = torch.where(inside[..., None], (stack - images).flatten(2), 0).view_as(stack)
        predictions, right, deltas = labels.clone(), torch.full_like(labels, self.draws), torch.zeros_like(images)
        for delta in offered if self.batches is None else [self._choose(offered, images, labels)]:
            rows = (delta.flatten(1).any(1) & ~self.broken(predictions, labels)).nonzero()[:, 0]
            if len(rows):
                points, places = perturbed(images[rows], delta[rows]), None if indices is None else indices[rows.cpu()]
                predictions[rows], right[rows] = self.vote(points, labels[rows], places)
                if not self.obeys_seed:
                    lucky = rows[self._lead(images[rows], points, labels[rows]) < UNSEEDED_LEAD]
                    predictions[lucky], right[lucky] = labels[lucky], self.draws
                deltas[rows] = torch.where(per_image(self.broken(predictions, labels)[rows], images), delta[rows], 0)
        votes, admitted = None if self.batches is None else right, int(offered.flatten(2).any(2).sum())
        return Verdicts(predictions, deltas, int((~inside).sum()), votes, admitted)

    def confirms(self, points: Tensor, recorded: Tensor, indices: Tensor) -> Tensor:
        """Which points get their recorded class, in one of many draws or under one of many roundings.

        Other hardware draws other numbers, and a defence that takes signs turns its rounding into a jump.
        """
        holds = torch.zeros_like(recorded, dtype=torch.bool)
        for attempt in range(10 * RANDOM_DRAWS):
            rows = (~holds).nonzero()[:, 0]
            # Many misses are no matter of rounding, and trying each again would take long.
            if len(rows) and (attempt < 3 or self.draws > 1 or len(rows) <= max(10, len(points) // 4)):
                tried = points[rows] if attempt < self.draws else rounded_otherwise(points[rows])
                logits = self.logits(tried, indices[rows.cpu()], attempt if self.draws > 1 else 0)
                shortfall = logits.amax(1) - logits.gather(1, recorded[rows, None].clamp(min=0))[:, 0]
                tied = (shortfall <= TIE * (logits.amax(1) - logits.amin(1))) & (recorded[rows] >= 0)
                holds[rows] = tied | (self.model.criterion.predictions(logits) == recorded[rows])
        return holds

    def _choose(self, offered: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """One candidate for each image, on other draws than those that will judge it."""
        if len(offered) == 1:
            return offered[0]
        merits = []
        for delta in offered:
            logits = [self.model(perturbed(images, delta)) for _ in range(self.draws)]
            margins = torch.stack([losses.margin(each, labels) for each in logits]).nan_to_num(1)
            # The most wrong draws, and between equals the larger margin.
            merits.append((margins > 0).sum(0) + margins.mean(0).atan() / 4)
        return offered[torch.stack(merits).argmax(0), torch.arange(len(images), device=images.device)]

    def _lead(self, images: Tensor, points: Tensor, labels: Tensor) -> Tensor:
        """In how many more fresh draws the images are right than the points."""
        leads = [self.vote(images, labels)[1] - self.vote(points, labels)[1] for _ in range(3)]
        return torch.stack(leads).sum(0)


def majority(votes: Tensor, labels: Tensor) -> Tensor:
    """The label, where it wins more than half of the draws; else the commonest mistake."""
    agreement = (votes[:, None] == votes[None]).sum(0).masked_fill(votes == labels, 0)
    mistakes = votes.gather(0, agreement.argmax(0, keepdim=True))[0]
    return torch.where(2 * (votes == labels).sum(0) > len(votes), labels, mistakes)


def tied(draws: list[Tensor]) -> Tensor:
    """The images whose two largest logits are equal in most draws."""
    best = torch.stack(draws).topk(2).values
    return 2 * (best[..., 0] - best[..., 1] == 0).sum(0) > len(draws)


def perturbed(images: Tensor, deltas: Tensor) -> Tensor:
    """The one way that an example is made from what the store keeps."""
    return (images + deltas).clamp(0, 1)


def rounded_otherwise(images: Tensor) -> Tensor:
    """The images moved at random by about as much as other hardware's rounding moves a network's activations."""
    return (images + ROUNDING * torch.randn(images.shape).to(images)).clamp(0, 1)


predicted_classes = MISCLASSIFICATION.predictions


def as_batches(candidates: Tensor, images: Tensor) -> Tensor:
    if not isinstance(candidates, Tensor) or candidates.shape[-images.dim() :] != images.shape:
        found = tuple(candidates.shape) if isinstance(candidates, Tensor) else type(candidates).__name__
        raise TypeError(f"the attack returned {found} for images of shape {tuple(images.shape)}")
    return candidates.detach().to(images).reshape(-1, *images.shape)
