from dataclasses import dataclass

from torch import Tensor

from attacks.threats.norms import NORMS, Norm, to_device


@dataclass(frozen=True)
class Threat:
    """The images within `eps` of a clean one in `norm` ("Linf", "L2" or "L1"), inside [0, 1]."""

    norm: str
    eps: float

    @property
    def geometry(self) -> Norm:
        return NORMS[self.norm]

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        return self.geometry.length(points - images)

    def whole_range(self, images: Tensor) -> float:
        """The eps within which any of these images can become any other."""
        return float(self.geometry.length(images.new_ones(images[:1].shape)))

    def admits(self, points: Tensor, images: Tensor) -> Tensor:
        """Which points obey the threat model. NaN fails every comparison, so it never does."""
        in_box = ((points >= 0) & (points <= 1)).flatten(1).all(1)
        return in_box & (self.distance(points, images) <= self.eps + self.geometry.slack(self.eps))

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        return self.geometry.project(points, images, self.eps)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The move from `points`, in units of eps, that a linear loss rewards most. In L1, once it is projected."""
        return self.geometry.steepest(gradient, points, self.eps)

    def random_start(self, images: Tensor) -> Tensor:
        return self.project(images + self.eps * to_device(self.geometry.noise(images.shape), images), images)
