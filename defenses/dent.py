"""Dent+ (Wang et al., arXiv 2105.08714), with its code's CIFAR-10 settings, which leave out the input smoothing."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive

# AdaMod's (Ding et al. 2019): for the gradient, its square, and the step size.
BETAS = 0.99, 0.999, 0.6


@dataclass(frozen=True)
class Dent:
    """Adapts each image's own BatchNorm scales and shifts, to make the batch's predictions confident and varied."""

    steps: int = 6
    rate: float = 0.006
    batch: int = 128

    version: ClassVar = 1
    needs: ClassVar = {"layers"}

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, rate=self.rate, batch=self.batch)

    @property
    def predicts_in_batches_of(self) -> int:
        return self.batch

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        return None if _batch_norms(model) else "it adapts BatchNorm2d layers, and the model shows none"

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Adapting(model, self)


class _Adapting(nn.Module):
    def __init__(self, model: Model, settings: Dent) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self._norms = _batch_norms(model)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._predict(batch, self._adapt(batch)) for batch in images.split(self.settings.batch)])

    def _adapt(self, images: Tensor) -> Tensor:
        """What to add to the scales and to the shifts, of shape (2, images, all the layers' channels)."""
        changes = images.new_zeros(2, len(images), sum(norm.num_features for norm in self._norms.values()))
        mean, square, limit = (torch.zeros_like(changes) for _ in BETAS)
        for step in range(1, self.settings.steps + 1):
            with torch.enable_grad():
                probabilities = self._predict(images.detach(), changes.requires_grad_()).softmax(1)
                loss = _entropy(probabilities).mean() - _entropy(probabilities.mean(0))
                (gradient,) = torch.autograd.grad(loss, changes)
            mean = mean.lerp(gradient, 1 - BETAS[0])
            square = square.lerp(gradient**2, 1 - BETAS[1])
            size = self.settings.rate * (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step) / (square.sqrt() + 1e-8)
            limit = limit.lerp(size, 1 - BETAS[2])
            changes = changes.detach() - torch.minimum(size, limit) * mean
        return changes

    def _predict(self, images: Tensor, changes: Tensor) -> Tensor:
        parts = changes[..., None, None].split([norm.num_features for norm in self._norms.values()], 2)
        hooks = {
            name: partial(_adjusted, norm, part) for (name, norm), part in zip(self._norms.items(), parts, strict=True)
        }
        with self.model.hooked(hooks):
            return self.model(images)


def _adjusted(norm: nn.BatchNorm2d, change: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    standardised = F.batch_norm(inputs, norm.running_mean, norm.running_var, eps=norm.eps)
    return outputs.addcmul(standardised, change[0]) + change[1]


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-5).log()).sum(-1)


def _batch_norms(model: Model) -> dict[str, nn.BatchNorm2d]:
    norms = {name: layer for name, layer in model.layers.items() if isinstance(layer, nn.BatchNorm2d)}
    return {name: norm for name, norm in norms.items() if norm.running_mean is not None}
