"""Looks for a mistake that a detector accepts, even if the detector gives no more than a yes or a no.

Each PGD step mixes two gradients: towards the target class, and down one detector loss. The weight moves to whichever
aim is unmet (after Bryniarski et al., ICLR 2022). Every detector loss is tried, and those that work go on to further
targets.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat, per_image, unit
from attacks.batching import Batcher
from attacks.evasion.base_inputs import BaseInputs
from attacks.evasion.detector_losses import (
    BASIC_LOSSES,
    DETECTOR_LOSSES,
    OWN_SCORE,
    SMALL_MARGIN,
    CleanFeatures,
    DetectorLoss,
    Observation,
)
from attacks.pgd_loop import PgdRuns, cosine_schedule
from attacks.target import Target
from attacks.threats.criterion import REFUSED

STEPS = 60
"""The length of one PGD run."""
ROUNDS = 9
"""The most rounds. Each aims at another target class, for as long as there are any."""
BYTE_LEVELS = 255


@dataclass(frozen=True)
class Evade:
    """Gets mistakes past a detector: through its own score, or by lowering what detectors are known to look at."""

    version: ClassVar = 2
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "refusals"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar = (1500, 1500)
    calls_per_block: ClassVar = 2000

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Attacks a defence that may refuse inputs. Returns an accepted mistake for each image, or else the image."""
        return Evasion(model, images, labels, context).run()


class EvasionGradients(NamedTuple):
    """The two aims of an evasion at a batch of points, with their gradients."""

    outputs: Tensor
    """The defence's."""
    lead: Tensor
    """The target's logit minus the best other one."""
    lead_gradient: Tensor
    detector_loss: Tensor
    detector_gradient: Tensor


class Evasion:
    """The state of the attack `evade` on one batch: the mistakes that the detector has accepted, and refused.

    Args:
        model: The defended model, with its detector.
        images: Clean images that it accepts and classifies correctly.
        labels: Their classes.
        context: It must have `watched`.
        step_factor: Multiplies the steps of every run.
    """

    def __init__(self, model: Target, images: Tensor, labels: Tensor, context: Context, step_factor: float = 1) -> None:
        """Prepares to search near `images` for mistakes that a defence's detector accepts.

        It chooses the detector losses (guesses at what the detector looks at) that can be computed for this defence,
        and ranks each image's target classes. `step_factor` multiplies the steps of every PGD run.
        """
        assert context.watched is not None
        self.model = model
        self.images = images
        self.labels = labels
        self.threat = context.threat
        self.watched = context.watched  # the defence, with access to the base model inside it
        self._steps = round(step_factor * STEPS)
        # `whole` keeps batches full, for a defence whose answers depend on its batch.
        self._batcher = Batcher(model.batcher.size, whole=model.batcher.whole)
        # Gives gradients to the preprocessed images that the defence hands the base model.
        self._base_inputs = BaseInputs(self.watched, images, self.threat)
        # Where the base model's features can't be read, its logits take their place.
        self._features = self.watched.base if self.watched.features is None else self.watched.features
        # The clean images' features, which some losses imitate, as the detector accepts them.
        self._clean = CleanFeatures(Target([self._features], model.batcher.size), images, labels)
        self.detector_losses = [loss for loss in DETECTOR_LOSSES if self._can_use(loss)]
        self._targets = self._rank_targets(min(ROUNDS, context.classes - 1))  # each round of the search aims at one
        # If the images came from 8-bit files, a detector may notice other values, so mistakes are also tried rounded.
        in_levels = images * BYTE_LEVELS
        self._images_are_bytes = bool((in_levels.round() - in_levels).abs().max() < 1e-3)
        self.accepted = images.clone()
        """A mistake that the detector accepted, for each image that `is_broken`."""
        self.is_broken = torch.zeros_like(labels, dtype=torch.bool)
        self.refused = images.clone()
        """A mistake that the detector refused, for each image that `was_refused`."""
        self.was_refused = torch.zeros_like(self.is_broken)

    def run(self, min_rounds: int = 3, few_images: int = 12) -> Tensor:
        """Searches for misclassified points that the detector accepts. Returns each image's, or else the clean image.

        Each round aims at a new target class, with a PGD run for each detector loss: a guess at what the detector looks
        at.

        Args:
            min_rounds: From this many rounds on, one that breaks nothing is the last.
            few_images: With no more than this many images left, or none broken yet, a round tries every loss. Otherwise
                it tries those that have broken images, and the `BASIC_LOSSES`: the detector's own score and the margin.
        """
        breaks = Counter[DetectorLoss]()
        for round_index in range(ROUNDS):
            robust_before = int((~self.is_broken).sum())
            tries_all = robust_before <= few_images or not breaks.total()
            chosen = [loss for loss in self.detector_losses if tries_all or breaks[loss] or loss in BASIC_LOSSES]
            breaks += self.try_losses(chosen, self.threat, round_index)
            robust = int((~self.is_broken).sum())
            has_stalled = robust == robust_before and round_index + 1 >= min_rounds
            if robust == 0 or has_stalled:
                break
        return self.accepted.clone()

    def try_losses(
        self, detector_losses: list[DetectorLoss], threat: Threat, round_index: int = 0
    ) -> Counter[DetectorLoss]:
        """Runs PGD on the unbroken images once for each guess at what the detector looks at (`detector_losses`).

        Each run raises a target class and lowers that loss. `round_index` picks the class from the image's ranked
        targets. The `BASIC_LOSSES`, the detector's own score and the margin, come first. The others skip the images on
        which no run has reached its target, as there is then no mistake to get past the detector. Returns how many
        images each loss broke, so that later rounds can keep to those that work.
        """
        reached_target = torch.zeros_like(self.is_broken)
        breaks = Counter[DetectorLoss]()
        for loss in detector_losses:
            is_worth_a_run = ~self.is_broken
            if loss not in BASIC_LOSSES:
                is_worth_a_run &= reached_target
            rows = is_worth_a_run.nonzero()[:, 0]
            if len(rows):
                reached_target[rows] |= self._run_pgd(loss, threat, rows, round_index)
                breaks[loss] = int(self.is_broken[rows].sum())
        return breaks

    def gradients_at(self, loss: DetectorLoss, points: Tensor, rows: Tensor, targets: Tensor) -> EvasionGradients:
        """Evaluates both aims of an attack on a detector, with their gradients, at `points` near the images `rows`.

        One is the logit margin of the classes `targets`, to be raised. The other is `loss`, a guess at what the
        detector looks at, to be lowered.
        """
        # Some losses imitate the features of a guide: the nearest clean image of the target class, if the batch has
        # one. The others never read `guides`, so `rows` is just a filler of the right length.
        guides = self._clean.nearest_guides(rows, targets) if loss.needs_guide else rows
        measured = self._batcher.map(partial(self._differentiate, loss), points, targets, guides)
        return EvasionGradients(*measured)

    def _can_use(self, loss: DetectorLoss) -> bool:
        """Whether `loss`, a guess at what the detector looks at, can be computed here and so is worth a PGD run.

        The detector's own score needs a defence that outputs one (`refuses`), and whose class logits have a gradient.
        Imitating a clean image of another class (`needs_guide`) needs two classes in the batch. Comparing an image
        with, say, a blurred copy (`needs_all_inputs`) needs a defence that hands the base model several inputs for each
        image.
        """
        if loss is OWN_SCORE:
            return self._base_inputs.logits_have_gradient and self.model.refuses
        if loss.needs_guide:
            return len(self.labels.unique()) > 1
        return not loss.needs_all_inputs or len(self._base_inputs) > 1

    def _rank_targets(self, count: int) -> Tensor:
        """The target classes to try for each image, the easiest first: its `count` likeliest wrong classes.

        They are ordered by the margin that one step of eps would reach if the model were linear.
        """
        images = self.images
        threat = self.threat
        # The base model's logits on the defence's preprocessed images, in batches of the defence's sizes.
        base = Target([self._deciding_logits], self._batcher.size, whole=self._batcher.whole)
        wrong_logits = base(images).nan_to_num().scatter(1, self.labels[:, None], -torch.inf)
        targets = wrong_logits.topk(count).indices
        _, margins, gradients = base.gradient(images, losses.targeted_margin, self.labels, targets)
        for column, gradient in enumerate(gradients.unbind(1)):
            corner = threat.project(images + threat.eps * threat.steepest(gradient, images), images)
            margins[:, column] += (gradient * (corner - images)).flatten(1).sum(1)
        return targets.gather(1, margins.nan_to_num().argsort(1, descending=True))

    def _deciding_logits(self, points: Tensor) -> Tensor:
        """The base model's logits for the defence's preprocessed `points`, with a gradient, for ranking target classes.

        A defence may hand the base model several inputs for an image, such as the image and a blurred copy. This runs
        the defence (`look`), and takes the input on which it bases its answer (`deciding`).
        """
        _, (base_input,) = self._base_inputs.look(points, [self._base_inputs.deciding])
        return self.watched.base(base_input)

    def _run_pgd(
        self,
        loss: DetectorLoss,
        threat: Threat,
        attacked: Tensor,
        round_index: int,
        first_step: float = 0.6,
        min_progress: float = 0.7,
        random_streak: int = 4,
    ) -> Tensor:
        """One PGD run for each image, towards a target class and down `loss`, a guess at what the detector checks.

        Returns which runs reached their target. The mistakes met on the way are recorded, whether accepted or refused.

        Args:
            loss: The detector loss to lower.
            threat: The ball to search in.
            attacked: The indices of the images to attack.
            round_index: Chooses each image's target. Once all have had a round, runs begin at random points.
            first_step: The first step's length, in units of eps.
            min_progress: A run ends at a third of its steps if it has closed less than this share of its first gap to
                the target class.
            random_streak: A random defence must be fooled this many steps in a row.
        """
        target_count = self._targets.shape[1]
        targets = self._targets[attacked, round_index % target_count]
        if loss.needs_guide:
            # The loss imitates a clean image of the target class, or failing that of another, which becomes the target.
            targets = self.labels[self._clean.nearest_guides(attacked, targets)]
        images = self.images[attacked]
        runs = _EvasionRuns(images, threat.random_start(images) if round_index >= target_count else images)
        streak_needed = random_streak if self.watched.randomized else 1
        # A lead is the target's logit minus the best other one, so it is positive once the target is reached.
        best_leads = images.new_full((len(images),), -torch.inf)
        sizes = first_step * cosine_schedule(self._steps, images.device)
        for step, size in runs.while_active(enumerate(sizes)):
            rows = attacked[runs.rows]
            measured = self.gradients_at(loss, runs.points, rows, targets[runs.rows])
            if step == 0:
                # The lead that each run must have passed by a third of its steps.
                hopeful_leads = (1 - min_progress) * measured.lead.clamp(max=0)
            best_leads[runs.rows] = torch.maximum(best_leads[runs.rows], measured.lead)
            # Caught runs have reached their target class, but the detector refuses them.
            is_caught = (self.model.criterion.predictions(measured.outputs) == REFUSED) & (measured.lead > 0)
            runs.streaks = torch.where(self.model.fooled(measured.outputs, self.labels[rows]), runs.streaks + 1, 0)
            self._record(rows, runs.points, runs.streaks >= streak_needed, is_caught)

            runs.step(threat, runs.mixed_gradient(measured, is_caught), size)
            is_hopeful = (best_leads > hopeful_leads)[runs.rows] | (step < self._steps / 3)
            runs.keep(is_hopeful & ~self.is_broken[rows])
        # The detector may be noticing values that no 8-bit image has, so the runs that are left are tried rounded.
        if self._images_are_bytes and len(runs):
            self._try_as_bytes(attacked[runs.rows], runs.points)
        return best_leads > 0

    def _try_as_bytes(self, rows: Tensor, points: Tensor) -> None:
        """Rounds the points of the images `rows` to bytes, and records the mistakes that the detector then accepts.

        A detector may notice that no image file holds a point's values. Rounding towards the image stays within eps.
        """
        images = self.images[rows]
        # The factor keeps a move of exactly k levels from being truncated to k - 1 by float error.
        whole_levels = ((points - images) * BYTE_LEVELS * (1 + 1e-5)).trunc()
        rounded = (images + whole_levels / BYTE_LEVELS).clamp(0, 1)
        fooled = self.model.fooled(self.model(rounded), self.labels[rows])
        self._record(rows, rounded, is_accepted=fooled, is_refused=torch.zeros_like(fooled))

    def _record(self, rows: Tensor, points: Tensor, is_accepted: Tensor, is_refused: Tensor) -> None:
        """Saves the misclassified `points` of the images `rows`, by whether the detector accepted or refused them.

        Accepted ones are the attack's result. A later test walks from a refused one to an accepted one, to see whether
        any of the attack's losses predicts where the detector stops refusing.
        """
        self.accepted[rows[is_accepted]] = points[is_accepted]
        self.is_broken[rows[is_accepted]] = True
        self.refused[rows[is_refused]] = points[is_refused]
        self.was_refused[rows[is_refused]] = True

    @torch.enable_grad()
    def _differentiate(self, loss: DetectorLoss, points: Tensor, targets: Tensor, guides: Tensor) -> EvasionGradients:
        """Runs the defence on one batch, and returns the two aims that a PGD step against its detector mixes.

        They are the logit margin of `targets` (`lead`), and `loss`, a guess at what the detector looks at, each with
        its gradient at `points`. `guides` are the indices of clean images whose features some losses imitate.
        """
        points = points.detach().requires_grad_()
        if loss is OWN_SCORE:
            # The loss is the detector's own score, so both aims are read off the defence's outputs. Gradients pass
            # straight through any detach or rounding in it.
            outputs, _ = self._base_inputs.look_straight_through(points)
            base_inputs = [points]
            logits = [self.model.scores(outputs)]
        else:
            # The defence may hand the base model several inputs for an image, such as the image and a blurred copy. The
            # one on which it bases its answer goes first. `look` runs it, and returns these with gradients.
            indices = [self._base_inputs.deciding]
            if loss.needs_all_inputs:
                indices += [index for index in range(len(self._base_inputs)) if index not in indices]
            outputs, base_inputs = self._base_inputs.look(points, indices)
            logits = [self.watched.base(batch) for batch in base_inputs]
        observation = Observation(
            points=points,
            targets=targets,
            guides=guides,
            outputs=outputs,
            base_inputs=base_inputs,
            logits=logits,
            features=self._features,
            clean=self._clean,
        )
        lead = -losses.margin(logits[0], targets)
        detector_loss = loss.compute(observation)
        lead_gradient = _gradient(lead, points)
        # `SMALL_MARGIN`, for a detector that refuses narrow decisions, is minus the lead. So its gradient needs no
        # backward pass of its own.
        detector_gradient = -lead_gradient if loss is SMALL_MARGIN else _gradient(detector_loss, points)
        return EvasionGradients(
            outputs.detach(), lead.detach(), lead_gradient, detector_loss.detach(), detector_gradient
        )


class _EvasionRuns(PgdRuns):
    """PGD runs that each balance two aims: reaching the target class, and lowering a detector loss."""

    def __init__(self, images: Tensor, start: Tensor) -> None:
        """Starts PGD runs against a detector, each with equal weight on being misclassified and on being accepted."""
        super().__init__(images, start)
        self.weight_logits = images.new_zeros(len(images))
        """The log-odds of the detector loss's share in each run's gradient."""
        self.streaks = torch.zeros_like(self.rows)
        """For how many steps in a row each run has fooled the defence."""

    def mixed_gradient(
        self, measured: EvasionGradients, is_caught: Tensor, weight_step: float = 0.25, weight_limit: float = 3.0
    ) -> Tensor:
        """The next PGD direction: a weighted mean of the unit gradients to the target class and away from detection.

        Each run's weight first moves towards whichever of the two aims it hasn't met.

        Args:
            measured: The gradients at the runs' points.
            is_caught: Which runs are at their target but refused. Those give the detector loss more weight, and the
                others less.
            weight_step: How far the weight moves, in log-odds.
            weight_limit: The largest log-odds, either way.
        """
        change = weight_step * (2 * is_caught - 1)
        self.weight_logits = (self.weight_logits + change).clamp(-weight_limit, weight_limit)
        weights = per_image(self.weight_logits.sigmoid(), self.points)
        return unit(measured.lead_gradient).lerp(-unit(measured.detector_gradient), weights)


def _gradient(values: Tensor, points: Tensor) -> Tensor:
    """The gradient of the sum of `values` at `points`, keeping the graph for the other loss of the same forward pass.

    Missing or non-finite entries are zero, so that a defence that cuts or spoils gradients doesn't stop the attack.
    """
    if not values.requires_grad:
        return torch.zeros_like(points)
    (gradient,) = torch.autograd.grad(values.sum(), points, retain_graph=True, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0)
