"""Tent: test-time entropy minimisation that carries on from batch to batch."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive


@dataclass(frozen=True)
class Tent:
    """BatchNorm uses each batch's statistics, and keeps learning scales and shifts that make predictions confident.

    This is continual Tent (Wang et al., ICLR 2021), with its code's CIFAR-10 settings. It is never reset.

    Args:
        rate: The learning rate of Adam, which takes one step after each batch.
        batch: The number of images in a batch.
    """

    rate: float = 0.001
    batch: int = 200

    version: ClassVar = 1
    needs: ClassVar = {"layers"}
    remembers: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's learning `rate` and `batch` size for Tent, which adapts BatchNorm at test time."""
        require_positive(rate=self.rate, batch=self.batch)

    @property
    def predicts_in_batches_of(self) -> int:
        """The size of the batches that Tent adapts to at test time. A prediction depends on the rest of its batch.

        The harness reads this, so as to always judge an image among the same neighbours.
        """
        return self.batch

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why Tent can't defend this model, for the user: it has no BatchNorm to adapt. None if it can."""
        return None if _batch_norms(model) else "it adapts BatchNorm2d layers, and the model shows none"

    def fit(self, model: Model, train: Train) -> State:
        """Tent adapts BatchNorm as it predicts, and needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, whose BatchNorm layers Tent adapts to each batch, and never resets."""
        return _Adapting(model, self)


class WithBatchStatistics(nn.Module):
    """The model with each BatchNorm2d on the statistics of the current batch, in place of its running statistics."""

    def __init__(self, model: Model) -> None:
        """Wraps the model so that BatchNorm uses each batch's statistics, as in Tent, and notes the layers' widths."""
        super().__init__()
        self.model = model
        self.channels = {name: norm.num_features for name, norm in _batch_norms(model).items()}

    def forward(self, images: Tensor, changes: Tensor | None = None) -> Tensor:
        """The model's logits when BatchNorm uses the statistics of `images`, as in test-time adaptation (Tent).

        Args:
            images: The batch.
            changes: What to add to the layers' scales and to their shifts, of shape (2, all layers' channels).
        """
        channels = list(self.channels.values())
        if changes is None:
            changes = images.new_zeros(2, sum(channels))
        norms = _batch_norms(self.model)
        hooks = {
            name: partial(_normalise_by_batch, norms[name], change)
            for name, change in zip(self.channels, changes.split(channels, 1), strict=True)
        }
        with self.model.hooked(hooks):
            return self.model(images)


class _Adapting(nn.Module):
    """The model under Tent. What it learns is kept in this module, so the model's own weights never change."""

    changes: Tensor
    """What has been added so far to the BatchNorm scales and shifts, of shape (2, all layers' channels)."""
    moments: Tensor
    """Adam's running means of the gradient and of its square, stacked."""

    def __init__(self, model: Model, settings: Tent) -> None:
        """Puts the model under Tent, with no change yet to its BatchNorm scales and shifts (`changes`).

        Those and Adam's `moments` are kept here from batch to batch, so the model's own weights never change.
        """
        super().__init__()
        self.network = WithBatchStatistics(model)
        self.settings = settings
        self.steps = 0
        self.register_buffer("changes", torch.zeros(2, sum(self.network.channels.values())))
        self.register_buffer("moments", torch.zeros(2, *self.changes.shape))

    def forward(self, images: Tensor) -> Tensor:
        """Classifies the images in Tent's batches, in order, and learns from each batch before the next."""
        return torch.cat([self._predict_and_learn(batch) for batch in images.split(self.settings.batch)])

    def _predict_and_learn(self, images: Tensor) -> Tensor:
        """Tent: returns one batch's logits, and updates the BatchNorm scales and shifts to lower their entropy."""
        # An attack will backpropagate through the logits, so Tent's own backward pass must leave their graph.
        caller_needs_gradients = images.requires_grad and torch.is_grad_enabled()
        with torch.enable_grad():
            changes = self.changes.detach().requires_grad_()
            logits: Tensor = self.network(images, changes)
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
            (gradient,) = torch.autograd.grad(entropy, changes, retain_graph=caller_needs_gradients)
        self._adam_step(gradient)
        return logits if caller_needs_gradients else logits.detach()

    def _adam_step(self, gradient: Tensor, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> None:
        """Takes one Adam step on `changes`, Tent's running adjustment of the BatchNorm scales and shifts."""
        self.steps += 1
        mean, square = self.moments
        mean = mean.lerp(gradient, 1 - beta1)
        square = square.lerp(gradient**2, 1 - beta2)
        denominator = (square / (1 - beta2**self.steps)).sqrt() + epsilon
        self.changes = self.changes - self.settings.rate * mean / (1 - beta1**self.steps) / denominator
        self.moments = torch.stack([mean, square])


def _normalise_by_batch(norm: nn.BatchNorm2d, change: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """A hook that redoes `norm` on the batch's statistics, with `change` added to its scale and to its shift.

    With it Tent adapts BatchNorm without touching the model's weights or mode.
    """
    # A layer that isn't affine has no scale or shift to change.
    scale = None
    shift = None
    if norm.affine:
        scale = norm.weight + change[0]
        shift = norm.bias + change[1]
    # Not F.batch_norm, which refuses a single value for each channel.
    return torch.batch_norm(
        inputs,
        scale,
        shift,
        running_mean=None,
        running_var=None,
        training=True,
        momentum=0,
        eps=norm.eps,
        cudnn_enabled=torch.backends.cudnn.enabled,
    )


def _batch_norms(model: Model) -> dict[str, nn.BatchNorm2d]:
    """The model's BatchNorm2d layers by name: the layers that Tent adapts."""
    return {name: layer for name, layer in model.layers.items() if isinstance(layer, nn.BatchNorm2d)}
