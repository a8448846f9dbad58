"""The geometry of each norm. Every argument is a batch, with one image per row."""

from typing import Protocol

import torch
from torch import Tensor

# Float32 rounding of x + eps, not extra budget.
LINF_SLACK = 1e-6
L2_SLACK = 1e-5
L1_BISECTIONS = 22
# How far a full step takes the steepest pixel before the projection: in pixel ranges, or in eps if that is less.
L1_STRIDE = 2.0

Eps = float | Tensor
"""One for all, or one for each image, shaped by `per_image`."""


class Norm(Protocol):
    widening: float
    """Where it is above 1, a search leaves a poor optimum through a ball this many times wider, not by noise."""

    def length(self, deltas: Tensor) -> Tensor: ...

    def slack(self, eps: float) -> float:
        """How far past eps rounding may carry a point."""
        ...

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        """The points, moved into [0, 1] and to within eps of their images."""
        ...

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        """The move from `points`, in units of eps, that a linear loss rewards most once it is projected."""
        ...

    def noise(self, shape: torch.Size) -> Tensor:
        """Random moves of at most unit length. They are drawn on the CPU, so a seed means the same on every device."""
        ...


class Linf:
    widening = 1.0

    def length(self, deltas: Tensor) -> Tensor:
        return deltas.flatten(1).abs().amax(1)

    def slack(self, eps: float) -> float:
        return LINF_SLACK

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        return points.clamp(images - eps, images + eps).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        return gradient.sign()

    def noise(self, shape: torch.Size) -> Tensor:
        return 2 * torch.rand(shape) - 1


class L2:
    widening = 1.0

    def length(self, deltas: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(deltas.flatten(1), dim=1)
        return length

    def slack(self, eps: float) -> float:
        return L2_SLACK * max(1.0, eps)

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        # Clamp first, so that no budget goes to moves that the box would undo.
        delta = points.clamp(0, 1) - images
        shrink = (eps / _nonzero_length(delta)).clamp(max=1)
        return (images + delta * shrink).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        return unit(_unblocked(gradient, points))

    def noise(self, shape: torch.Size) -> Tensor:
        return unit(torch.randn(shape))


class L1:
    widening = 3.0  # after Croce and Hein, ICML 2021

    def length(self, deltas: Tensor) -> Tensor:
        return deltas.flatten(1).abs().sum(1)

    def slack(self, eps: float) -> float:
        return L2_SLACK * max(1.0, eps)

    def project(self, points: Tensor, images: Tensor, eps: Eps) -> Tensor:
        """Every pixel's move shrinks by one amount, found by bisection, and then stops at the box."""
        delta = points - images
        sizes = delta.abs().flatten(1)
        room = torch.where(delta > 0, 1 - images, images).flatten(1)

        def moves(shrink: Tensor) -> Tensor:
            return torch.minimum((sizes - shrink).clamp_min_(0), room)

        high = sizes.amax(1, keepdim=True)
        eps = eps.flatten(1) if isinstance(eps, Tensor) else eps
        low = torch.zeros_like(high)
        high = high * (moves(low).sum(1, keepdim=True) > eps)
        for _ in range(L1_BISECTIONS):
            middle = (low + high) / 2
            fits = moves(middle).sum(1, keepdim=True) <= eps
            low = torch.where(fits, low, middle)
            high = torch.where(fits, middle, high)
        return (images + delta.sign() * moves(high).view_as(images)).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor, eps: Eps) -> Tensor:
        """A long step along the gradient. The projection then keeps the few pixels that it moved furthest."""
        free = _unblocked(gradient, points)
        largest = per_image(free.flatten(1).abs().amax(1), free).clamp_min(torch.finfo(free.dtype).tiny)
        return free / largest * (L1_STRIDE / (eps.clamp_min(1) if isinstance(eps, Tensor) else max(1.0, eps)))

    def noise(self, shape: torch.Size) -> Tensor:
        draws = torch.randn(shape) ** 9  # a few pixels take most of it, as in an L1 attack
        return draws / per_image(self.length(draws), draws)


NORMS: dict[str, Norm] = {"Linf": Linf(), "L2": L2(), "L1": L1()}


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over `images`."""
    return values.view(-1, *[1] * (images.dim() - 1))


def to_device(draws: Tensor, images: Tensor) -> Tensor:
    """Sends what the CPU drew to the images' device. A plain `to` would wait for the device to finish its work."""
    return draws.to(images.device, non_blocking=True)


def unit(vectors: Tensor) -> Tensor:
    """Each image scaled to L2 length 1; zero stays zero."""
    # Two steps: the squares of a tiny gradient would underflow.
    largest = per_image(vectors.flatten(1).abs().amax(1), vectors)
    scaled = vectors / largest.clamp_min(torch.finfo(vectors.dtype).tiny)
    return scaled / _nonzero_length(scaled)


def _unblocked(gradient: Tensor, points: Tensor) -> Tensor:
    return gradient.masked_fill(((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0)), 0)


def _nonzero_length(vectors: Tensor) -> Tensor:
    return per_image(L2().length(vectors).clamp_min(1e-12), vectors)
