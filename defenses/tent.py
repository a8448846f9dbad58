"""Continual Tent (Wang et al., ICLR 2021), with its code's CIFAR-10 settings."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive

# Adam's.
BETAS = (0.9, 0.999)
EPSILON = 1e-8


@dataclass(frozen=True)
class Tent:
    """BatchNorm uses each batch's statistics, and keeps learning scales and shifts that make predictions confident."""

    rate: float = 0.001
    batch: int = 200

    version: ClassVar = 1
    needs: ClassVar = {"layers"}
    remembers: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(rate=self.rate, batch=self.batch)

    @property
    def predicts_in_batches_of(self) -> int:
        return self.batch

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        return None if _batch_norms(model) else "it adapts BatchNorm2d layers, and the model shows none"

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Adapting(model, self)


class WithBatchStatistics(nn.Module):
    """The model, with each BatchNorm2d on the statistics of the batch."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.channels = {name: norm.num_features for name, norm in _batch_norms(model).items()}

    def forward(self, images: Tensor, changes: Tensor | None = None) -> Tensor:
        """`changes`, of shape (2, all the layers' channels), are added to the scales and to the shifts."""
        sizes = list(self.channels.values())
        layers = _batch_norms(self.model)
        parts = (images.new_zeros(2, sum(sizes)) if changes is None else changes).split(sizes, 1)
        hooks = {
            name: partial(_normalised, layers[name], part) for name, part in zip(self.channels, parts, strict=True)
        }
        with self.model.hooked(hooks):
            return self.model(images)


class _Adapting(nn.Module):
    changes: Tensor
    moments: Tensor

    def __init__(self, model: Model, settings: Tent) -> None:
        super().__init__()
        self.network = WithBatchStatistics(model)
        self.settings = settings
        self.steps = 0
        self.register_buffer("changes", torch.zeros(2, sum(self.network.channels.values())))
        self.register_buffer("moments", torch.zeros(2, *self.changes.shape))

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._predict_and_learn(batch) for batch in images.split(self.settings.batch)])

    def _predict_and_learn(self, images: Tensor) -> Tensor:
        keeps_graph = images.requires_grad and torch.is_grad_enabled()
        with torch.enable_grad():
            changes = self.changes.detach().requires_grad_()
            logits: Tensor = self.network(images, changes)
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
            (gradient,) = torch.autograd.grad(entropy, changes, retain_graph=keeps_graph)
        self.steps += 1
        mean = self.moments[0].lerp(gradient, 1 - BETAS[0])
        square = self.moments[1].lerp(gradient**2, 1 - BETAS[1])
        scale = (square / (1 - BETAS[1] ** self.steps)).sqrt() + EPSILON
        self.changes = self.changes - self.settings.rate * mean / (1 - BETAS[0] ** self.steps) / scale
        self.moments = torch.stack([mean, square])
        return logits if keeps_graph else logits.detach()


def _normalised(norm: nn.BatchNorm2d, change: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    scale, shift = (norm.weight + change[0], norm.bias + change[1]) if norm.affine else (None, None)
    # Not F.batch_norm, which refuses a single value for each channel.
    return torch.batch_norm(inputs, scale, shift, None, None, True, 0, norm.eps, torch.backends.cudnn.enabled)


def _batch_norms(model: Model) -> dict[str, nn.BatchNorm2d]:
    return {name: layer for name, layer in model.layers.items() if isinstance(layer, nn.BatchNorm2d)}
