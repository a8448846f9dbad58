"""SOAP with the label-consistency task (Shi et al., ICLR 2021). They train the classifier with that loss; we don't."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive

BUDGETS = 10
CROP = 7 / 8


@dataclass(frozen=True)
class Soap:
    """Moves the image until it gets the same logits as its mirrored centre crop, under the budget that does best."""

    steps: int = 5
    step_size: float = 4 / 255
    """The budgets are 0 to 10 times this."""

    version: ClassVar = 2
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, step_size=self.step_size)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Purified(model, self)


class _Purified(nn.Module):
    def __init__(self, model: Model, settings: Soap) -> None:
        super().__init__()
        self.model = model
        self.steps = settings.steps
        self.step_size = settings.step_size

    def forward(self, images: Tensor) -> Tensor:
        origin = images.detach()
        best = origin
        lowest = self._loss(origin)
        start = origin
        # A budget of b steps can't bind before step b + 1. So the runs share those steps, and wider budgets end alike.
        for budget in range(1, min(BUDGETS, self.steps) + 1):
            point = start = self._step(start, origin, budget)
            for _ in range(self.steps - budget):
                point = self._step(point, origin, budget)
            loss = self._loss(point)
            best = torch.where((loss < lowest).view(-1, 1, 1, 1), point, best)
            lowest = torch.minimum(loss, lowest)
        return self.model(best + (images - origin))

    def _step(self, point: Tensor, origin: Tensor, budget: int) -> Tensor:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self._loss(point).sum(), point)
        radius = budget * self.step_size
        return (point.detach() - self.step_size * gradient.sign()).clamp(origin - radius, origin + radius).clamp(0, 1)

    def _loss(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        top, left = (round(side * (1 - CROP) / 2) for side in (height, width))
        crop = images[..., top : height - top, left : width - left].flip(3)
        return (self.model(images) - self.model(F.interpolate(crop, (height, width), mode="nearest"))).square().mean(1)
