"""The geometry of each norm. Every argument is a batch, with one image per row."""

from typing import Protocol

import torch
from torch import Tensor

# Float32 rounding of x + eps, not extra budget.
LINF_SLACK = 1e-6
L2_SLACK = 1e-5


class Norm(Protocol):
    def length(self, deltas: Tensor) -> Tensor: ...

    def slack(self, eps: float) -> float:
        """How far past eps rounding may carry a point."""
        ...

    def project(self, points: Tensor, images: Tensor, eps: float) -> Tensor:
        """The points, moved into [0, 1] and to within eps of their images."""
        ...

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The move of unit length from `points` that a linear loss rewards most."""
        ...

    def noise(self, shape: torch.Size) -> Tensor:
        """Random moves of at most unit length. They are drawn on the CPU, so a seed means the same on every device."""
        ...


class Linf:
    def length(self, deltas: Tensor) -> Tensor:
        return deltas.flatten(1).abs().amax(1)

    def slack(self, eps: float) -> float:
        return LINF_SLACK

    def project(self, points: Tensor, images: Tensor, eps: float) -> Tensor:
        return points.clamp(images - eps, images + eps).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def noise(self, shape: torch.Size) -> Tensor:
        return 2 * torch.rand(shape) - 1


class L2:
    def length(self, deltas: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(deltas.flatten(1), dim=1)
        return length

    def slack(self, eps: float) -> float:
        return L2_SLACK * max(1.0, eps)

    def project(self, points: Tensor, images: Tensor, eps: float) -> Tensor:
        # Clamp first, so that no budget goes to moves that the box would undo.
        delta = points.clamp(0, 1) - images
        shrink = (eps / _nonzero_length(delta)).clamp(max=1)
        return (images + delta * shrink).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        blocked = ((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0))
        return unit(gradient.masked_fill(blocked, 0))

    def noise(self, shape: torch.Size) -> Tensor:
        return unit(torch.randn(shape))


NORMS: dict[str, Norm] = {"Linf": Linf(), "L2": L2()}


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


def _nonzero_length(vectors: Tensor) -> Tensor:
    return per_image(L2().length(vectors).clamp_min(1e-12), vectors)
