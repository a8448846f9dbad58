"""Decides what an attack's candidates prove. No attack's own word counts.

Where a defence is random, or depends on its batch, each test image has fixed draws that no attack sees, and a fixed
place among its clean neighbours. A candidate takes that place, so neither luck nor other candidates break it.
One that remembers answers from the state that the clean batches before that one have left.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image
from attacks.target import Target
from attacks.threats.criterion import NO_PREDICTION as NO_PREDICTION
from bench.machine import devices
from bench.models.defended import DefendedModel
from reports.rows import BLOCK, DRAWS

RANDOM_DRAWS = DRAWS
# Keeps the seeds of draws beyond those apart from any other batch's.
FURTHER_DRAWS = 10_000_019
ROUNDING = 1e-5
# Other hardware rounds differently, so a logit this close to the top (as a share of their range) is a tie.
TIE = 1e-5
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
    seek: Callable[[int], None] = lambda number: None
    """Told a batch's number before the model gets it."""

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
    every_draw: bool = False
    """Whether one wrong draw breaks an image, as the attacker sends it once for each. Else the majority decides."""

    @classmethod
    def of(cls, defended: DefendedModel) -> Self:
        traits = defended.traits
        model_and_data = defended.model_and_data
        if not defended.is_judged_in_place:
            return cls(defended.deployed())
        usual = min(defended.batch_size, BLOCK) if traits.batch_dependent else traits.effort.judged_together
        size = defended.batch_size if traits.memory else defended.declared.predicts_in_batches_of or usual
        model = Target([defended.module()], size, whole=traits.depends_on_others, criterion=defended.criterion)
        batches = Batches(lambda rows: model_and_data.batch(rows)[0], size, traits.depends_on_others)
        if defended.memory:
            batches = replace(batches, seek=defended.memory.seek)
        every_draw = traits.randomized and defended.runtime.tries is not None
        return cls(model, defended.draws, batches, defended.runtime.seed, traits.obeys_seed, every_draw)

    @property
    def counts_votes(self) -> bool:
        """Under `every_draw` an image is left at its first wrong one, so its count would say little."""
        return self.draws > 1 and not self.every_draw

    def logits(self, points: Tensor, indices: Tensor | None = None, draw: int = 0) -> Tensor:
        if self.batches is None or indices is None:
            return self.model(points)
        parts = []
        order = []
        for number, batch, members in self.batches.holding(points, indices):
            parts.append(self.in_place_of(number, batch, draw)[indices[members] % self.batches.size])
            order.append(members)
        return torch.cat(parts)[torch.cat(order).argsort()]

    def in_place_of(self, number: int, batch: Tensor, draw: int = 0) -> Tensor:
        """The logits of a whole batch, which stands for the test set's batch of that number."""
        assert self.batches is not None
        self.batches.seek(number)
        further, draw = divmod(draw, RANDOM_DRAWS)
        with devices.seeded(2**31 + 7919 * self.seed + RANDOM_DRAWS * number + draw + FURTHER_DRAWS * further):
            return self.model(batch)

    def vote(self, points: Tensor, labels: Tensor, indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The predictions that count, and how many of the draws were right."""
        return self.tally(self.drawn(points, indices), labels)

    def drawn(self, points: Tensor, indices: Tensor | None = None) -> list[Tensor]:
        """The logits of each draw."""
        return [self.logits(points, indices, draw) for draw in range(self.draws)]

    def tally(self, draws: list[Tensor], labels: Tensor, attacked: bool = False) -> tuple[Tensor, Tensor]:
        """To refuse a clean image is to lose it. To refuse an `attacked` one is as good as the right answer."""
        votes = torch.stack([self.model.criterion.predictions(logits) for logits in draws])
        broken = self.broken(votes, labels)
        votes = torch.where(broken, votes, labels) if attacked else votes
        predictions = majority(votes, labels)
        if self.every_draw:
            predictions = torch.where(broken.any(0), votes.gather(0, broken.int().argmax(0)[None])[0], predictions)
        return predictions, (votes == labels).sum(0)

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
        predictions = labels.clone()
        right = torch.full_like(labels, self.draws)
        deltas = torch.zeros_like(images)
        for delta in offered if self.batches is None else [self._choose(offered, images, labels)]:
            rows = (delta.flatten(1).any(1) & ~self.broken(predictions, labels)).nonzero()[:, 0]
            if len(rows):
                points = perturbed(images[rows], delta[rows])
                places = None if indices is None else indices[rows.cpu()]
                predictions[rows], right[rows] = self.tally(self.drawn(points, places), labels[rows], attacked=True)
                if not self.obeys_seed and not self.every_draw:
                    lucky = rows[self._lead(images[rows], points, labels[rows]) < UNSEEDED_LEAD]
                    predictions[lucky] = labels[lucky]
                    right[lucky] = self.draws
                deltas[rows] = torch.where(per_image(self.broken(predictions, labels)[rows], images), delta[rows], 0)
        votes = None if self.batches is None else right
        admitted = int(offered.flatten(2).any(2).sum())
        return Verdicts(predictions, deltas, int((~inside).sum()), votes, admitted)

    def confirms(self, points: Tensor, recorded: Tensor, indices: Tensor) -> Tensor:
        """Which points get their recorded class, in one of many draws or under one of many roundings.

        Other hardware draws other numbers, and a defence that takes signs turns its rounding into a jump.
        """
        holds = torch.zeros_like(recorded, dtype=torch.bool)
        is_random = self.draws > 1 or self.every_draw
        for attempt in range(10 * max(RANDOM_DRAWS, self.draws)):
            rows = (~holds).nonzero()[:, 0]
            # Many misses are no matter of rounding, and trying each again would take long.
            if len(rows) and (attempt < 3 or is_random or len(rows) <= max(10, len(points) // 4)):
                tried = points[rows] if attempt < self.draws else rounded_otherwise(points[rows])
                logits = self.logits(tried, indices[rows.cpu()], attempt if is_random else 0)
                columns = recorded[rows].masked_fill(recorded[rows] < 0, logits.shape[1] - 1)  # a refusal is the last
                shortfall = logits.amax(1) - logits.gather(1, columns[:, None])[:, 0]
                tied = (shortfall <= TIE * self.model.criterion.spread(logits)) & (recorded[rows] != NO_PREDICTION)
                holds[rows] = tied | (self.model.criterion.predictions(logits) == recorded[rows])
        return holds

    def _choose(self, offered: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """One candidate for each image, on other draws than those that will judge it."""
        if len(offered) == 1:
            return offered[0]
        merits = []
        for delta in offered:
            logits = [self.model(perturbed(images, delta)) for _ in range(self.draws)]
            margins = torch.stack([losses.margin(self.model.scores(each), labels) for each in logits]).nan_to_num(1)
            wrong = torch.stack([self.model.broken(each, labels) for each in logits]) & (margins > 0)
            # The most wrong draws, and between equals the larger margin.
            merits.append(wrong.sum(0) + margins.mean(0).atan() / 4)
        return offered[torch.stack(merits).argmax(0), torch.arange(len(images), device=images.device)]

    def _lead(self, images: Tensor, points: Tensor, labels: Tensor) -> Tensor:
        """In how many more fresh draws the images are right than the points."""

        def right(batch: Tensor) -> Tensor:
            return self.tally(self.drawn(batch), labels, attacked=True)[1]

        return torch.stack([right(images) - right(points) for _ in range(3)]).sum(0)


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


def as_batches(candidates: Tensor, images: Tensor) -> Tensor:
    if not isinstance(candidates, Tensor) or candidates.shape[-images.dim() :] != images.shape:
        found = tuple(candidates.shape) if isinstance(candidates, Tensor) else type(candidates).__name__
        raise TypeError(f"the attack returned {found} for images of shape {tuple(images.shape)}")
    return candidates.detach().to(images).reshape(-1, *images.shape)
