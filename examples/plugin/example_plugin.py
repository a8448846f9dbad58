"""A defence and an attack for defense-bench. Neither imports it."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import gaussian_blur


@dataclass(frozen=True)
class Blur:
    """Blurs each image before the model sees it."""

    sigma: float = 0.5

    def fit(self, model: nn.Module, train: Any) -> dict[str, Tensor]:
        return {}

    def wrap(self, model: nn.Module, state: dict[str, Tensor]) -> nn.Sequential:
        return nn.Sequential(_Blurring(self.sigma), model)


class _Blurring(nn.Module):
    def __init__(self, sigma: float) -> None:
        super().__init__()
        self.sigma = sigma

    def forward(self, images: Tensor) -> Tensor:
        return gaussian_blur(images, [3, 3], [self.sigma, self.sigma])


@dataclass(frozen=True)
class Fgsm:
    """One step along the gradient of the cross-entropy."""

    relies_on = "gradients"
    cost = (1, 1)

    def run(self, model: Any, images: Tensor, labels: Tensor, context: Any) -> Tensor:
        threat = context.threat
        _, _, gradient = model.gradient(images, lambda logits, y: F.cross_entropy(logits, y, reduction="none"), labels)
        return threat.project(images + threat.eps * threat.steepest(gradient, images), images)
