"""RayS (Chen and Gu, KDD 2020): a search over corners of the cube that uses predicted labels alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import ClassVar

import torch
from torch import Tensor

from attacks.base import Context, per_image
from attacks.target import Target

CHECKPOINTS = {300: 4.0, 1000: 2.0, 3000: 1.3}
"""After this many queries, an image goes on only while its radius is within this factor of the one needed."""


@dataclass(frozen=True)
class RayS:
    """Flips ever smaller blocks of signs, and keeps those that bring the boundary closer. It needs labels only."""

    queries: int = 10_000

    version: ClassVar = 1
    relies_on: ClassVar = "queries"
    watches_base: ClassVar = True
    title: ClassVar = "RayS"
    cost: ClassVar = (600, 0)
    queries_after_gradients: ClassVar = 1000
    """Where the audit has chosen gradient attacks, RayS only looks for a sign that they missed something."""

    def __post_init__(self) -> None:
        """Refuses a budget of no queries when the attack is configured, before any long work."""
        if self.queries < 1:
            raise ValueError("queries must be at least 1")

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Runs RayS, which needs only predicted labels and so isn't misled by masked gradients.

        Returns the best corner found for each image, of the largest Linf cube inside the threat's ball. A random
        defence is skipped, and one for which the audit has chosen gradient attacks gets fewer queries.
        """
        if context.watched is not None and context.watched.randomized:
            context.findings["applied"] = False  # a label that varies can't guide a bisection
            return images
        queries = self.queries
        # `worthwhile` lists the gradient attacks that did best in a short trial or raised in it, or all of them for a
        # slow defence. If there are any, RayS only looks for what they missed.
        if context.worthwhile is not None and context.worthwhile(model, images):
            queries = min(queries, self.queries_after_gradients)
        # How far every pixel can move at once within eps, in any norm. In Linf it is eps.
        cube_radius = context.threat.eps / context.threat.whole_range(images)
        signs = _RaySearch(model, images, labels, cube_radius).run(queries)
        return context.threat.project(images + cube_radius * signs, images)


class _RaySearch:
    """The state of RayS on a batch: each image's best direction of signs, and the radius at which it fools the model.

    Args:
        model: The model under attack.
        images: The clean images.
        labels: Their classes.
        needed_radius: The Linf radius within which a mistake breaks an image.
    """

    def __init__(self, model: Target, images: Tensor, labels: Tensor, needed_radius: float) -> None:
        """Starts RayS with a direction of all +1 for each image, and no radius yet at which that fools the model.

        An image is broken once its radius has come down to `needed_radius`, the Linf budget.
        """
        self._model = model
        self._images = images
        self._labels = labels
        self._needed_radius = needed_radius
        self._signs = torch.ones_like(images).flatten(1)
        self._radii = images.new_full((len(images),), torch.inf)
        self._queries_spent = torch.zeros_like(labels)
        self._flips_without_gain = torch.zeros_like(labels)

    def run(self, queries: int) -> Tensor:
        """Runs RayS: flips ever smaller runs of signs in each image's direction, to bring the decision boundary nearer.

        An image stops once it is broken, makes too little progress, or is out of `queries`. Returns the best signs.
        """
        blocks = list(_halving_blocks(self._signs.shape[1], queries))
        rows = torch.arange(len(self._images), device=self._images.device)
        for block in cycle(blocks):
            self._try_flip(rows, block)
            rows = rows[self._is_worth_going_on(rows, queries, len(blocks))]
            if not len(rows):
                break
        return self._signs.view_as(self._images)

    def _try_flip(self, rows: Tensor, block: slice, min_gain: float = 0.995) -> None:
        """One step of RayS for the images `rows`: flips the signs in `block`, and keeps that if a mistake comes nearer.

        To save queries, only a flip that fools the model at `min_gain` times the best radius so far gets a bisection.
        """
        self._flips_without_gain[rows] += 1
        signs = self._signs[rows]
        signs[:, block] *= -1
        # An image with no mistake yet has an infinite radius, and is tried at 1, the whole pixel range. No image is
        # tried below the Linf budget, which is enough to break it.
        radii = self._radii[rows].clamp(max=1)
        radii = torch.where(self._radii[rows].isfinite(), min_gain * radii, radii).clamp(min=self._needed_radius)
        gains = self._query(rows, signs, radii)
        if gains.any():
            improved = rows[gains]
            self._radii[improved] = self._bisect(improved, signs[gains], radii[gains])
            self._signs[improved] = signs[gains]
            self._flips_without_gain[improved] = 0

    def _bisect(self, rows: Tensor, signs: Tensor, high: Tensor, bisections: int = 5, max_gain: float = 0.7) -> Tensor:
        """Bisects for the smallest radius at which the direction `signs` fools the model, given that it does at `high`.

        RayS ranks directions by this radius. To save queries it looks no lower than the Linf budget, nor than
        `max_gain` times `high` once an image has a radius.
        """
        low = torch.where(self._radii[rows].isfinite(), max_gain * high, 0).clamp(min=self._needed_radius)
        # If the lower end fools the model already, the interval shrinks to that.
        high = torch.where(self._query(rows, signs, low), low, high)
        for _ in range(bisections):
            middle = (low + high) / 2
            fooled = self._query(rows, signs, middle)
            low = torch.where(fooled, low, middle)
            high = torch.where(fooled, middle, high)
        return high

    def _query(self, rows: Tensor, signs: Tensor, radii: Tensor) -> Tensor:
        """One query of RayS for each of the images `rows`: whether the model is fooled at `radii` along `signs`.

        It is counted against each image's budget.
        """
        self._queries_spent[rows] += 1
        images = self._images[rows]
        points = images + per_image(radii, images) * signs.view(-1, *images.shape[1:])
        return self._model.fooled(self._model(points.clamp(0, 1)), self._labels[rows])

    def _is_worth_going_on(self, rows: Tensor, queries: int, block_count: int) -> Tensor:
        """Which of the images `rows` RayS should spend more queries on: those that may yet be broken within `queries`.

        An image is given up after trying all `block_count` flips with no gain, or if its radius is still too many times
        the budget at one of the `CHECKPOINTS`.
        """
        radii = self._radii[rows]
        spent = self._queries_spent[rows]
        # An image whose radius is down to the budget, up to rounding, is broken.
        goes_on = (radii > self._needed_radius * (1 + 1e-6)) & (spent < queries)
        goes_on &= self._flips_without_gain[rows] < block_count  # after a whole cycle with no gain, none will come
        for checkpoint, factor in CHECKPOINTS.items():
            goes_on &= (spent < checkpoint) | (radii < factor * self._needed_radius)
        return goes_on


def _halving_blocks(size: int, limit: int) -> Iterator[slice]:
    """The slices of a direction's `size` signs that RayS flips in turn: all, then halves, quarters and so on to one.

    No finer level is begun once there are `limit` blocks.
    """
    length = size
    count = 0
    while count < limit:
        for start in range(0, size, length):
            yield slice(start, start + length)
            count += 1
        if length == 1:
            return
        length = math.ceil(length / 2)
