"""Hedge defence (Wu et al. 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive

EUCLIDEAN = {"Linf": False, "L2": True, "L1": False}


@dataclass(frozen=True)
class Hedge:
    """From a random start, sign ascent on the cross-entropy summed over all classes, inside the eps ball."""

    steps: int = 20

    version: ClassVar = 1
    needs: ClassVar = {"threat"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)

    def fit(self, model: Model, train: Train) -> State:
        norm, eps = train.threat
        state = {"radius": torch.tensor(eps, dtype=torch.float64), "euclidean": torch.tensor([EUCLIDEAN[norm]])}
        return state | ({"manhattan": torch.tensor([True])} if norm == "L1" else {})

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Hedged(
            model, self.steps, float(state["radius"]), 1 if "manhattan" in state else 0.5 * bool(state["euclidean"])
        )


class _Hedged(nn.Module):
    def __init__(self, model: Model, steps: int, radius: float, power: float) -> None:
        super().__init__()
        self.model = model
        self.steps = steps
        self.radius = radius
        self.power = power

    def forward(self, images: Tensor) -> Tensor:
        # Under L2 and L1, the sign steps keep to the largest cube inside the ball.
        radius = self.radius / images[0].numel() ** self.power
        origin = images.detach()
        lower = (origin - radius).clamp(min=0)
        upper = (origin + radius).clamp(max=1)
        point = (origin + radius * (2 * torch.rand_like(origin) - 1)).clamp(lower, upper)
        for _ in range(self.steps):
            with torch.enable_grad():
                loss = -self.model(point.requires_grad_()).log_softmax(1).sum()
                (gradient,) = torch.autograd.grad(loss, point)
            point = (point.detach() + radius / 2 * gradient.sign()).clamp(lower, upper)
        return self.model(point + (images - origin))
