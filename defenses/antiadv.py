"""The anti-adversary layer: an attack in reverse, which makes the model's own prediction more confident."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class AntiAdv:
    """Anti-adv: moves the input k sign steps of alpha toward the class that the model predicts.

    This is the anti-adversary layer of Alfarra et al. (AAAI 2022).

    Args:
        k: The number of steps.
        alpha: How far a step moves each pixel.
    """

    k: int = 2
    alpha: float = 0.15

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's settings for the anti-adversary layer, which takes `k` sign steps of size `alpha`."""
        require_positive(k=self.k, alpha=self.alpha)

    def fit(self, model: Model, train: Train) -> State:
        """The anti-adversary layer needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which first moves each image to make the model's own prediction more confident."""
        return _AntiAdversary(model, self)


class _AntiAdversary(nn.Module):
    """The model behind the anti-adversary layer."""

    def __init__(self, model: Model, settings: AntiAdv) -> None:
        """Puts the anti-adversary layer before the model. `settings` gives the number and the size of its steps."""
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        """Classifies each image after an attack in reverse: sign steps toward the class first predicted for it."""
        delta = torch.zeros_like(images)
        predicted = None
        for _ in range(self.settings.k):
            with torch.enable_grad():
                point = (images.detach() + delta).requires_grad_()
                logits = self.model(point)
                if predicted is None:
                    predicted = logits.argmax(1)
                # A sum, so that one image's step doesn't depend on the batch's size.
                loss = F.cross_entropy(logits, predicted, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, point)
            delta = delta - self.settings.alpha * gradient.sign()
        # The method clamps neither delta nor the image.
        return self.model(images + delta)
