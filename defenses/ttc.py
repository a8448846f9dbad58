"""Test-time counterattacks (Xing et al., CVPR 2025)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Ttc:
    """TTC: if noise hardly moves an image's embedding, it takes that for an attack, and pushes the embedding away."""

    radius: float = 4 / 255
    steps: int = 2
    step_size: float = 1 / 255
    tau: float = 0.2
    beta: float = 2.0

    version: ClassVar = 1
    needs: ClassVar = {"head"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(radius=self.radius, steps=self.steps, step_size=self.step_size, tau=self.tau, beta=self.beta)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Counterattack(model, self)


class _Counterattack(nn.Module):
    def __init__(self, model: Model, settings: Ttc) -> None:
        super().__init__()
        self.model = model
        self.settings = settings

    def forward(self, images: Tensor) -> Tensor:
        settings = self.settings
        fixed = images.detach()

        def allowed(delta: Tensor) -> Tensor:
            return (fixed + delta.clamp(-settings.radius, settings.radius)).clamp(0, 1) - fixed

        with torch.no_grad():
            anchor = self.model.embedding(fixed)
        deltas = [allowed(settings.radius * (2 * torch.rand_like(fixed) - 1))]
        drifts = []
        for _ in range(settings.steps):
            with torch.enable_grad():
                point = (fixed + deltas[-1]).requires_grad_()
                drifts.append((self.model.embedding(point) - anchor).square().sum(1))
                (gradient,) = torch.autograd.grad(drifts[-1].sum(), point)
            deltas.append(allowed(deltas[-1] + settings.step_size * gradient.sign()))
        weights = [math.exp(settings.beta * (step - settings.steps)) for step in range(len(deltas))]
        counterattack = torch.stack([weight * delta for weight, delta in zip(weights, deltas, strict=True)]).sum(
            0
        ) / sum(weights)
        is_suspect = drifts[0].detach().sqrt() / anchor.norm(dim=1) < settings.tau
        return self.model(images + torch.where(is_suspect.view(-1, 1, 1, 1), counterattack, deltas[0]))
