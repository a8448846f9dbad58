"""The model as a defence sees it: callable, split at its last layer, and counting its passes."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch._functorch.config
from torch import Tensor, nn

from attacks.faults import one_line
from attacks.watched import Interceptor
from bench.errors import InputError
from bench.models.boundary import Boundary, as_logits
from bench.models.loaders.zero_shot import ZeroShot
from defenses.base import Hook, Shape


class Passes:
    """Images through the base network, forward and backward."""

    def __init__(self) -> None:
        self.forward = self.backward = 0
        self._lock = threading.Lock()
        self._recordings: list[list[Tensor]] = []
        self.interceptor: Interceptor | None = None

    def __deepcopy__(self, memo: Any) -> "Passes":
        return self  # a defence's own copy of the model still counts here

    @contextmanager
    def recording(self, calls: list[Tensor] | None = None) -> Iterator[list[Tensor]]:
        """Yields a list that fills with each batch that the network is given."""
        self._recordings.append(calls := [] if calls is None else calls)
        try:
            yield calls
        finally:
            self._recordings.pop()

    @contextmanager
    def intercepting(self, interceptor: Interceptor) -> Iterator[None]:
        before = self.interceptor
        self.interceptor = interceptor
        try:
            yield
        finally:
            self.interceptor = before

    def see(self, images: Tensor) -> None:
        if self._recordings:
            self._recordings[-1].append(images.to(torch.float32, copy=True))

    def count(self, output: Tensor) -> Tensor:
        with self._lock:
            self.forward += len(output)
        if output.requires_grad:
            output.register_hook(self._count_backward)
        return output

    def _count_backward(self, gradient: Tensor) -> None:
        with self._lock:
            self.backward += len(gradient)


@dataclass(frozen=True)
class Head:
    """Where the last linear layer is, or why there is none."""

    path: str | None
    problem: str = ""


@dataclass(frozen=True)
class Mode:
    """How a search may run the network. The judge always uses the default."""

    channels_last: bool = False
    bf16: bool = False
    compile: bool = False


class Classifier(nn.Module):
    unhashed = ("passes", "_head", "_mode", "_backbone", "_source", "_is_recurrent")
    """A defended model's identity rests on the network alone, so that this class can change."""

    def __init__(self, network: nn.Module, head: Head, passes: Passes, mode: Mode = Mode()) -> None:
        super().__init__()
        self.network = shallow_copy(network)
        self.passes = passes
        self._head = head
        self._mode = mode
        # In lists, so that their shared weights aren't registered twice.
        self._source = [network]
        self._backbone = list[nn.Module]()
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
        if mode.compile:
            # Attacks take several gradients from one forward pass, so none may consume its buffers.
            torch._functorch.config.donated_buffer = False
            for part in (self.network, *self._backbones()):
                part.compile(dynamic=True)
        self.eval()

    @property
    def head(self) -> nn.Linear:
        return cast(nn.Linear, self.network.get_submodule(self._head_path()))

    @property
    def layers(self) -> dict[str, nn.Module]:
        return dict(_as_written(self.network).named_modules())

    @contextmanager
    def hooked(self, hooks: Mapping[str, Hook]) -> Iterator[None]:
        with ExitStack() as handles:
            for network in (self.network, *self._backbones()):
                for name, hook in hooks.items():
                    layer = _as_written(network).get_submodule(name)
                    handles.enter_context(layer.register_forward_hook(partial(_call, hook)))
            yield

    def around(self, defended: nn.Module, shape: Shape) -> "Layered":
        return Layered(self, defended, shape)

    def features(self, images: Tensor) -> Tensor:
        self._head_path()
        return self._run(self._backbones()[0], images)

    def embedding(self, images: Tensor) -> Tensor:
        return self._run(self._zero_shot.encoder, images) if self._zero_shot else self.features(images)

    @property
    def prompts(self) -> tuple[str, ...]:
        return self._zero_shot.prompts if self._zero_shot else ()

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        if self._zero_shot is None:
            raise InputError("it embeds text, which only a zero-shot: model does")
        return self._zero_shot.text.embed([prompts] if isinstance(prompts, str) else prompts).to(
            self.head.weight.device
        )

    @property
    def _zero_shot(self) -> ZeroShot | None:
        network = _as_written(self.network)
        return network if isinstance(network, ZeroShot) else None

    def forward(self, images: Tensor) -> Tensor:
        return self._run(self.network, images)

    def _run(self, network: nn.Module, images: Tensor) -> Tensor:
        self.passes.see(images)
        run = partial(self._in_own_type, network)
        return self.passes.interceptor(run, images) if self.passes.interceptor else run(images)

    def _in_own_type(self, network: nn.Module, images: Tensor) -> Tensor:
        if images.dtype == torch.float32 or not images.is_floating_point():
            return self._pass(network, images)
        # A defence may hand over any float type, and may have converted its own copy of the weights.
        own = next((each.dtype for each in network.parameters() if each.is_floating_point()), torch.float32)
        return self._pass(network, images.to(own)).to(torch.promote_types(own, images.dtype))

    def _pass(self, network: nn.Module, images: Tensor) -> Tensor:
        if self._mode.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        with (
            _without_cudnn() if self._is_recurrent and images.is_cuda else nullcontext(),
            # TorchScript would merge layers into one node of the graph, and so hide its rectifiers from the search.
            torch.jit.optimized_execution(False) if images.requires_grad else nullcontext(),  # type: ignore[attr-defined]
        ):
            if self._mode.bf16:
                with torch.autocast(images.device.type, torch.bfloat16):
                    return self.passes.count(network(images).float())
            return self.passes.count(network(images))

    def _backbones(self) -> list[nn.Module]:
        """The network without its head, if it has one. Made at first use, as most defences need none."""
        if not self._backbone and self._head.path is not None:
            self._backbone.append(_without(self._source[0], self._head.path))
        return self._backbone

    def _head_path(self) -> str:
        if self._head.path is None:
            raise InputError(f"it needs the model's last linear layer, but {self._head.problem}")
        return self._head.path


class Layered(nn.Module):
    """A defended model, as the next defence around it sees it. Its layers are still the base model's."""

    unhashed = ("_heads",)

    def __init__(self, base: Classifier, defended: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.defended = defended
        self.base = base
        self._shape = shape
        self._heads = list[nn.Linear]()
        self.hooked = base.hooked
        self.around = base.around

    @property
    def layers(self) -> dict[str, nn.Module]:
        return self.base.layers

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.base.prompts

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        return self.base.embed_text(prompts)

    def embedding(self, images: Tensor) -> Tensor:
        return self.features(images)

    @property
    def head(self) -> nn.Linear:
        if not self._heads:
            weight = next(self.base.parameters())
            with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
                found = find_head(self.defended, weight.new_full((2, *self._shape), 0.5))
            if found.path is None:
                raise InputError(f"it needs a last linear layer, but in the defence inside it {found.problem}")
            self._heads.append(cast(nn.Linear, self.defended.get_submodule(found.path)))
        return self._heads[0]

    def features(self, images: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.defended(images)
        return seen[-1]

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(self.defended(images))


def _as_written(network: nn.Module) -> nn.Module:
    return network.stands_for if isinstance(network, Boundary) else network


def _call(hook: Hook, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
    return hook(inputs[0], output)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent layers have no backward pass in eval mode."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def shallow_copy(network: nn.Module) -> nn.Module:
    """New layer objects over the same weights."""
    if isinstance(network, torch.jit.ScriptModule):
        return network
    return copy.deepcopy(network, {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())})


@torch.no_grad()
def find_head(network: nn.Module, images: Tensor) -> Head:
    """Watches a forward pass: names and the order of declaration say nothing reliable."""
    if isinstance(getattr(network, "inner", network), torch.jit.ScriptModule):
        return Head(None, "a TorchScript model's layers can't be watched")
    watched = copy.deepcopy(network)
    calls: list[tuple[str, Tensor]] = []
    for path, layer in watched.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, output, path=path: calls.append((path, output.clone())))
    logits = watched(images.clone())
    paths = [path for path, output in calls if _same(output, logits)]
    if not paths:
        return Head(None, "its output doesn't come straight from one (an ensemble, a convolution or a softmax?)")
    if [path for path, _ in calls].count(paths[-1]) > 1:
        return Head(None, "that layer is used more than once")
    head = cast(nn.Linear, watched.get_submodule(paths[-1]))
    if not _same(head.weight, cast(nn.Linear, network.get_submodule(paths[-1])).weight):
        return Head(None, "a forward pass rewrites that layer's weights")
    try:
        features = _without(watched, paths[-1])(images)
        separable = features.dim() == 2 and nn.functional.linear(features, head.weight, head.bias).shape == logits.shape
    except Exception as error:
        return Head(None, f"the model doesn't run without that layer ({one_line(error)})")
    return Head(paths[-1]) if separable else Head(None, "that layer's input isn't one vector per image")


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), rtol=0, atol=0, equal_nan=True)


def _without(network: nn.Module, path: str) -> nn.Module:
    backbone = shallow_copy(network)
    backbone.set_submodule(path, nn.Identity())
    return backbone
