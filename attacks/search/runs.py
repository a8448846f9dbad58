"""Many runs of margin ascent in one batch. The device is asked one thing a step: which images still stand."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image, unit
from attacks.batching import RowsOfTensors
from attacks.search.slopes import soft_slopes
from attacks.target import Target

MOMENTUM = 0.6
# A run explores until its step has faded to this share: in a wider ball, on soft slopes, in rough arithmetic.
# Then it settles on the problem as it is.
SETTLE_FROM = 0.35


def climb(
    threat: Threat,
    images: Tensor,
    points: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    size: Tensor,
    noise: float = 0,
) -> Tensor:
    """One step with momentum, of `size` times eps. Updates `velocity` in place."""
    velocity.mul_(MOMENTUM).add_(unit(gradient))
    direction = threat.steepest(velocity, points)
    if noise:
        direction += noise * random_direction(threat, points)
    return threat.project(points + per_image(size * threat.eps, points) * direction, images)


def cosine(progress: Tensor) -> Tensor:
    return (1 + torch.cos(torch.pi * progress)) / 2


def random_direction(threat: Threat, points: Tensor) -> Tensor:
    return threat.steepest(torch.rand_like(points) - 0.5, points)


def best_of_each(groups: Tensor, scores: Tensor, count: int) -> Tensor:
    """For each row, the row with the highest score in its group. There are `count` groups."""
    highest = scores.new_full((count,), -torch.inf).scatter_reduce(0, groups, scores, "amax")
    rows = torch.where(scores == highest[groups], torch.arange(len(groups), device=groups.device), 0)
    return groups.new_zeros(count).scatter_reduce(0, groups, rows, "amax")[groups]


@dataclass
class Runs(RowsOfTensors):
    """One row for each run."""

    pairs: Tensor
    """Which (image, target) pair it serves."""
    rows: Tensor
    targets: Tensor
    points: Tensor
    velocity: Tensor
    best: Tensor
    margins: Tensor
    """The target's, at `best`."""
    counts: Tensor
    """Whether `best` lies within eps, with an exact margin. Until then it is only the latest point."""

    @classmethod
    def starting(cls, pairs: Tensor, rows: Tensor, targets: Tensor, points: Tensor) -> "Runs":
        margins = points.new_full((len(points),), -torch.inf)
        return cls(pairs, rows, targets, points, torch.zeros_like(points), points, margins, margins > 0)

    def best_per_pair(self, count: int) -> "Runs":
        """The `count` runs of each pair with the highest margins."""
        order = self.margins.argsort(descending=True, stable=True)
        order = order[self.pairs[order].argsort(stable=True)]
        pairs = self.pairs[order]
        place = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(pairs, pairs)
        return self.only(order[(place < count).nonzero()[:, 0]])


class MarginAscent:
    """Steps runs on `images`, and keeps each image's first clear mistake, or else the point that came closest.

    Where the model has a rough form, runs explore on that. Only the model itself says that an image is broken.
    """

    def __init__(self, model: Target, images: Tensor, labels: Tensor, threat: Threat) -> None:
        self.model = model
        self.images = images
        self.labels = labels
        self.threat = threat
        self.closest = images.clone()
        self.closest_margin = images.new_full((len(images),), -torch.inf)
        self.steps_taken = 0

    @property
    def done(self) -> Tensor:
        return self.closest_margin == torch.inf

    def look_at(self, rows: Tensor, points: Tensor) -> Tensor:
        """Their scores."""
        return self._record(rows, points, self.model(points))

    def advance(self, runs: Runs, fading: list[float], size: float, noise: float, softness: float = 0) -> Runs:
        """A step for each entry of `fading`, which scales its size and noise. The runs of a broken image leave."""
        # Soft slopes are kept for every layer, which would undo the checkpointing of a diffusion model.
        images = self.images[runs.rows]
        softness = softness if self.model.effort.soft_gradients else 0
        for share in fading:
            if not len(runs.rows):
                break
            exploring = max(0, share - SETTLE_FROM) / (1 - SETTLE_FROM)
            model = (self.model.rough or self.model) if exploring else self.model
            slopes = partial(soft_slopes, softness * exploring) if softness * exploring else nullcontext
            outputs, margins, gradient = model.gradient(
                runs.points, self.targeted_margin, self.labels[runs.rows], runs.targets, around=slopes
            )
            self.steps_taken += len(margins)
            threat = self.threat
            inside = torch.ones_like(runs.counts)
            shake = share * noise
            if noise and threat.geometry.widening > 1:
                inside = threat.admits(runs.points, images)
                shake = 0
                threat = Threat(threat.norm, threat.eps * (1 + (threat.geometry.widening - 1) * exploring))
            wrong = (self.model.broken(outputs, self.labels[runs.rows]) & inside).nonzero()[:, 0]
            if len(wrong):
                points = runs.points[wrong]
                self._record(runs.rows[wrong], points, outputs[wrong] if model is self.model else self.model(points))
            _keep_best(runs, margins, inside & (model is self.model))
            step = images.new_full((1,), share * size)
            runs.points = climb(threat, images, runs.points, runs.velocity, gradient, step, shake)
            if len(wrong):
                runs = self._standing(runs)
                images = self.images[runs.rows]
        return runs

    def finish(self, runs: Runs) -> Runs:
        """The last point needs no gradient."""
        if len(runs.rows):
            scores = self.look_at(runs.rows, runs.points)
            margins = losses.targeted_margin(scores, self.labels[runs.rows], runs.targets)
            _keep_best(runs, margins, torch.ones_like(runs.counts))
            self._keep_closest(runs.rows, runs.best, runs.margins.nan_to_num(-torch.inf))
        return self._standing(runs)

    def targeted_margin(self, outputs: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        return losses.targeted_margin(self.model.scores(outputs), labels, targets)

    def _record(self, rows: Tensor, points: Tensor, outputs: Tensor) -> Tensor:
        scores = self.model.scores(outputs)
        labels = self.labels[rows]
        margins = losses.margin(scores, labels).nan_to_num(-torch.inf)
        self._keep_closest(rows, points, margins.masked_fill(self.model.fooled(outputs, labels), torch.inf))
        return scores

    def _keep_closest(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        # Every run of an image writes the same point, so the order of the writes doesn't matter.
        best = best_of_each(rows, margins, len(self.images))
        closer = margins[best] > self.closest_margin[rows]
        self.closest[rows] = torch.where(per_image(closer, points), points[best], self.closest[rows])
        self.closest_margin[rows] = torch.maximum(margins[best], self.closest_margin[rows])

    def _standing(self, runs: Runs) -> Runs:
        kept = (~self.done[runs.rows]).nonzero()[:, 0]
        return runs if len(kept) == len(runs.rows) else runs.only(kept)


def _keep_best(runs: Runs, margins: Tensor, counts: Tensor) -> None:
    better = (margins > runs.margins) | ~(counts & runs.counts)
    runs.counts = counts
    runs.best = torch.where(per_image(better, runs.points), runs.points, runs.best)
    runs.margins = torch.where(better, margins, runs.margins)
