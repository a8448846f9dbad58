"""The threat model: which perturbed images an attack may offer."""

from dataclasses import dataclass

from torch import Tensor

from attacks.threats.norms import NORMS, Norm, to_device


@dataclass(frozen=True)
class Threat:
    """The images within `eps` of a clean one in `norm` ("Linf", "L2" or "L1"), inside [0, 1].

    In every method, `images` is a batch of clean images and `points` holds a perturbed form of each.
    """

    norm: str
    eps: float

    @property
    def geometry(self) -> Norm:
        """The object that measures, projects and steps in this norm, for attacks that use a radius other than eps."""
        return NORMS[self.norm]

    def distance(self, points: Tensor, images: Tensor) -> Tensor:
        """How far each of `points` lies from its clean image, in this norm."""
        return self.geometry.length(points - images)

    def whole_range(self, images: Tensor) -> float:
        """The distance from a black image of this shape to a white one: the eps at which an attack is unbounded."""
        return float(self.geometry.length(images.new_ones(images[:1].shape)))

    def admits(self, points: Tensor, images: Tensor) -> Tensor:
        """Which `points` obey the threat model: in [0, 1] and within eps of their images, up to rounding. NaNs fail."""
        in_box = ((points >= 0) & (points <= 1)).flatten(1).all(1)
        return in_box & (self.distance(points, images) <= self.eps + self.geometry.slack(self.eps))

    def project(self, points: Tensor, images: Tensor) -> Tensor:
        """The `points`, moved into [0, 1] and to within eps of their clean `images`."""
        return self.geometry.project(points, images, self.eps)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The direction of a PGD step from `points`, in units of eps: the move that `gradient` rewards most.

        In Linf that is the gradient's sign. In L1 it is a long move along the gradient, of which the projection on the
        ball then keeps only the few pixels with the largest gradients.
        """
        return self.geometry.steepest(gradient, points, self.eps)

    def random_start(self, images: Tensor) -> Tensor:
        """A random point within eps of each of `images`, and inside [0, 1], for an attack to start from."""
        noise = to_device(self.geometry.noise(images.shape), images)
        return self.project(images + self.eps * noise, images)
