"""Wrappers that give an attack something to climb where a model offers nothing usable."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from attacks.target import Logits


@dataclass(frozen=True)
class WithoutGradient:
    """For a model that raises when it is asked for one."""

    model: Logits

    def __call__(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model(images.detach())


@dataclass(frozen=True)
class LogProbabilities:
    """The logarithm of a softmax has the logits' margins."""

    model: Logits

    def __call__(self, images: Tensor) -> Tensor:
        return self.model(images).clamp_min(torch.finfo(torch.float32).tiny).log()


@dataclass(frozen=True)
class Surrogate:
    """The model's values with the stand-in's gradients."""

    model: Logits
    stand_in: Logits

    def __call__(self, images: Tensor) -> Tensor:
        values = WithoutGradient(self.model)(images)
        if not images.requires_grad:
            return values
        slopes = self.stand_in(images)
        slopes = nn.functional.pad(slopes, (0, values.shape[1] - slopes.shape[1]))  # a detector has a column more
        return values + (slopes - slopes.detach())


class IdentityBackward:
    """BPDA's default stand-in: the base model at the last image that the defence gave it, as if that were the input."""

    def __init__(self, base: nn.Module) -> None:
        self._base = base
        self._last: Tensor | None = None
        base.register_forward_pre_hook(self._remember)

    def _remember(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._last = inputs[0].detach()

    def __call__(self, images: Tensor) -> Tensor:
        seen = images.detach() if self._last is None or self._last.shape != images.shape else self._last
        logits: Tensor = self._base(seen + (images - images.detach()))
        self._last = None
        return logits
