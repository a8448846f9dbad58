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


@torch.no_grad()
def watch_hidden_networks(watched: Watched, classes: int, max_networks: int = 4) -> list[Watched]:
    """Finds the classifiers that a defence runs besides the model that it was given, so that BPDA can attack them too.

    The defence is run once, with hooks on every module. Each classifier is returned as a `Watched`, the object through
    which attacks see a network's inputs inside the defence, with that classifier in the base model's place.
    """
    # Two copies of one image are enough to show which modules run. The base model's calls are recorded so that its own
    # modules can be left out.
    images = torch.stack([watched.example] * 2)
    with watched.seeded(0), watched.recording() as base_calls:
        finder = _NetworkFinder(base_calls, classes, channels=images.shape[1])
        with (
            register_module_forward_pre_hook(finder.enter),
            register_module_forward_hook(finder.leave, always_call=True),
        ):
            watched.defended(images.clone())
    distinct = list(dict.fromkeys(finder.networks))[:max_networks]
    return [_watch(watched, network, index) for index, network in enumerate(distinct)]


@dataclass
class _ModuleCall:
    """What is known about a call of a module that is under way."""

    is_in_base_model: bool
    holds_network: bool = False
    """Whether it has called a network, or the base model."""
    uses_weights: bool = False


class _NetworkFinder:
    """Global hooks that collect *networks*: the innermost modules that turn images into logits by weights of their own.

    Args:
        base_calls: The list into which the base model's calls are being recorded. The finder empties it.
        classes: How many logits a network gives.
        channels: How many channels the defence's images have.
    """

    def __init__(self, base_calls: list[Tensor], classes: int, channels: int) -> None:
        """Prepares to collect, in `networks`, the classifiers other than the base model that a defence runs.

        `base_calls` gains an entry whenever the base model starts, which is how that is told from the others. A
        classifier is known by taking images of `channels` and giving `classes` logits.
        """
        self.networks: list[nn.Module] = []
        self._base_calls = base_calls
        self._classes = classes
        self._channels = channels
        # The module calls that are under way, the innermost last. The first entry stands for the defence itself.
        self._stack = [_ModuleCall(is_in_base_model=False)]

    def enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """A hook before every module's call, which tracks whether the call is inside the base model.

        The search is for a defence's other classifiers, so the base model's own modules must not be collected.
        """
        # The base model adds its input to `_base_calls` just before it calls its own network. So an entry there means
        # that this module is that network, and it is cleared so that it marks no later call.
        starts_base_model = bool(self._base_calls)
        self._base_calls.clear()
        self._stack.append(_ModuleCall(starts_base_model or self._stack[-1].is_in_base_model))

    def leave(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """A hook after every module's call, which collects the module if it is a classifier other than the base model.

        A classifier turns images into logits, using weights. What ran is passed up to the calling module, so that a
        mere wrapper around a classifier isn't collected too.
        """
        call = self._stack.pop()
        # TorchScript's layers call no hooks, so their weights count as the outer module's.
        parameters = module.parameters(recurse=isinstance(module, torch.jit.ScriptModule))
        call.uses_weights |= next(parameters, None) is not None
        gives_logits = isinstance(output, Tensor) and output.shape[1:] == (self._classes,)
        is_network = gives_logits and call.uses_weights and self._are_images(inputs)
        if is_network and not (call.is_in_base_model or call.holds_network):
            self.networks.append(module)
        caller = self._stack[-1]
        caller.uses_weights |= call.uses_weights
        caller.holds_network |= is_network or call.is_in_base_model or call.holds_network

    def _are_images(self, inputs: tuple[Any, ...]) -> bool:
        """Whether a module got one batch of images, in RGB or the defence's channels, as a whole classifier would."""
        is_batch = len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].dim() == 4
        return is_batch and inputs[0].shape[1] in (self._channels, 3)


def _watch(watched: Watched, network: nn.Module, index: int) -> Watched:
    """A copy of `watched` in which `network`, another classifier that the defence runs, takes the base model's place.

    A `Watched` gives attacks the base model (`base`), and the inputs that the defence hands it (`recording`). So BPDA,
    written for the base model, works on the copy too. What attacks learn about `network` is cached under `index`.
    """
    # Attacks differentiate a copy, so that the defence's own network is left as it is.
    frozen_copy = copy.deepcopy(network).requires_grad_(False)
    learned = watched.learned.setdefault(("hidden", index), {})
    # `features` reads the base model's last layer, which says nothing about this network.
    return replace(watched, base=frozen_copy, features=None, recording=partial(_recording, network), learned=learned)


@contextmanager
def _recording(network: nn.Module, calls: list[Tensor] | None = None) -> Iterator[list[Tensor]]:
    """Yields a list, a new one unless `calls` is given, that fills with each batch that `network` is called on.

    BPDA needs those batches, to take the network's gradient at the inputs that the defence really gives it.
    """
    record = [] if calls is None else calls

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """A hook before every module's call, which keeps a copy of the input if the module is `network`, for BPDA."""
        if module is network:
            record.append(inputs[0].clone())

    # A global hook, as TorchScript takes none of its own.
    with register_module_forward_pre_hook(record_call):
        yield record
