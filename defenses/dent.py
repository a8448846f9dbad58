"""Dent: test-time entropy minimisation with separate BatchNorm parameters for each image."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, Shape, State, Train, require_positive


@dataclass(frozen=True)
class Dent:
    """Adapts each image's own BatchNorm scales and shifts, to make the batch's predictions confident and varied.

    This is Dent+ (Wang et al., arXiv 2105.08714), with its code's CIFAR-10 settings, which leave out the input
    smoothing. Nothing is kept from one batch to the next.

    Args:
        steps: The number of optimiser steps for each batch.
        rate: The learning rate of the optimiser, AdaMod.
        batch: The number of images that are adapted together.
    """

    steps: int = 6
    rate: float = 0.006
    batch: int = 128

    version: ClassVar = 1
    needs: ClassVar = {"layers"}

    def __post_init__(self) -> None:
        """Checks the user's `steps`, learning `rate` and `batch` size for Dent, which adapts BatchNorm at test time."""
        require_positive(steps=self.steps, rate=self.rate, batch=self.batch)

    @property
    def predicts_in_batches_of(self) -> int:
        """The size of the batches that Dent adapts to at test time. A prediction depends on the rest of its batch.

        The harness reads this, so as to always judge an image among the same neighbours.
        """
        return self.batch

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why Dent can't defend this model, for the user: it has no BatchNorm to adapt. None if it can."""
        return None if _batch_norms(model) else "it adapts BatchNorm2d layers, and the model shows none"

    def fit(self, model: Model, train: Train) -> State:
        """Dent adapts BatchNorm as it predicts, and needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, whose BatchNorm scales and shifts Dent adapts afresh to each batch."""
        return _Adapting(model, self)


class _Adapting(nn.Module):
    """The model under Dent. The adaptation goes through hooks, so the model's own weights never change."""

    def __init__(self, model: Model, settings: Dent) -> None:
        """Puts the model under Dent, and finds the BatchNorm layers that it will adapt to each batch."""
        super().__init__()
        self.model = model
        self.settings = settings
        self._norms = _batch_norms(model)

    def forward(self, images: Tensor) -> Tensor:
        """Splits the images into Dent's batches, and classifies each with BatchNorm parameters adapted to it."""
        return torch.cat([self._predict(batch, self._adapt(batch)) for batch in images.split(self.settings.batch)])

    def _adapt(self, images: Tensor) -> Tensor:
        """Dent: learns what to add to each image's BatchNorm scales and shifts to make the predictions confident.

        The result has the shape (2, images, all layers' channels). The loss is the mean entropy of the predictions,
        less the entropy of the mean prediction. The second term keeps the batch from collapsing to one class.
        """
        channels = sum(norm.num_features for norm in self._norms.values())
        changes = images.new_zeros(2, len(images), channels)
        optimizer = _AdaMod(changes, self.settings.rate)
        for _ in range(self.settings.steps):
            with torch.enable_grad():
                probabilities = self._predict(images.detach(), changes.requires_grad_()).softmax(1)
                loss = _entropy(probabilities).mean() - _entropy(probabilities.mean(0))
                (gradient,) = torch.autograd.grad(loss, changes)
            changes = changes.detach() - optimizer.update_for(gradient)
        return changes

    def _predict(self, images: Tensor, changes: Tensor) -> Tensor:
        """The logits under Dent's `changes` (2, images, all layers' channels) to the BatchNorm scales and shifts.

        Hooks add them, so that each image has its own and the model's weights never change.
        """
        channels = [norm.num_features for norm in self._norms.values()]
        changes_by_layer = changes[..., None, None].split(channels, 2)
        hooks = {
            name: partial(_add_to_scale_and_shift, norm, change)
            for (name, norm), change in zip(self._norms.items(), changes_by_layer, strict=True)
        }
        with self.model.hooked(hooks):
            return self.model(images)


class _AdaMod:
    """AdaMod (Ding et al. 2019) for one tensor: Adam, with each step size capped by its own running mean.

    Args:
        parameter: The tensor to optimise, for its shape, type and device.
        rate: The learning rate.
        betas: The decay of the running means of the gradient, of its square, and of the step size.
    """

    def __init__(self, parameter: Tensor, rate: float, betas: tuple[float, float, float] = (0.99, 0.999, 0.6)) -> None:
        """Starts AdaMod, Dent's optimiser, for one tensor: Adam, with each step size capped by its own running mean.

        `betas` are the decays of the running means of the gradient, of its square, and of the step size.
        """
        self.rate = rate
        self.betas = betas
        self.steps = 0
        self.mean_gradient = torch.zeros_like(parameter)
        self.mean_square = torch.zeros_like(parameter)
        self.mean_step_size = torch.zeros_like(parameter)

    def update_for(self, gradient: Tensor) -> Tensor:
        """Advances AdaMod's running means by one gradient, and returns what to subtract from the parameter."""
        gradient_beta, square_beta, step_size_beta = self.betas
        self.steps += 1
        self.mean_gradient = self.mean_gradient.lerp(gradient, 1 - gradient_beta)
        self.mean_square = self.mean_square.lerp(gradient**2, 1 - square_beta)
        unbiased_rate = self.rate * (1 - square_beta**self.steps) ** 0.5 / (1 - gradient_beta**self.steps)
        step_size = unbiased_rate / (self.mean_square.sqrt() + 1e-8)
        self.mean_step_size = self.mean_step_size.lerp(step_size, 1 - step_size_beta)
        return torch.minimum(step_size, self.mean_step_size) * self.mean_gradient


def _add_to_scale_and_shift(norm: nn.BatchNorm2d, change: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
    """A hook that gives what `norm` would output with `change[0]` added to its scale and `change[1]` to its shift.

    With it Dent adapts BatchNorm for each image, without touching the model's weights.
    """
    standardised = F.batch_norm(inputs, norm.running_mean, norm.running_var, eps=norm.eps)
    return outputs.addcmul(standardised, change[0]) + change[1]


def _entropy(probabilities: Tensor) -> Tensor:
    """The entropy of each distribution over classes, for Dent's loss. The 1e-5 keeps the logarithm finite."""
    return -(probabilities * (probabilities + 1e-5).log()).sum(-1)


def _batch_norms(model: Model) -> dict[str, nn.BatchNorm2d]:
    """The model's BatchNorm2d layers that have running statistics, by name: the layers that Dent adapts."""
    norms = {name: layer for name, layer in model.layers.items() if isinstance(layer, nn.BatchNorm2d)}
    return {name: norm for name, norm in norms.items() if norm.running_mean is not None}
