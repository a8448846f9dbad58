"""The attack interface, and the geometry of a threat model."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from attacks.target import Target

# Float32 rounding of x + eps, not extra budget.
LINF_SLACK = 1e-6
L2_SLACK = 1e-5


@dataclass(frozen=True)
class Threat:
    """The images within `eps` of a clean one in `norm` ("Linf" or "L2"), inside [0, 1]."""

    norm: str
    eps: float

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        order = torch.inf if self.norm == "Linf" else 2
        distance: Tensor = torch.linalg.vector_norm((points - images).flatten(1), order, dim=1)
        return distance

    def admits(self, points: Tensor, images: Tensor) -> Tensor:
        """Which points obey the threat model. NaN fails every comparison, so it never does."""
        slack = LINF_SLACK if self.norm == "Linf" else L2_SLACK * max(1.0, self.eps)
        in_box = ((points >= 0) & (points <= 1)).flatten(1).all(1)
        return in_box & (self.distance(points, images) <= self.eps + slack)

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        if self.norm == "Linf":
            return points.clamp(images - self.eps, images + self.eps).clamp_(0, 1)
        # Clamp first, so that no budget goes to moves that the box would undo.
        delta = points.clamp(0, 1) - images
        shrink = (self.eps / _length(delta)).clamp(max=1)
        return (images + delta * shrink).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The move of unit norm from `points` that a linear loss rewards most."""
        if self.norm == "Linf":
            return gradient.sign()
        blocked = ((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0))
        return unit(gradient.masked_fill(blocked, 0))

    def random_start(self, images: Tensor) -> Tensor:
        """Noise is drawn on the CPU, so a seed means the same on every device."""
        noise = 2 * torch.rand(images.shape) - 1 if self.norm == "Linf" else unit(torch.randn(images.shape))
        return self.project(images + self.eps * noise.to(images.device), images)


@dataclass(frozen=True)
class Context:
    """What an attack is told besides the model and the images."""

    threat: Threat
    seed: int
    classes: int
    hints: tuple[Tensor, ...] = ()
    """Batches of high-loss points from the undefended model, for attacks that set `uses_hints`."""


class Attack(Protocol):
    """A frozen dataclass of parameters with one method. The global generators are seeded before each call.

    Optional extras: `cost`, its forward and backward passes per image, for estimates; `uses_hints`, "always" or
    "defended"; and `gradients`, "direct", "averaged" or "surrogate", which also turns probabilities into logits.
    """

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Candidates shaped like `images`, or a stack of several such batches."""
        ...


def per_image(values: Tensor, images: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over `images`."""
    return values.view(-1, *[1] * (images.dim() - 1))


def unit(vectors: Tensor) -> Tensor:
    """Each image scaled to L2 length 1; zero stays zero."""
    # Two steps: the squares of a tiny gradient would underflow.
    largest = per_image(vectors.flatten(1).abs().amax(1), vectors)
    scaled = vectors / largest.clamp_min(torch.finfo(vectors.dtype).tiny)
    return scaled / _length(scaled)


def _length(vectors: Tensor) -> Tensor:
    return per_image(torch.linalg.vector_norm(vectors.flatten(1), dim=1).clamp_min(1e-12), vectors)
