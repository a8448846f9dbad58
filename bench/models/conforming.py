"""Makes any way of writing a classifier behave as the plain one does. A model that already does is left as it is."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from attacks.faults import one_line
from bench.config import wrappers
from bench.errors import PLUGIN_ERRORS, InputError
from bench.machine import crashes
from bench.models.boundary import MASKED_GAP as MASKED_GAP
from bench.models.boundary import around_model, logits_of, unmasked

_inside = threading.local()


@dataclass(frozen=True)
class Quirks:
    writes_to_input: bool = False
    wraps_logits: bool = False
    needs_two_images: bool = False
    """As after a bare `.squeeze()`."""
    masks_classes: bool = False
    checkpoints: bool = False
    """Reentrant checkpointing, which `autograd.grad` refuses."""


class Conforming(nn.Module):
    version: ClassVar = 1

    def __init__(self, inner: nn.Module, quirks: Quirks) -> None:
        super().__init__()
        self.inner = inner
        self.quirks = quirks
        self.training = False
        if quirks.checkpoints:
            _let_checkpoints_be_skipped()

    def forward(self, images: Tensor) -> Tensor:
        doubled = self.quirks.needs_two_images and len(images) == 1
        _inside.skipping = self.quirks.checkpoints
        try:
            logits: Tensor = logits_of(self.inner(torch.cat([images, images]) if doubled else images.clone()))
        finally:
            _inside.skipping = False
        if self.quirks.masks_classes:
            logits = unmasked(logits)
        return logits[:1] if doubled else logits


def conform(network: nn.Module, trial: nn.Module, images: Tensor, label: str) -> nn.Module:
    """`trial` is a copy of `network` to try out, on two images at a time. Refuses one that gives no logits."""
    further = images[2:]
    images = images[:2]
    given = images.clone()
    try:
        with torch.no_grad(), crashes.step(f"first call of {label}"):
            network, trial = around_model(network, trial, images)
            output = trial(given)
            # Only some images may have a class masked.
            outputs = [output, *(trial(pair.clone()) for pair in further.split(2) if len(pair) == 2)]
    except PLUGIN_ERRORS as error:
        raise InputError(f"{label} fails on images of shape {tuple(images.shape)}: {one_line(error)}") from error
    logits = logits_of(output)
    _require_logits(logits, len(images), label)
    quirks = Quirks(
        writes_to_input=given._version > 0 or not torch.equal(given, images),
        wraps_logits=logits is not output,
        needs_two_images=not _takes_one_image(trial, images[:1]),
        masks_classes=any(logits_of(each).isneginf().any() for each in outputs),
        checkpoints=_checkpoints(trial, images),
    )
    return network if quirks == Quirks() else Conforming(network, quirks)


def _require_logits(logits: object, count: int, label: str) -> None:
    if isinstance(logits, Tensor) and logits.dim() == 2 and len(logits) == count and logits.shape[1] >= 2:
        return
    if isinstance(logits, Tensor):
        found = f"shape {tuple(logits.shape)}"
        cure = wrappers.ONE_OUTPUT if logits.numel() == count else ""
    elif isinstance(logits, Mapping):
        found = f"a dict of {', '.join(map(str, logits))}"
        cure = wrappers.FIRST_OUTPUT.replace("(x)[0]", "(x)[KEY]")
    else:
        found = f"a {type(logits).__name__}"
        cure = wrappers.FIRST_OUTPUT if isinstance(logits, tuple | list) else ""
    advice = f" Wrap it:\n{cure}" if cure else ""
    raise InputError(f"{label} returns {found}. It must return logits of shape (images, classes >= 2).{advice}")


@torch.no_grad()
def _takes_one_image(network: nn.Module, image: Tensor) -> bool:
    try:
        logits = logits_of(network(image.clone()))
        return bool(logits.dim() == 2 and len(logits) == 1)
    except PLUGIN_ERRORS:
        return False


@torch.enable_grad()
def _checkpoints(network: nn.Module, images: Tensor) -> bool:
    images = images.clone().requires_grad_()
    try:
        torch.autograd.grad(logits_of(network(images.clone()))[:, 0].sum(), images)
    except PLUGIN_ERRORS as error:  # the preflight reports any other
        return "checkpoint" in str(error).lower()
    return False


@cache
def _let_checkpoints_be_skipped() -> None:
    """Checkpointing only trades time for memory. Outside a `Conforming` model it goes on as before."""
    checkpointed = CheckpointFunction.apply

    def apply(function: Any, preserve_rng: bool, *arguments: Any) -> Any:
        skipping = getattr(_inside, "skipping", False)
        return function(*arguments) if skipping else checkpointed(function, preserve_rng, *arguments)

    CheckpointFunction.apply = staticmethod(apply)
