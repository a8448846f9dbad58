"""RayS (Chen and Gu, KDD 2020): a search over corners of the cube that uses predicted labels alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import ClassVar

import torch
from torch import Tensor

from attacks.base import Context, per_image
from attacks.target import Target

# After this many queries an image goes on only while its radius is within a factor of the one needed.
CHECKPOINTS = {300: 4.0, 1000: 2.0, 3000: 1.3}
BISECTIONS = 5
BESIDE_GRADIENTS = 1000


@dataclass(frozen=True)
class RayS:
    """Flips ever smaller blocks of signs, and keeps those that bring the boundary closer. It needs labels only."""

    queries: int = 10_000

    version: ClassVar = 1
    relies_on: ClassVar = "queries"
    watches_base: ClassVar = True
    title: ClassVar = "RayS"
    cost: ClassVar = (600, 0)

    def __post_init__(self) -> None:
        if self.queries < 1:
            raise ValueError("queries must be at least 1")

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        threat = context.threat
        if context.watched and context.watched.randomized:
            context.findings["applied"] = False  # a label that varies can't guide a bisection
            return images
        # After a gradient piece that works, it only looks for a sign that this missed something.
        queries = (
            min(self.queries, BESIDE_GRADIENTS)
            if context.worthwhile and context.worthwhile(model, images)
            else self.queries
        )
        needed = threat.eps / threat.whole_range(images)
        signs = torch.ones_like(images).flatten(1)
        radius = images.new_full((len(images),), torch.inf)
        rows = torch.arange(len(images), device=images.device)
        spent = torch.zeros_like(labels)

        def fooled(rows: Tensor, directions: Tensor, radii: Tensor) -> Tensor:
            spent[rows] += 1
            points = images[rows] + per_image(radii, images) * directions.view(-1, *images.shape[1:])
            return model.fooled(model(points.clamp(0, 1)), labels[rows])

        blocks = list(_blocks(signs.shape[1], queries))
        stale = torch.zeros_like(labels)
        for block in cycle(blocks):
            stale[rows] += 1
            tried = signs[rows]
            tried[:, block] *= -1
            high = radius[rows].clamp(max=1)
            # Only a flip that gains something is worth a bisection.
            high = torch.where(radius[rows].isfinite(), 0.995 * high, high).clamp(min=needed)
            hit = fooled(rows, tried, high)
            if hit.any():
                better = rows[hit]
                tried = tried[hit]
                high = high[hit]
                low = torch.where(radius[better].isfinite(), 0.7 * high, 0).clamp(min=needed)
                high = torch.where(fooled(better, tried, low), low, high)
                for _ in range(BISECTIONS):
                    middle = (low + high) / 2
                    closer = fooled(better, tried, middle)
                    low = torch.where(closer, low, middle)
                    high = torch.where(closer, middle, high)
                signs[better] = tried
                radius[better] = high
                stale[better] = 0
            going = (radius[rows] > needed * (1 + 1e-6)) & (spent[rows] < queries)
            going &= stale[rows] < len(blocks)  # after a whole cycle with no gain, none will come
            for checkpoint, factor in CHECKPOINTS.items():
                going &= (spent[rows] < checkpoint) | (radius[rows] < factor * needed)
            rows = rows[going]
            if not len(rows):
                break
        return threat.project(images + needed * signs.view_as(images), images)


def _blocks(size: int, limit: int) -> Iterator[slice]:
    """The whole image, then its halves, its quarters and so on, until single values or `limit` blocks."""
    length = size
    count = 0
    while count < limit:
        for start in range(0, size, length):
            yield slice(start, start + length)
            count += 1
        if length == 1:
            return
        length = -(-length // 2)
