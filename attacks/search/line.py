"""Shortens a perturbation, or lengthens it, until it just breaks its image."""

from collections.abc import Callable

import torch
from torch import Tensor

from attacks.base import per_image
from attacks.threats.norms import Norm

PRECISION = 1e-3
GROWTH = 4
MAX_PROBES = 28

Breaks = Callable[[Tensor, Tensor], Tensor]
"""Given some rows of the images and a point for each: which of them are broken."""


def resized(geometry: Norm, images: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
    """It shortens by projection, which keeps more of the loss than scaling does."""
    stretch = (lengths / geometry.length(points - images).clamp_min(1e-30)).clamp(1, 1e30)
    return geometry.project(images + per_image(stretch, images) * (points - images), images, per_image(lengths, images))


def shortest(
    breaks: Breaks, geometry: Norm, images: Tensor, points: Tensor, limits: Tensor, precision: float = PRECISION
) -> tuple[Tensor, Tensor]:
    """The shortest form of each point that breaks its image within its limit, and that length. Infinite for none.

    It moves away from the point's own length in ever larger steps, and then bisects.
    """
    trial = torch.minimum(geometry.length(points - images), limits)
    found = images.clone()
    low = torch.zeros_like(trial)
    high = torch.full_like(trial, torch.inf)
    rows = (trial > 0).nonzero()[:, 0]
    stride = precision
    for _ in range(MAX_PROBES):
        if not len(rows):
            break
        tried = resized(geometry, images[rows], points[rows], trial[rows])
        broken = breaks(rows, tried)
        found[rows] = torch.where(per_image(broken, tried), tried, found[rows])
        high[rows] = torch.where(broken, trial[rows], high[rows])
        low[rows] = torch.where(broken, low[rows], trial[rows])
        trial = torch.where(low == 0, high / (1 + stride), (low * high).sqrt())
        trial = torch.where(high.isinf(), torch.minimum(low * (1 + stride), limits), trial)
        is_open = (high > low * (1 + 1.01 * precision)) & (low < limits)
        rows = rows[is_open[rows]]
        stride = min(GROWTH * stride, 3)
    return found, torch.where(high.isinf(), high, geometry.length(found - images))
