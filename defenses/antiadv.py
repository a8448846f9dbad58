"""The anti-adversary layer (Alfarra et al., AAAI 2022)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class AntiAdv:
    """Anti-adv: moves the input k sign steps of alpha toward the class that the model predicts."""

    k: int = 2
    alpha: float = 0.15

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        require_positive(k=self.k, alpha=self.alpha)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _AntiAdversary(model, self)


class _AntiAdversary(nn.Module):
    def __init__(self, model: Model, settings: AntiAdv) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        delta = torch.zeros_like(images)
        predicted = None
        for _ in range(self.settings.k):
            with torch.enable_grad():
                point = (images.detach() + delta).requires_grad_()
                logits = self.model(point)
                predicted = logits.argmax(1) if predicted is None else predicted
                # A sum, so that one image's step doesn't depend on the batch's size.
                (gradient,) = torch.autograd.grad(F.cross_entropy(logits, predicted, reduction="sum"), point)
            delta = delta - self.settings.alpha * gradient.sign()
        # The method clamps neither delta nor the image.
        return self.model(images + delta)
