"""Decides which images an attack has broken. An attack only proposes candidates, and its own word never counts.

Where a defence is random, or depends on its batch, each test image has fixed draws that no attack sees, and a fixed
place among its clean neighbours. A candidate takes that place, so neither luck nor other candidates break the image.
A defence that remembers answers from the state that the earlier clean batches have left. `expectation.py` scores a
random defence from the judge's draws.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image
from attacks.target import Target
from attacks.threats.criterion import NO_PREDICTION
from bench.evaluation.clean_batches import CleanBatches
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.notes import Traits
from reports.constants import BLOCK


@dataclass(frozen=True)
class Assessment:
    """What the judge made of an attack's candidates for some images."""

    is_kept: Tensor
    """Which images have a candidate that counts: it breaks the image, or harms a random defence the most so far."""
    predictions: Tensor
    """The prediction for each such candidate, and the label for the rest."""
    deltas: Tensor
    """The perturbation of each such candidate; zero for the rest."""
    rejected: int
    """How many candidates lay outside the threat model, and so proved nothing."""
    admitted: int
    """How many candidates lay inside the threat model, and differed from their clean image."""
    votes: Tensor | None = None
    """For an expected accuracy: in how many scoring draws each kept candidate was classified correctly."""
    merits: Tensor | None = None
    """For an expected accuracy: the merit of each image's best point, as in `expectation.Trial`."""
    margins: Tensor | None = None
    """Otherwise: how far the best wrong class lies above the true one, at each kept candidate."""


@dataclass(frozen=True)
class Judge:
    """Gives a defended model's predictions that count, for clean images and for an attack's candidates.

    Most methods take `indices`: for each point, the index in the test set of the image that it stands for. They fix the
    point's neighbours and random draws. Without them the model is simply called.
    """

    model: Target
    """The defended model in float32, untuned. Its `criterion` says what counts as broken."""
    draws: int = 1
    """How often a random defence is asked about each point that is scored."""
    batches: CleanBatches | None = None
    """Each test image's fixed place. None for a model whose answer depends on the image alone."""
    seed: int = 0
    every_draw: bool = False
    """Whether one wrong draw breaks an image, as under `--tries`."""
    choosing_draws: int = 0
    """For an expected accuracy: the further draws on which one candidate is chosen for each image. Otherwise 0."""

    @classmethod
    def of(cls, defended: DefendedModel) -> Self:
        """Builds the judge, which makes the predictions that count towards accuracy, for one defended model.

        If earlier tests found the model random, batch-dependent or stateful, each test image gets a fixed position in a
        fixed batch, and fixed seeds, so that only a perturbation can change its answer. Any other model is simply
        called.
        """
        if not defended.is_judged_in_place:
            return cls(defended.judged_target())
        traits = defended.traits
        size = _judged_batch_size(defended)
        # Where images affect each other, a batch is passed `whole`, and is never split to save memory.
        model = Target([defended.module()], size, whole=traits.depends_on_others, criterion=defended.criterion)

        def load(rows: slice) -> Tensor:
            """A range of the clean test images, as the fixed neighbours among which a point is classified."""
            images, _ = defended.model_and_data.batch(rows)
            return images

        batches = CleanBatches(load, size, images_interact=traits.depends_on_others)
        if defended.memory:  # a stateful defence: `seek` restores the state in which it meets a given batch
            batches = replace(batches, seek=defended.memory.seek)
        judge = cls(model, batches=batches, seed=defended.runtime.seed)
        if not traits.randomized:
            return judge
        if defended.runtime.tries:  # the attacker may resend an image, so one wrong answer breaks it
            return replace(judge, draws=defended.runtime.tries, every_draw=True)
        return replace(judge, draws=scoring_draws(traits), choosing_draws=choosing_draws(traits))

    def predict(self, images: Tensor, labels: Tensor, indices: Tensor | None = None, draw: int = 0) -> Tensor:
        """One prediction for each unattacked image, from which an accuracy is counted. A refusal is wrong here.

        A random defence is asked once, under the seed `draw`, unless the attacker may resend an image. `indices`, the
        images' places in the test set, fix their batches and seeds.
        """
        draws = self.logits_of_draws(images, indices) if self.every_draw else [self.logits(images, indices, draw)]
        predictions, _ = self.tally(draws, labels)
        return predictions

    def broken(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Which predictions are a success for the attacker: the wrong classes. A detector's refusal is no success."""
        return self.model.criterion.broken(predictions, labels)

    def assess(
        self, candidates: Tensor, images: Tensor, labels: Tensor, threat: Threat, indices: Tensor | None = None
    ) -> Assessment:
        """Decides which images an attack has broken, by classifying its candidates, as its own word isn't trusted.

        A candidate outside the threat model is ignored.

        Args:
            candidates: One batch shaped like `images`, or a stack of such batches.
            images: Clean images that are all classified correctly, so a candidate that equals its image needs no pass.
            labels: Their labels.
            threat: What the attacker may do to an image.
            indices: The images' indices in the test set.
        """
        offered, rejected = offered_deltas(candidates, images, threat)
        # A defence that is run in fixed batches, such as a random one, gets one candidate for each image: each further
        # one would be another chance of a lucky mistake.
        to_judge = offered if self.batches is None else [self._most_promising(offered, images, labels)]

        predictions = labels.clone()
        breaking_deltas = torch.zeros_like(images)
        margins = images.new_zeros(len(images))
        for deltas in to_judge:
            is_perturbed = deltas.flatten(1).any(1)
            rows = (is_perturbed & ~self.broken(predictions, labels)).nonzero().flatten()
            if not len(rows):
                continue
            points = perturbed(images[rows], deltas[rows])
            draws = self.logits_of_draws(points, None if indices is None else indices[rows.cpu()])
            predictions[rows], _ = self.tally(draws, labels[rows], attacked=True)
            is_broken = self.broken(predictions[rows], labels[rows])
            breaking_deltas[rows] = torch.where(per_image(is_broken, images), deltas[rows], 0)
            by_draw = torch.stack([losses.margin(self.model.scores(logits), labels[rows]) for logits in draws])
            margins[rows] = by_draw.amax(0).to(margins)
        admitted = int(offered.flatten(2).any(2).sum())
        is_broken = self.broken(predictions, labels)
        return Assessment(is_broken, predictions, breaking_deltas, rejected, admitted, margins=margins)

    def confirms(self, points: Tensor, recorded: Tensor, indices: Tensor) -> Tensor:
        """Which stored points get their `recorded` class again, for checking that stored results still hold.

        One match in many attempts, under other seeds or with tiny input noise, is enough. That is because other
        hardware draws other numbers, and a defence that takes the sign of a gradient turns that hardware's rounding
        into a jump. `indices` gives each point's image in the test set.
        """
        is_confirmed = torch.zeros_like(recorded, dtype=torch.bool)
        # Under `--tries 1` there is one draw, and only `every_draw` shows that the defence is random.
        is_random = self.draws > 1 or self.every_draw
        for attempt in range(10 * max(9, self.draws)):
            rows = (~is_confirmed).nonzero().flatten()
            # If many points still miss after three attempts, rounding isn't the cause, and going on would take long.
            is_hopeless = not is_random and attempt >= 3 and len(rows) > max(10, len(points) // 4)
            if not len(rows) or is_hopeless:
                break
            # The first attempts repeat the recorded calls exactly. Later ones add noise.
            tried = points[rows] if attempt < self.draws else with_rounding_noise(points[rows])
            logits = self.logits(tried, indices[rows.cpu()], draw=attempt if is_random else 0)
            is_confirmed[rows] = self._predicts_or_ties(logits, recorded[rows])
        return is_confirmed

    def logits_of_draws(self, points: Tensor, indices: Tensor | None = None) -> list[Tensor]:
        """The points' logits in each scoring draw of a random defence. Any other is called once."""
        return [self.logits(points, indices, draw) for draw in range(self.draws)]

    def logits(self, points: Tensor, indices: Tensor | None = None, draw: int = 0) -> Tensor:
        """The defended model's logits for `points`. `draw` picks one of the fixed seeds of a random defence.

        For a random, batch-dependent or stateful defence, each point is swapped into a fixed clean batch in place of
        its test image, which `indices` gives. So it meets the same noise and neighbours as that image did.
        """
        if self.batches is None or indices is None:
            return self.model(points)
        parts = []
        members = []
        for batch in self.batches.filled_with(points, indices):
            batch_logits = self.logits_of_batch(batch.number, batch.images, draw)
            parts.append(batch_logits[batch.positions])
            members.append(batch.members)
        # The logits came batch by batch, and are put back in the order of `points`.
        original_order = torch.cat(members).argsort()
        return torch.cat(parts)[original_order]

    def logits_of_batch(self, number: int, images: Tensor, draw: int = 0) -> Tensor:
        """The logits for `images`, run as the test set's batch `number`, so that clean and attacked runs are alike.

        A stateful defence is first put in the state that the earlier clean batches leave. A random one gets the fixed
        seed for this batch and this repeat, `draw`.
        """
        assert self.batches is not None
        self.batches.seek(number)
        with devices.seeded(_seed_of_draw(self.seed, number, draw)):
            return self.model(images)

    def tally(self, draws: list[Tensor], labels: Tensor, attacked: bool = False) -> tuple[Tensor, Tensor]:
        """Combines a random defence's repeated answers (draws) into one prediction for each image.

        That is the majority's, or the first wrong class if the attacker may resend an image (`every_draw`). Also
        returns how many draws were right.

        Args:
            draws: The logits of each draw.
            labels: The images' labels.
            attacked: Whether the images are an attack's. To refuse such an image is as good as the right answer, while
                to refuse a clean one is to lose it.
        """
        answers = torch.stack([self.model.criterion.predictions(logits) for logits in draws])
        is_broken = self.broken(answers, labels)
        if attacked:
            answers = torch.where(is_broken, answers, labels)
        predictions = _majority(answers, labels)
        if self.every_draw:
            first_broken_draw = is_broken.int().argmax(0, keepdim=True)
            first_mistakes = answers.gather(0, first_broken_draw).squeeze(0)
            predictions = torch.where(is_broken.any(0), first_mistakes, predictions)
        return predictions, (answers == labels).sum(0)

    def _most_promising(self, offered: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        """Picks for each image the perturbation that fools the model most often, from the stack `offered`.

        Only that one is then judged, as against a random defence each further one would be another chance of a lucky
        mistake. The choice is made under other random numbers than the judgement.
        """
        if len(offered) == 1:
            return offered[0]
        merits = []
        for deltas in offered:
            draws = [self.model(perturbed(images, deltas)) for _ in range(self.draws)]
            # A margin is above 0 where a wrong class leads. NaN is read as such a lead.
            margins = torch.stack([losses.margin(self.model.scores(logits), labels) for logits in draws]).nan_to_num(1)
            is_wrong = torch.stack([self.model.broken(logits, labels) for logits in draws]) & (margins > 0)
            tie_breaker = margins.mean(0).atan() / 4  # spans less than 1, so it never outweighs a wrong draw
            merits.append(is_wrong.sum(0) + tie_breaker)
        best = torch.stack(merits).argmax(0)
        return offered[best, torch.arange(len(images), device=images.device)]

    def _predicts_or_ties(self, logits: Tensor, recorded: Tensor, *, tie: float = 1e-5) -> Tensor:
        """Where the logits give the `recorded` prediction or all but tie with it, so rounding can't fail a replay.

        A logit ties with the largest if it is within `tie` of it, as a share of the logits' range.
        """
        criterion = self.model.criterion
        refusal_column = logits.shape[1] - 1
        columns = recorded.masked_fill(recorded < 0, refusal_column)  # a detector's refusal is stored as negative
        shortfall = logits.amax(1) - logits.gather(1, columns[:, None]).squeeze(1)
        is_tied = (shortfall <= tie * criterion.spread(logits)) & (recorded != NO_PREDICTION)
        return is_tied | (criterion.predictions(logits) == recorded)


def scoring_draws(traits: Traits) -> int:
    """On how many draws a random defence's expected accuracy is measured.

    They are no fewer than the images of a seeded batch. So noise that those images share, as that of noisy weights,
    adds no more to the error than one independent draw for each image would.
    """
    return 8 if traits.slow else 25


def choosing_draws(traits: Traits) -> int:
    """On how many further draws one candidate is chosen for each image of a random defence."""
    return 8 if traits.slow else 16


def offered_deltas(candidates: Tensor, images: Tensor, threat: Threat) -> tuple[Tensor, int]:
    """An attack's perturbations as a stack of batches, with zero for each outside the threat model, and their count."""
    candidates = as_batches(candidates, images)
    is_inside = torch.stack([threat.admits(batch, images) for batch in candidates])
    deltas = torch.where(is_inside[..., None], (candidates - images).flatten(2), 0).view_as(candidates)
    return deltas, int((~is_inside).sum())


def perturbed(images: Tensor, deltas: Tensor) -> Tensor:
    """The adversarial examples for stored `deltas`. All code builds them here, so that a replay is exact."""
    return (images + deltas).clamp(0, 1)


def with_rounding_noise(images: Tensor, *, size: float = 1e-5) -> Tensor:
    """The images moved at random, by about as much as other hardware's rounding moves a network's activations.

    It shows whether a change in a model's answer could be due to rounding alone.
    """
    return (images + size * torch.randn(images.shape).to(images)).clamp(0, 1)


def as_batches(candidates: Tensor, images: Tensor) -> Tensor:
    """What an attack returned for `images`, as a stack of batches, since it may offer one candidate an image or more.

    Raises TypeError unless it is a tensor whose shape ends in that of `images`.
    """
    if not isinstance(candidates, Tensor) or candidates.shape[-images.dim() :] != images.shape:
        found = tuple(candidates.shape) if isinstance(candidates, Tensor) else type(candidates).__name__
        raise TypeError(f"the attack returned {found} for images of shape {tuple(images.shape)}")
    return candidates.detach().to(images).reshape(-1, *images.shape)


def _judged_batch_size(defended: DefendedModel) -> int:
    """The size of the fixed batches in which a random, batch-dependent or stateful defence is scored.

    Where other images affect an answer, it is the size that the defence runs with. For a defence that is only random,
    it is a constant, so that `--batch-size` doesn't change which noise an image meets.
    """
    traits = defended.traits
    if traits.memory:  # stateful
        return defended.batch_size
    if defended.declared.predicts_in_batches_of:  # the size that its class says it is deployed with
        return defended.declared.predicts_in_batches_of
    if traits.batch_dependent:
        return min(defended.batch_size, BLOCK)  # at most the images that are evaluated and stored together
    return traits.effort.judged_together  # that constant, which is 1 for a slow defence


def _seed_of_draw(run_seed: int, batch_number: int, draw: int, stride: int = 9) -> int:
    """The seed for a random defence's `draw`-th call on one test batch, so that clean and attacked images share noise.

    Stored results depend on this formula.
    """
    # Each batch has `stride` consecutive seeds. Further draws jump far ahead, to stay clear of other batches' seeds.
    jumps, offset = divmod(draw, stride)
    first_seed = 2**31 + 7919 * run_seed  # arbitrary constants, which set each run's seeds apart
    return first_seed + stride * batch_number + offset + 10_000_019 * jumps


def _majority(answers: Tensor, labels: Tensor) -> Tensor:
    """A random defence's usual answer: each image's label if most of its answers are right, else the commonest error.

    `answers` has the shape (repeated calls, images).
    """
    is_right = answers == labels
    # For each answer, how many of that image's answers equal it.
    draws_agreeing = (answers[:, None] == answers[None]).sum(0)
    commonest_wrong_draw = draws_agreeing.masked_fill(is_right, 0).argmax(0, keepdim=True)
    mistakes = answers.gather(0, commonest_wrong_draw).squeeze(0)
    return torch.where(2 * is_right.sum(0) > len(answers), labels, mistakes)
