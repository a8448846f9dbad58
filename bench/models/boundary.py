"""Where users' code ends. Whatever a model or a defence does with dtypes and grad mode, float32 logits come out."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from attacks.threats.criterion import refusal
from bench.errors import PLUGIN_ERRORS, InputError
from bench.models.torch_modes import InFloat32, Watching, WithGradients, WithoutUnderflow

# So far below the other logits, a masked class has no probability in float32.
MASKED_GAP = 30.0


@dataclass(frozen=True)
class Remedies:
    """What a module needs while it runs. All but the first slow each of its operations."""

    grad_mode: bool = False
    """It takes gradients itself, and expects them to be on."""
    log_classes: int = 0
    """The number of classes, where it ends in the logarithm of probabilities."""
    float32: bool = False
    gradients: bool = False


class Boundary(nn.Module):
    def __init__(self, inner: nn.Module, remedies: Remedies) -> None:
        super().__init__()
        self.inner = inner
        self.remedies = remedies
        self.training = False

    @property
    def stands_for(self) -> nn.Module:
        """Hashes and the names of layers are that module's."""
        return self.inner

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(_call(self.inner, images, self.remedies))


class Refusing(nn.Module):
    """A detector, whose last column of ±1e9 or ±inf is brought near the others. No answer changes."""

    def __init__(self, detector: nn.Module, classes: int, is_stand_in: bool = False) -> None:
        super().__init__()
        self.detector = detector
        self.classes = classes
        self.is_stand_in = is_stand_in

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.detector(images)
        shape = tuple(getattr(outputs, "shape", ()))
        if self.is_stand_in and shape[1:] == (self.classes,):
            return torch.cat([outputs, outputs.amax(1, keepdim=True) - 1], 1)
        if shape[1:] != (self.classes + 1,):
            found = f"shape {shape}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"it declares `rejects`, so it must return {self.classes + 1} columns, the {self.classes} classes' and "
                f"then the refusal's, but it returns {found}"
            )
        logits = outputs[:, :-1]
        lead = refusal(outputs).clamp(-1e9, 1e9).asinh()
        return torch.cat([logits, (logits.amax(1) + lead)[:, None]], 1)


def around_model(network: nn.Module, trial: nn.Module, images: Tensor) -> tuple[nn.Module, nn.Module]:
    """The network and its copy `trial`, as they are if they need no boundary. Their gradients are let through."""
    remedies, output = _try_out(trial, images, may_cast=True)
    if output is None and (narrow := _with_16_bit_weights(network, images)):
        return around_model(narrow, copy.deepcopy(narrow), images)
    if not isinstance(output, Tensor):
        return network, trial
    if not _has_gradients(trial, images, remedies) and _has_gradients(trial, images, replace(remedies, gradients=True)):
        remedies = replace(remedies, gradients=True)
    if remedies == Remedies() and output.dtype == torch.float32 and not (output.requires_grad or output.is_inference()):
        return network, trial
    return Boundary(network, remedies), Boundary(trial, remedies)


def remedies_for_defense(module: nn.Module, images: Tensor) -> Remedies:
    """Its own rounding and cut gradients stay: they are part of what is measured."""
    return _try_out(module, images, may_cast=False)[0]


def as_logits(output: Any) -> Tensor:
    """In float32, with a finite value for a class at -inf, and with no graph where none was asked for."""
    logits: Tensor = logits_of(output)
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        return logits  # whoever asked says what is wrong with it
    logits = logits.float()
    if logits.requires_grad and not torch.is_grad_enabled():
        logits = logits.detach()
    if logits.is_inference():
        logits = logits.clone()
    # Asking would make a GPU wait.
    return unmasked(logits) if logits.is_cuda or logits.isneginf().any() else logits


def logits_of(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def unmasked(logits: Tensor) -> Tensor:
    """Where every class is at -inf, there is still no prediction."""
    masked = logits == -torch.inf
    floor = logits.masked_fill(masked, torch.inf).amin(1, keepdim=True) - MASKED_GAP
    return torch.where(masked, floor, logits)


def _call(module: nn.Module, images: Tensor, remedies: Remedies) -> Any:
    wants_gradients = torch.is_grad_enabled()
    with ExitStack() as modes:
        # This also undoes any change that the module makes to the mode.
        modes.enter_context(torch.set_grad_enabled(wants_gradients or remedies.grad_mode))
        if remedies.gradients and wants_gradients:
            modes.enter_context(WithGradients())
        if remedies.log_classes:
            modes.enter_context(WithoutUnderflow(remedies.log_classes))
        if remedies.float32:
            modes.enter_context(InFloat32(images.device))
        return module(images)


@torch.no_grad()
def _try_out(module: nn.Module, images: Tensor, may_cast: bool) -> tuple[Remedies, Any]:
    """With its output. That is None where no remedy makes it run, and the next caller then reports the error."""
    remedies = Remedies()
    while True:
        try:
            with Watching() as seen:
                output = logits_of(_call(module, images.clone(), remedies))
            break
        except PLUGIN_ERRORS as error:
            if "require grad" in str(error) and not remedies.grad_mode:
                remedies = replace(remedies, grad_mode=True)
            elif may_cast and not remedies.float32:
                remedies = replace(remedies, float32=True)
            else:
                return Remedies(), None
    if not isinstance(output, Tensor) or output.dim() != 2:
        return remedies, output
    if may_cast and output.shape in seen.shapes_in_16_bits:
        remedies = _if_it_runs(module, images, replace(remedies, float32=True)) or remedies
    if seen.took_log and ((output <= 0).all() or output.isneginf().any()):
        remedies = _if_it_runs(module, images, replace(remedies, log_classes=output.shape[1])) or remedies
    return remedies, output


@torch.no_grad()
def _with_16_bit_weights(network: nn.Module, images: Tensor) -> nn.Module | None:
    """As they were before they were made float32, for TorchScript whose casts are out of our reach."""
    for dtype in (torch.float16, torch.bfloat16):
        if all(weight.to(dtype).float().equal(weight) for weight in network.parameters()):
            narrow = copy.deepcopy(network).to(dtype)
            if _if_it_runs(narrow, images, Remedies()):
                return narrow
    return None


def _if_it_runs(module: nn.Module, images: Tensor, remedies: Remedies) -> Remedies | None:
    with suppress(*PLUGIN_ERRORS):
        _call(module, images.clone(), remedies)
        return remedies
    return None


@torch.enable_grad()
def _has_gradients(module: nn.Module, images: Tensor, remedies: Remedies) -> bool:
    images = images.clone().requires_grad_()
    with suppress(*PLUGIN_ERRORS):
        return bool(logits_of(_call(module, images.clone(), remedies)).requires_grad)
    return False
