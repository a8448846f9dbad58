"""A line search on the length of a perturbation: shortens or lengthens it until it just breaks its image."""

from collections.abc import Callable

import torch
from torch import Tensor

from attacks.base import per_image
from attacks.threats.norms import Norm

# The relative error in a radius that is reported.
PRECISION = 1e-3

Breaks = Callable[[Tensor, Tensor], Tensor]
"""Given the indices of some images and a point for each: which of those points break their image."""


def resized(geometry: Norm, images: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
    """The points, moved to a distance of `lengths` from their images as far as [0, 1] allows, to try another radius.

    A perturbation is lengthened by scaling. It is shortened by projection, which keeps more of the loss.
    """
    deltas = points - images
    stretch = (lengths / geometry.length(deltas).clamp_min(1e-30)).clamp(1, 1e30)
    return geometry.project(images + per_image(stretch, images) * deltas, images, per_image(lengths, images))


def shortest(
    breaks: Breaks,
    geometry: Norm,
    images: Tensor,
    points: Tensor,
    limits: Tensor,
    precision: float = PRECISION,
    *,
    max_tries: int = 28,
    stride_growth: float = 4,
    max_stride: float = 3,
) -> tuple[Tensor, Tensor]:
    """A line search that resizes each perturbation to the shortest at which the attack still succeeds.

    The search moves away from the point's own length in ever larger strides, and then bisects.

    Args:
        breaks: Given the indices of some images and a point for each, says which points fool the model.
        geometry: The norm that measures lengths.
        images: The clean images.
        points: A perturbed point for each image, adversarial or not.
        limits: The greatest length to try for each image.
        precision: The relative error in a length at which to stop. It is also the first stride.
        max_tries: The most calls of `breaks`.
        stride_growth: The factor from each stride to the next.
        max_stride: The largest stride, as a share of the length.

    Returns:
        The resized points and their lengths. Where no length breaks an image, they are the image and infinity.
    """
    trial = torch.minimum(geometry.length(points - images), limits)
    found = images.clone()
    low = torch.zeros_like(trial)  # the longest that failed
    high = torch.full_like(trial, torch.inf)  # the shortest that broke the image
    rows = (trial > 0).nonzero()[:, 0]
    stride = precision
    for _ in range(max_tries):
        if not len(rows):
            break
        tried = resized(geometry, images[rows], points[rows], trial[rows])
        broken = breaks(rows, tried)
        found[rows] = torch.where(per_image(broken, tried), tried, found[rows])
        high[rows] = torch.where(broken, trial[rows], high[rows])
        low[rows] = torch.where(broken, low[rows], trial[rows])

        shorter = high / (1 + stride)
        longer = torch.minimum(low * (1 + stride), limits)
        between = (low * high).sqrt()
        # Lengthen while nothing has succeeded, shorten while nothing has failed, and else bisect.
        trial = torch.where(high.isinf(), longer, torch.where(low == 0, shorter, between))
        # The 1.01 keeps rounding from leaving a gap of just one `precision` open.
        is_unsettled = (high > low * (1 + 1.01 * precision)) & (low < limits)
        rows = rows[is_unsettled[rows]]
        stride = min(stride_growth * stride, max_stride)
    return found, torch.where(high.isinf(), high, geometry.length(found - images))
