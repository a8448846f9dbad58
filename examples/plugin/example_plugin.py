"""An example of a defence and an attack for defense-bench, as a package of their own. Neither imports defense-bench."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur


@dataclass(frozen=True)
class Blur:
    """Blurs each image before the model sees it.

    Args:
        sigma: The standard deviation of the 3 x 3 Gaussian kernel, in pixels.
    """

    sigma: float = 0.5

    def fit(self, model: nn.Module, train: Any) -> dict[str, Tensor]:
        """Returns what the defence learns from the training split: here, nothing."""
        return {}

    def wrap(self, model: nn.Module, state: dict[str, Tensor]) -> nn.Sequential:
        """Returns the defended classifier: the blur, and then the unchanged model."""
        return nn.Sequential(_Blurring(self.sigma), model)


class _Blurring(nn.Module):
    """A 3 x 3 Gaussian blur, as a layer."""

    def __init__(self, sigma: float) -> None:
        """Sets up the example defence's layer, a 3 x 3 Gaussian blur with a standard deviation of `sigma` pixels."""
        super().__init__()
        self.sigma = sigma

    def forward(self, images: Tensor) -> Tensor:
        """Blurs each image, to weaken a perturbation before the classifier sees it."""
        return gaussian_blur(images, [3, 3], [self.sigma, self.sigma])


@dataclass(frozen=True)
class Fgsm:
    """One step along the gradient of the cross-entropy.

    In Linf this is the fast gradient sign method (Goodfellow et al., ICLR 2015).
    """

    relies_on = "gradients"
    cost = (1, 1)  # forward and backward passes for each image, for the forecast of a run's time

    def run(self, model: Any, images: Tensor, labels: Tensor, context: Any) -> Tensor:
        """Returns each image perturbed by one step of length eps up the loss, in the norm under test: FGSM in Linf.

        Args:
            model: The defended classifier, which also gives gradients.
            images: The clean images.
            labels: Their true classes.
            context: The run's settings. Its `threat` knows the norm and eps.
        """
        threat = context.threat
        _logits, _losses, gradient = model.gradient(images, _cross_entropy, labels)
        step = threat.eps * threat.steepest(gradient, images)
        return threat.project(images + step, images)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss that the attack raises: one cross-entropy for each image, as `model.gradient` expects."""
    return F.cross_entropy(logits, labels, reduction="none")
