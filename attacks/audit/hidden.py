"""Finds the networks that a defence runs besides the model that it was given, and watches them in the same way."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from attacks.watched import Watched

MAX_NETWORKS = 4


@dataclass
class _Call:
    in_base: bool
    holds_network: bool = False
    runs_weights: bool = False


@torch.no_grad()
def windows(watched: Watched, classes: int) -> list[Watched]:
    """A network is the innermost module that turns images into as many logits as there are classes."""
    images = torch.stack([watched.example] * 2)
    found = list[nn.Module]()
    stack = [_Call(in_base=False)]

    def enter(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # The base model records its input, and then calls its own network.
        stack.append(_Call(in_base=bool(recorded) or stack[-1].in_base))
        recorded.clear()

    def leave(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        call = stack.pop()
        gives_logits = isinstance(output, Tensor) and output.shape[1:] == (classes,)
        # TorchScript's layers call no hooks.
        call.runs_weights |= any(True for _ in module.parameters(isinstance(module, torch.jit.ScriptModule)))
        is_network = gives_logits and call.runs_weights and _are_images(inputs, images)
        if is_network and not (call.in_base or call.holds_network):
            found.append(module)
        stack[-1].runs_weights |= call.runs_weights
        stack[-1].holds_network |= is_network or call.in_base or call.holds_network

    with (
        watched.seeded(0),
        watched.recording() as recorded,
        register_module_forward_pre_hook(enter),
        register_module_forward_hook(leave, always_call=True),
    ):
        watched.defended(images.clone())
    networks = list(dict.fromkeys(found))[:MAX_NETWORKS]
    return [_window(watched, network, place) for place, network in enumerate(networks)]


def _are_images(inputs: tuple[Any, ...], images: Tensor) -> bool:
    is_batch = len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].dim() == 4
    return is_batch and inputs[0].shape[1] in (images.shape[1], 3)


def _window(watched: Watched, network: nn.Module, place: int) -> Watched:
    own = copy.deepcopy(network).requires_grad_(False)
    learned = watched.learned.setdefault(("hidden", place), {})
    return replace(watched, base=own, features=None, recording=partial(_recording, network), learned=learned)


@contextmanager
def _recording(network: nn.Module, calls: list[Tensor] | None = None) -> Iterator[list[Tensor]]:
    seen = [] if calls is None else calls

    def see(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if module is network:
            seen.append(inputs[0].clone())

    # Global, as TorchScript takes no hook of its own.
    with register_module_forward_pre_hook(see):
        yield seen
