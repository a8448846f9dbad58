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
from bench.models.torch_modes import CallObserver, InFloat32, WithGradients, WithoutUnderflow


@dataclass(frozen=True)
class Remedies:
    """What a user's module needs while it runs. All but `grad_mode` slow each of its operations."""

    grad_mode: bool = False
    """The module takes gradients itself, and expects them to be on."""
    log_classes: int = 0
    """The number of classes, if the module ends in the logarithm of probabilities, which must not underflow."""
    float32: bool = False
    """The module casts to another float type, which is overridden."""
    gradients: bool = False
    """The module turns gradients off, which is overridden."""


class Boundary(nn.Module):
    """Runs a user's model or defence, `inner`, under its `remedies`, and returns float32 logits."""

    def __init__(self, inner: nn.Module, remedies: Remedies) -> None:
        super().__init__()
        self.inner = inner
        self.remedies = remedies
        self.training = False

    @property
    def stands_for(self) -> nn.Module:
        """The user's module. Hashes and the names of layers are taken from it, so that a boundary changes neither."""
        return self.inner

    def forward(self, images: Tensor) -> Tensor:
        """The output of the user's module, called under its remedies, as float32 logits."""
        return as_logits(_call_with_remedies(self.inner, images, self.remedies))


class ScaledRefusal(nn.Module):
    """A detector whose last column, the refusal, is brought from ±1e9 or ±inf near the others. No answer changes.

    Args:
        detector: Returns a column for each class and then the refusal's. Any other shape is refused.
        classes: The number of classes.
        is_surrogate: Whether it is a detector's surrogate, which may leave out the last column, and then never refuses.
    """

    def __init__(self, detector: nn.Module, classes: int, is_surrogate: bool = False) -> None:
        super().__init__()
        self.detector = detector
        self.classes = classes
        self.is_surrogate = is_surrogate

    def forward(self, images: Tensor) -> Tensor:
        """The detector's class logits, then a refusal column whose lead over them is squashed, but keeps its sign."""
        outputs: Tensor = self.detector(images)
        shape = tuple(getattr(outputs, "shape", ()))
        if self.is_surrogate and shape[1:] == (self.classes,):
            never_largest = outputs.amax(1, keepdim=True) - 1
            return torch.cat([outputs, never_largest], 1)
        if shape[1:] != (self.classes + 1,):
            found = f"shape {shape}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"it declares `rejects`, so it must return {self.classes + 1} columns, the {self.classes} classes' and "
                f"then the refusal's, but it returns {found}"
            )
        logits = outputs[:, :-1]
        lead = refusal(outputs).clamp(-1e9, 1e9).asinh()
        refusal_column = logits.amax(1) + lead
        return torch.cat([logits, refusal_column[:, None]], 1)


def with_boundary_if_needed(network: nn.Module, trial: nn.Module, images: Tensor) -> tuple[nn.Module, nn.Module]:
    """A user's model and its copy `trial`, each inside a `Boundary` unless they give plain float32 logits already.

    The remedies are found by calling `trial` on `images`. Unlike a defence, a model is rid of its own rounding, and its
    gradients are let through.
    """
    remedies, output = _find_remedies(trial, images, may_cast=True)
    if output is None:
        in_16_bits = _with_16_bit_weights(network, images)
        if in_16_bits is not None:
            return with_boundary_if_needed(in_16_bits, copy.deepcopy(in_16_bits), images)
    if not isinstance(output, Tensor):
        return network, trial  # the caller's next call reports what is wrong
    forcing_gradients = replace(remedies, gradients=True)
    if not _has_gradients(trial, images, remedies) and _has_gradients(trial, images, forcing_gradients):
        remedies = forcing_gradients
    is_plain_output = output.dtype == torch.float32 and not output.requires_grad and not output.is_inference()
    if remedies == Remedies() and is_plain_output:
        return network, trial
    return Boundary(network, remedies), Boundary(trial, remedies)


def remedies_for_defense(module: nn.Module, images: Tensor) -> Remedies:
    """What a user's defended `module` needs to run on `images`.

    Its own rounding and cut gradients get no remedy: they are part of what is measured.
    """
    remedies, _ = _find_remedies(module, images, may_cast=False)
    return remedies


def as_logits(output: Any) -> Tensor:
    """A module's output as float32 logits, finite for a class at -inf, and with no graph unless one is wanted."""
    logits: Tensor = logits_of(output)
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        return logits  # the caller says what is wrong with it
    logits = logits.float()
    if logits.requires_grad and not torch.is_grad_enabled():
        logits = logits.detach()
    if logits.is_inference():
        logits = logits.clone()
    # Looking for -inf first would make a GPU wait.
    return unmasked(logits) if logits.is_cuda or logits.isneginf().any() else logits


def logits_of(output: Any) -> Any:
    """The "logits" key or attribute of a module's output, as transformers' models have, or else the output itself."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def unmasked(logits: Tensor, gap: float = 30.0) -> Tensor:
    """Logits with each -inf raised to `gap` below the image's lowest other logit, so that losses stay finite.

    So far down, a class still has no probability in float32. An image with every class at -inf still has no prediction.
    """
    is_masked = logits == -torch.inf
    lowest = logits.masked_fill(is_masked, torch.inf).amin(1, keepdim=True)
    return torch.where(is_masked, lowest - gap, logits)


def _call_with_remedies(module: nn.Module, images: Tensor, remedies: Remedies) -> Any:
    """Calls a user's module on `images`, inside the PyTorch mode of each of its `remedies`."""
    wants_gradients = torch.is_grad_enabled()
    with ExitStack() as modes:
        # This also undoes any change that the module makes to the grad mode.
        modes.enter_context(torch.set_grad_enabled(wants_gradients or remedies.grad_mode))
        if remedies.gradients and wants_gradients:
            modes.enter_context(WithGradients())
        if remedies.log_classes:
            modes.enter_context(WithoutUnderflow(remedies.log_classes))
        if remedies.float32:
            modes.enter_context(InFloat32(images.device))
        return module(images)


@torch.no_grad()
def _find_remedies(module: nn.Module, images: Tensor, may_cast: bool) -> tuple[Remedies, Any]:
    """Calls a user's module, adding remedies until it runs, then those that its output shows it to need.

    Returns the remedies and the output. The output is None where no remedy makes the module run, and its next caller
    then reports the error. Only with `may_cast` is it forced into float32.
    """
    remedies = Remedies()
    while True:
        try:
            with CallObserver() as seen:
                output = logits_of(_call_with_remedies(module, images.clone(), remedies))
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

    was_rounded = output.shape in seen.shapes_in_16_bits
    in_float32 = replace(remedies, float32=True)
    if may_cast and was_rounded and _runs(module, images, in_float32):
        remedies = in_float32

    gives_log_probabilities = seen.took_log and ((output <= 0).all() or output.isneginf().any())
    without_underflow = replace(remedies, log_classes=output.shape[1])
    if gives_log_probabilities and _runs(module, images, without_underflow):
        remedies = without_underflow
    return remedies, output


@torch.no_grad()
def _with_16_bit_weights(network: nn.Module, images: Tensor) -> nn.Module | None:
    """A copy of `network` with its weights back in the 16-bit type they came in, if it then runs on `images`.

    This is for TorchScript, whose own casts to 16 bits are out of our reach, and fail against float32 weights.
    """
    for dtype in (torch.float16, torch.bfloat16):
        is_lossless = all(weight.to(dtype).float().equal(weight) for weight in network.parameters())
        if is_lossless:
            in_16_bits = copy.deepcopy(network).to(dtype)
            if _runs(in_16_bits, images, Remedies()):
                return in_16_bits
    return None


def _runs(module: nn.Module, images: Tensor, remedies: Remedies) -> bool:
    """Whether a user's module can be called on `images` under these remedies without raising."""
    with suppress(*PLUGIN_ERRORS):
        _call_with_remedies(module, images.clone(), remedies)
        return True
    return False


@torch.enable_grad()
def _has_gradients(module: nn.Module, images: Tensor, remedies: Remedies) -> bool:
    """Whether a user's module, under these remedies, gives logits that can be differentiated."""
    images = images.clone().requires_grad_()
    with suppress(*PLUGIN_ERRORS):
        logits = logits_of(_call_with_remedies(module, images.clone(), remedies))
        return bool(logits.requires_grad)
    return False
