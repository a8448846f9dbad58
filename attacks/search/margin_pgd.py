"""Many PGD runs on the targeted margin in one batch, several of them for each image.

A step waits for the GPU only to learn which runs have broken their image.
"""

from functools import partial

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image
from attacks.pgd_loop import PgdRuns, cosine_decay
from attacks.search.slopes import soft_slopes
from attacks.target import Target


def step_shares(steps: int) -> list[float]:
    """Each step's size as a share of the first step's. They fall along a cosine, and stop one step short of 0."""
    return cosine_decay(torch.arange(steps) / steps).tolist()


def exploration(step_share: float, settle_from: float = 0.35) -> float:
    """How much a PGD run still explores: 1 at its first step, and 0 once the step has shrunk to `settle_from` of that.

    While it explores, a run may use a wider ball, soft ReLU slopes and reduced precision. Then it settles on the
    problem as it is.
    """
    return max(0, step_share - settle_from) / (1 - settle_from)


def best_in_group(groups: Tensor, scores: Tensor, group_count: int) -> Tensor:
    """For each row, the index of the row with the highest score in its group: an argmax by group.

    Args:
        groups: Each row's group, such as the image that a run attacks.
        scores: Each row's score. Of equal ones, the last wins.
        group_count: A number above every entry of `groups`.
    """
    highest = scores.new_full((group_count,), -torch.inf).scatter_reduce(0, groups, scores, "amax")
    winners = torch.where(scores == highest[groups], torch.arange(len(groups), device=groups.device), 0)
    return groups.new_zeros(group_count).scatter_reduce(0, groups, winners, "amax")[groups]


class MarginRuns(PgdRuns):
    """PGD runs that each raise one target class's margin on one image, and remember their best point.

    Args:
        all_images: The clean images of the whole search.
        start: Each run's first point.
        rows: Each run's image, as an index into `all_images`.
        targets: Each run's target class.
        pairs: The number of each run's (image, target class) pair. Restarts of one pair share it.
    """

    def __init__(self, all_images: Tensor, start: Tensor, rows: Tensor, targets: Tensor, pairs: Tensor) -> None:
        super().__init__(all_images[rows], start)
        self.rows = rows
        self.targets = targets
        self.pairs = pairs
        self.best = start
        self.margins = start.new_full((len(start),), -torch.inf)
        """The target's margin at `best`."""
        self.is_valid = torch.zeros_like(rows, dtype=torch.bool)
        """Whether `best` lies within eps, with an exact margin. Until then it is only the latest point."""

    def update_best(self, margins: Tensor, is_valid: Tensor) -> None:
        """Makes each run's current point its best, if that has a higher margin or the two can't be compared.

        A point outside the ball, or one measured in reduced precision, isn't valid: its margin may be too high. So it
        never outlasts the next point.
        """
        better = (margins > self.margins) | ~(is_valid & self.is_valid)
        self.is_valid = is_valid
        self.best = torch.where(per_image(better, self.points), self.points, self.best)
        self.margins = torch.where(better, margins, self.margins)

    def keep_best_of_each_pair(self, count: int) -> None:
        """Drops all but the `count` runs with the highest margins for each (image, target class) pair."""
        by_margin = self.margins.argsort(descending=True, stable=True)
        order = by_margin[self.pairs[by_margin].argsort(stable=True)]  # by pair, and within a pair by margin
        pairs = self.pairs[order]
        rank_in_pair = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(pairs, pairs)
        self.keep(order[(rank_in_pair < count).nonzero()[:, 0]])


class MarginPgd:
    """Steps `MarginRuns`, and keeps each image's first clear mistake, or else the point that came closest to one.

    Where the model has a form in reduced precision, runs explore on that. Only the model itself says that an image is
    broken.
    """

    def __init__(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> None:
        self.model = model
        self.labels = labels
        self.threat = threat
        self.closest = images.clone()
        self.closest_margin = images.new_full((len(images),), -torch.inf)
        """The margin at `closest`. It is infinite once the image is broken."""
        self.steps_taken = 0
        """The gradient steps of all runs together."""

    @property
    def broken(self) -> Tensor:
        """Which images have a point that is misclassified beyond doubt."""
        return self.closest_margin == torch.inf

    def evaluate(self, rows: Tensor, points: Tensor) -> Tensor:
        """The class scores of `points`, which belong to the images `rows`. Keeps any that come closest to a mistake."""
        return self._record(rows, points, self.model(points))

    def advance(self, runs: MarginRuns, shares: list[float], first_step: float, noise: float, softness: float) -> None:
        """Takes a PGD step for each entry of `shares`. The runs of an image are dropped once it is broken.

        Args:
            runs: The runs to step, in place.
            shares: Each step's size, as a share of `first_step`. The noise and the softness fade with it.
            first_step: The size of a full step, in units of eps.
            noise: The length of a random move in a full step, as a share of the step's. In L1, any noise above 0
                stands for a wider ball instead.
            softness: How far the slopes of ReLUs are smoothed in a full step.
        """
        if not self.model.effort.soft_gradients:
            softness = 0  # soft slopes are kept for every layer, which would undo a diffusion model's checkpointing
        for share in runs.while_active(shares):
            self._step(runs, share, first_step, noise, softness)

    def finish(self, runs: MarginRuns) -> None:
        """Scores the runs' last points, which need no gradient, and drops the runs of broken images."""
        if len(runs):
            scores = self.evaluate(runs.rows, runs.points)
            margins = losses.targeted_margin(scores, self.labels[runs.rows], runs.targets)
            runs.update_best(margins, torch.ones_like(runs.is_valid))
            self._keep_closest(runs.rows, runs.best, runs.margins.nan_to_num(-torch.inf))
        self._drop_broken(runs)

    def _step(self, runs: MarginRuns, share: float, first_step: float, noise: float, softness: float) -> None:
        """One PGD step of `share * first_step` on the targeted margin, noting any mistakes at the current points.

        While `share` is large the step explores: in reduced precision, on soft ReLU slopes, and with noise or in a
        wider ball.
        """
        exploring = exploration(share)
        rough_model = self.model.rough if exploring else None
        model = self.model if rough_model is None else rough_model
        labels = self.labels[runs.rows]
        loss = self.model.on_scores(losses.targeted_margin)
        slopes = partial(soft_slopes, softness * exploring)
        outputs, margins, gradient = model.gradient(runs.points, loss, labels, runs.targets, around=slopes)
        self.steps_taken += len(runs)

        threat = self.threat
        in_ball = torch.ones_like(runs.is_valid)
        if noise and threat.geometry.widening > 1:
            in_ball = threat.admits(runs.points, runs.images)
            threat = Threat(threat.norm, threat.eps * (1 + (threat.geometry.widening - 1) * exploring))
            noise = 0

        mistakes = (self.model.broken(outputs, labels) & in_ball).nonzero()[:, 0]
        if len(mistakes):
            points = runs.points[mistakes]
            exact_outputs = outputs[mistakes] if rough_model is None else self.model(points)
            self._record(runs.rows[mistakes], points, exact_outputs)
        runs.update_best(margins, in_ball & (rough_model is None))
        runs.step(threat, gradient, runs.images.new_full((1,), share * first_step), share * noise)
        if len(mistakes):
            self._drop_broken(runs)

    def _record(self, rows: Tensor, points: Tensor, outputs: Tensor) -> Tensor:
        """Offers `points` as the closest to a mistake for the images `rows`, and returns their class scores.

        A point whose `outputs` are wrong beyond doubt gets an infinite margin, which marks its image as broken.
        """
        scores = self.model.scores(outputs)
        labels = self.labels[rows]
        margins = losses.margin(scores, labels).nan_to_num(-torch.inf)
        self._keep_closest(rows, points, margins.masked_fill(self.model.fooled(outputs, labels), torch.inf))
        return scores

    def _keep_closest(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        """Updates each image's point of highest margin so far. An image may appear in `rows` several times."""
        # Every run of an image writes the same point, so the order of the writes doesn't matter.
        best = best_in_group(rows, margins, len(self.closest))
        closer = margins[best] > self.closest_margin[rows]
        self.closest[rows] = torch.where(per_image(closer, points), points[best], self.closest[rows])
        self.closest_margin[rows] = torch.maximum(margins[best], self.closest_margin[rows])

    def _drop_broken(self, runs: MarginRuns) -> None:
        """Drops the runs whose image has been broken, by them or by any other run."""
        active = (~self.broken[runs.rows]).nonzero()[:, 0]
        if len(active) < len(runs):
            runs.keep(active)
