"""The geometry of each norm. Every tensor is a batch, with one image in each row."""

from typing import Protocol

import torch
from torch import Tensor

# How far float32 rounding may carry a sum over an image's pixels past eps, as a share of eps or of 1.
_SUM_SLACK = 1e-5

Eps = float | Tensor
"""One radius for all images, or one for each, shaped by `per_image`."""


class Norm(Protocol):
    """What attacks and the judge need to know of a norm."""

    widening: float
    """Where this is above 1, a search leaves a poor optimum through a ball so many times wider, not by noise."""

    def length(self, deltas: Tensor) -> Tensor:
        """The norm of each image's perturbation in `deltas`, to compare with eps."""
        ...

    def slack(self, eps: float) -> float:
        """How far past `eps` a point may lie and still count as inside the ball. It only covers float32 rounding."""
        ...

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        """The `points`, moved into [0, 1] and to within `eps` of their clean `images`."""
        ...

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        """The direction of a PGD step from `points`, in units of `eps`: steepest ascent along `gradient` in this norm.

        In L1 that holds only once the step is projected.
        """
        ...

    def noise(self, shape: torch.Size) -> Tensor:
        """Random perturbations of at most unit length, for an attack's random start.

        They are drawn on the CPU, so that a seed means the same on any device.
        """
        ...


class Linf:
    """The geometry of the L-infinity norm."""

    widening = 1.0

    def length(self, deltas: Tensor) -> Tensor:
        """The Linf norm of each image's perturbation: its largest change of a pixel."""
        return deltas.flatten(1).abs().amax(1)

    def slack(self, eps: float) -> float:
        """How far past eps a pixel may lie and still count as inside the ball, to allow for float32 rounding.

        It doesn't grow with eps, as pixels are at most 1.
        """
        return 1e-6

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        """The points, with each pixel clamped to within eps of the clean image's, and to [0, 1]."""
        return points.clamp(images - eps, images + eps).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        """The direction of a PGD step in Linf: the gradient's sign. Only other norms need `points` and `eps`."""
        return gradient.sign()

    def noise(self, shape: torch.Size) -> Tensor:
        """Random perturbations that are uniform in the unit Linf ball, for an attack's random start."""
        return 2 * torch.rand(shape) - 1


class L2:
    """The geometry of the L2 norm."""

    widening = 1.0

    def length(self, deltas: Tensor) -> Tensor:
        """The L2 norm of each image's perturbation, over all its channels and pixels, to compare with eps."""
        length: Tensor = torch.linalg.vector_norm(deltas.flatten(1), dim=1)
        return length

    def slack(self, eps: float) -> float:
        """How far past eps an L2 norm may be and still count as inside the ball, to allow for float32 rounding."""
        # Relative to an eps above 1, as the error of a sum over the pixels grows with the sum.
        return _SUM_SLACK * max(1.0, eps)

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        """The points, clamped to [0, 1] and then scaled towards their clean images until they are within eps in L2."""
        # Clamp first, so that no budget goes to moves that the box would undo.
        delta = points.clamp(0, 1) - images
        shrink = (eps / _nonzero_length(delta)).clamp(max=1)
        return (images + delta * shrink).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        """The direction of a PGD step in L2: the unit gradient, without pixels that it would push out of [0, 1]."""
        return unit(_without_blocked_pixels(gradient, points))

    def noise(self, shape: torch.Size) -> Tensor:
        """Random perturbations that are uniform on the unit L2 sphere, for an attack's random start."""
        return unit(torch.randn(shape))


class L1:
    """The geometry of the L1 norm."""

    widening = 3.0  # after Croce and Hein, ICML 2021

    def length(self, deltas: Tensor) -> Tensor:
        """The L1 norm of each image's perturbation, over all its channels and pixels, to compare with eps."""
        return deltas.flatten(1).abs().sum(1)

    def slack(self, eps: float) -> float:
        """How far past eps an L1 norm may be and still count as inside the ball, to allow for float32 rounding."""
        # Relative to an eps above 1, as the error of a sum over the pixels grows with the sum.
        return _SUM_SLACK * max(1.0, eps)

    def project(self, points: Tensor, images: Tensor, eps: Eps, bisections: int = 22) -> Tensor:
        """The exact projection of the points onto the intersection of [0, 1] and the L1 ball around their images.

        Every pixel's move shrinks by one threshold, and then stops at 0 or 1. The threshold is found by bisection.
        """
        delta = points - images
        sizes = delta.abs().flatten(1)
        # How far each pixel can move in its direction before it leaves [0, 1].
        room = torch.where(delta > 0, 1 - images, images).flatten(1)
        if isinstance(eps, Tensor):
            eps = eps.flatten(1)

        def moves(threshold: Tensor) -> Tensor:
            """The size of each pixel's move once it has shrunk by `threshold` and been stopped at 0 or 1."""
            return torch.minimum((sizes - threshold).clamp_min_(0), room)

        largest = sizes.amax(1, keepdim=True)
        low = torch.zeros_like(largest)
        is_outside = moves(low).sum(1, keepdim=True) > eps
        high = largest * is_outside  # a point inside the ball keeps the threshold 0
        for _ in range(bisections):
            middle = (low + high) / 2
            fits = moves(middle).sum(1, keepdim=True) <= eps
            low = torch.where(fits, low, middle)
            high = torch.where(fits, middle, high)
        return (images + delta.sign() * moves(high).view_as(images)).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps, stride: float = 2.0) -> Tensor:
        """The direction of a PGD step in L1: far along the gradient, so that the projection keeps only a few pixels.

        The caller multiplies it by eps, which in L1 is often far above a pixel's range of 1. So it is scaled for that
        step to move the pixel with the largest gradient by `stride`, or by `stride * eps` if eps is below 1.
        """
        free = _without_blocked_pixels(gradient, points)
        largest = per_image(free.flatten(1).abs().amax(1), free).clamp_min(torch.finfo(free.dtype).tiny)
        eps_or_one = eps.clamp_min(1) if isinstance(eps, Tensor) else max(1.0, eps)
        return free / largest * (stride / eps_or_one)

    def noise(self, shape: torch.Size) -> Tensor:
        """Perturbations of unit L1 norm for a random start. A few pixels take most of each, as in an L1 attack."""
        draws = torch.randn(shape) ** 9  # a high odd power keeps the signs, and lets the largest few dominate
        return draws / per_image(self.length(draws), draws)


NORMS: dict[str, Norm] = {"Linf": Linf(), "L2": L2(), "L1": L1()}


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """Reshapes `values`, one for each image, so that they broadcast over the pixels of `images`."""
    return values.view(-1, *[1] * (images.dim() - 1))


def to_device(draws: Tensor, images: Tensor) -> Tensor:
    """Sends random `draws` from the CPU to the device of `images`. A plain `to` would wait for the GPU to finish."""
    return draws.to(images.device, non_blocking=True)


def unit(vectors: Tensor) -> Tensor:
    """Scales each image's row of `vectors`, such as its gradient, to an L2 length of 1. Zero stays zero."""
    # Two steps: the squares of a tiny gradient would underflow.
    largest = per_image(vectors.flatten(1).abs().amax(1), vectors)
    scaled = vectors / largest.clamp_min(torch.finfo(vectors.dtype).tiny)
    return scaled / _nonzero_length(scaled)


def _without_blocked_pixels(gradient: Tensor, points: Tensor) -> Tensor:
    """The gradient, with zeros for the pixels that it would push out of [0, 1], where a step would be wasted."""
    blocked_below = (points <= 0) & (gradient < 0)
    blocked_above = (points >= 1) & (gradient > 0)
    return gradient.masked_fill(blocked_below | blocked_above, 0)


def _nonzero_length(vectors: Tensor) -> Tensor:
    """Each image's L2 norm, shaped to divide `vectors` by, and never quite zero."""
    return per_image(L2().length(vectors).clamp_min(1e-12), vectors)
