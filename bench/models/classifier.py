"""The base model as a defence sees it: callable, split at its last layer, and counting its passes.

What a user's `wrap` builds is hashed with all that it holds. So the names of `Classifier` and `Layered`, and of their
attributes that aren't `unhashed`, are part of stored cache keys.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from bench.models.copies import deep_copy, shallow_copy
from bench.models.loaders.tunable_prompt import TunablePrompt
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.logits_adapter import LogitsAdapter, as_logits
from bench.models.normalized import Normalized
from defenses.base import Hook, Prompt, Shape


class Passes:
    """Counts the images that go `forward` and `backward` through a base model, and lets attacks watch its calls."""

    def __init__(self) -> None:
        """Starts to count the images that go through the base model, which is the cost of a defence or an attack.

        The lock lets several threads count. Adaptive attacks use the last two attributes: `_recordings` collects the
        base model's inputs, and `interceptor` answers its calls in its place, to probe what a defence does to outputs.
        """
        self.forward = 0
        self.backward = 0
        self._lock = threading.Lock()
        self._recordings: list[list[Tensor]] = []
        self.interceptor: Interceptor | None = None

    def __deepcopy__(self, memo: Any) -> "Passes":
        """This same counter, so that a defence's own copy of the model still counts here."""
        return self

    @contextmanager
    def recording(self, calls: list[Tensor] | None = None) -> Iterator[list[Tensor]]:
        """Yields `calls` or a new list, which fills with each batch that the base model is given.

        That is how an adaptive attack sees a defence's preprocessed images. Of nested recordings, only the innermost
        fills.
        """
        if calls is None:
            calls = []
        self._recordings.append(calls)
        try:
            yield calls
        finally:
            self._recordings.pop()

    @contextmanager
    def intercepting(self, interceptor: Interceptor) -> Iterator[None]:
        """Inside it, `interceptor` answers each call of the base model, so an attack can change what a defence gets."""
        before = self.interceptor
        self.interceptor = interceptor
        try:
            yield
        finally:
            self.interceptor = before

    def record(self, images: Tensor) -> None:
        """Copies the base model's input into the innermost open `recording`, if any, for an attack to inspect."""
        if self._recordings:
            self._recordings[-1].append(images.to(torch.float32, copy=True))

    def count(self, output: Tensor) -> Tensor:
        """Counts a forward pass for each image in the base model's `output`, and later any backward pass through it.

        The counts are reported as the cost of a defence or attack. Returns `output`.
        """
        with self._lock:
            self.forward += len(output)
        if output.requires_grad:
            output.register_hook(self._count_backward)
        return output

    def _count_backward(self, gradient: Tensor) -> None:
        """A tensor hook that counts one backward pass for each image whose gradient reaches the base model."""
        with self._lock:
            self.backward += len(gradient)


@dataclass(frozen=True)
class Head:
    """Where a network's last linear layer is, or why it has none."""

    path: str | None
    """For `get_submodule`."""
    problem: str = ""


@dataclass(frozen=True)
class Mode:
    """The speed-ups with which an attack's search runs a network. The judge always uses none."""

    channels_last: bool = False
    bf16: bool = False
    compile: bool = False


class Classifier(nn.Module):
    """The base model that a defence is given. It implements `defenses.base.Model`.

    Args:
        network: The frozen network. Its weights are shared, and its layer objects aren't.
        head: Where its last linear layer is.
        passes: Counts and records its calls.
        mode: The speed-ups to run it with.
        load_source: Gives a second model by its name.
    """

    unhashed = ("passes", "_head", "_mode", "_backbone", "_source", "_is_recurrent", "_load_source")
    """A defended model's identity rests on the network alone, so that this class can change."""

    def __init__(
        self,
        network: nn.Module,
        head: Head,
        passes: Passes,
        mode: Mode = Mode(),
        load_source: Callable[[str], nn.Module] | None = None,
    ) -> None:
        """Makes a frozen `network` into the base model that a defence wraps, with layer objects of its own for hooks.

        `head` locates its last linear layer, `passes` counts its calls, and `mode` names the speed-ups to run it with.
        """
        super().__init__()
        self.network = shallow_copy(network)
        self.passes = passes
        self._head = head
        self._mode = mode
        self._load_source = load_source
        # The network without its last layer is made from `_source` at first use, and kept in `_backbone`. Both are
        # lists, so that their shared weights aren't registered twice.
        self._source = [network]
        self._backbone: list[nn.Module] = []
        # A recurrent network is run without cuDNN, whose RNNs have no backward pass in eval mode.
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
        if mode.compile:
            # Attacks take several gradients from one forward pass, so no backward pass may overwrite its saved tensors.
            torch._functorch.config.donated_buffer = False
            for runnable in self._networks():  # the whole network, and any copy without its last layer
                runnable.compile(dynamic=True)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """The undefended network's logits. The call is counted in `passes`, where an attack may also intercept it."""
        return self._run(self.network, images)

    def features(self, images: Tensor) -> Tensor:
        """The input of the last linear layer, for defences that work on features. Raises if there is no such layer."""
        return self._run(self._headless_network(), images)

    def embedding(self, images: Tensor) -> Tensor:
        """The image's representation for a defence: a CLIP-like model's unnormalised embedding, or else `features`."""
        zero_shot = self._zero_shot
        return self.features(images) if zero_shot is None else self._run(zero_shot.encoder, images)

    @property
    def head(self) -> nn.Linear:
        """The last linear layer, for defences that read or replace its weights. Raises if the model has none."""
        return cast(nn.Linear, self.network.get_submodule(self._head_path()))

    @property
    def layers(self) -> dict[str, nn.Module]:
        """The network's modules by the names that its author gave them, from which a defence picks those to hook."""
        return dict(_without_logits_adapter(self.network).named_modules())

    @contextmanager
    def hooked(self, hooks: Mapping[str, Hook]) -> Iterator[None]:
        """Lets a defence read or change activations: inside it, each of `hooks` runs after the layer that it names.

        That holds for calls of the whole model and of its `features` alike.
        """
        with ExitStack() as handles:
            for network in self._networks():
                for name, hook in hooks.items():
                    layer = _without_logits_adapter(network).get_submodule(name)
                    handles.enter_context(layer.register_forward_hook(partial(_call, hook)))
            yield

    def around(self, defended: nn.Module, shape: Shape) -> "Layered":
        """Gives `defended`, a defence on this model, a base model's interface, so that another defence can wrap it.

        `shape` is that of one image.
        """
        return Layered(self, defended, shape)

    @property
    def prompts(self) -> tuple[str, ...]:
        """A zero-shot model's prompt templates, with `{}` for the class, for defences that use text. Else empty."""
        return () if self._zero_shot is None else self._zero_shot.prompts

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """A zero-shot model's unit-length embeddings of `prompts`, for defences that use text. Other models raise."""
        if self._zero_shot is None:
            raise InputError("it embeds text, which only a zero-shot: model does")
        if isinstance(prompts, str):
            prompts = [prompts]
        # Text is embedded on the CPU. The last layer's weights show which device the model is on.
        return self._zero_shot.text.embed(prompts).to(self.head.weight.device)

    def tunable_prompt(self, tokens: int) -> Prompt:
        """A zero-shot model's last layer as a function of the first `tokens` of its prompt. Other models raise."""
        if self._zero_shot is None:
            raise InputError("it tunes a prompt, which only a zero-shot: model has")
        return TunablePrompt(self._zero_shot, tokens).to(self.head.weight.device)

    def source(self, name: str) -> nn.Module:
        """A frozen second model, named as in --models, for a defence that combines two."""
        if self._load_source is None:
            raise InputError(f"it needs the model {name}, which only a run can load")
        return self._load_source(name)

    @property
    def _zero_shot(self) -> ZeroShot | None:
        """The network if it is a CLIP-like zero-shot model, whose text side and encoder defences may use, or None."""
        network = _without_logits_adapter(self.network)
        return network if isinstance(network, ZeroShot) else None

    def _run(self, network: nn.Module, images: Tensor) -> Tensor:
        """Calls the network or a part of it, where an adaptive attack can record the input and intercept the call."""
        self.passes.record(images)
        run = partial(self._run_in_weights_dtype, network)
        return self.passes.interceptor(run, images) if self.passes.interceptor else run(images)

    def _run_in_weights_dtype(self, network: nn.Module, images: Tensor) -> Tensor:
        """Calls `network` with `images` cast to its weights' float type. The output has the wider of the two types.

        A defence may hand over any float type, and may have converted its own copy of the weights. With the wider type,
        the output loses no precision, and float64 images get float64 back.
        """
        # Float32 images are taken to meet float32 weights, as we load them, and aren't cast. Nor are integer images.
        if images.dtype == torch.float32 or not images.is_floating_point():
            return self._run_in_mode(network, images)
        float_dtypes = (weight.dtype for weight in network.parameters() if weight.is_floating_point())
        weights_dtype = next(float_dtypes, torch.float32)
        output = self._run_in_mode(network, images.to(weights_dtype))
        return output.to(torch.promote_types(weights_dtype, images.dtype))

    def _run_in_mode(self, network: nn.Module, images: Tensor) -> Tensor:
        """Calls `network` with the chosen speed-ups (channels-last, bf16), and counts the images as its cost."""
        if self._mode.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        with (
            # cuDNN's recurrent layers have no backward pass in eval mode.
            _without_cudnn() if self._is_recurrent and images.is_cuda else nullcontext(),
            # TorchScript would fuse layers into one node of the graph, and attacks look there for ReLUs to smooth.
            torch.jit.optimized_execution(False) if images.requires_grad else nullcontext(),  # type: ignore[attr-defined]
        ):
            if self._mode.bf16:
                with torch.autocast(images.device.type, torch.bfloat16):
                    return self.passes.count(network(images).float())
            return self.passes.count(network(images))

    def _networks(self) -> list[nn.Module]:
        """The whole network and any copy without its last layer, so that hooks and compiling can reach both."""
        if self._head.path is None:
            return [self.network]
        return [self.network, self._headless_network()]

    def _headless_network(self) -> nn.Module:
        """The network without its last linear layer. It is made at first use, as most defences need no features.

        `_source` (the whole network) and `_backbone` (the result) are lists of one, so that PyTorch doesn't register
        them as submodules.
        """
        if not self._backbone:
            (source,) = self._source
            self._backbone.append(_without_layer(source, self._head_path()))
        return self._backbone[0]

    def _head_path(self) -> str:
        """The last linear layer's name, for `get_submodule`. Without one, it raises why the defence can't apply."""
        if self._head.path is None:
            raise InputError(f"it needs the model's last linear layer, but {self._head.problem}")
        return self._head.path


class ForgetfulClassifier(Classifier):
    """A base model that would remember its calls, as attacks differentiate it: each call goes to an unused copy."""

    def _run_in_mode(self, network: nn.Module, images: Tensor) -> Tensor:
        """Calls a throwaway copy of `network`, so that an attack's earlier steps don't shape its later gradients."""
        return super()._run_in_mode(deep_copy(network), images)


class Layered(nn.Module):
    """A defended model as the next defence of a chain sees it. It implements `defenses.base.Model`.

    Args:
        base: The base model, whose layers, hooks and text side this one still offers.
        defended: The inner defences around `base`.
        shape: The shape of one image.
    """

    unhashed = ("_heads",)

    def __init__(self, base: Classifier, defended: nn.Module, shape: Shape) -> None:
        """Gives `defended`, a defence around `base`, a base model's interface, so that another defence can wrap it.

        `shape` is that of one image, for the trial call that finds its last linear layer.
        """
        super().__init__()
        self.defended = defended
        self.base = base
        self._shape = shape
        # That layer is kept here once it is found: in a list, so that it isn't registered twice.
        self._heads: list[nn.Linear] = []
        # The base model's own methods serve for hooking its layers, and for stacking yet another defence.
        self.hooked = base.hooked
        self.around = base.around

    def forward(self, images: Tensor) -> Tensor:
        """The float32 logits of the inner of two stacked defences, which the outer one calls as its base model."""
        # A user's defence may return a dict or half precision, where the outer one expects a plain tensor.
        return as_logits(self.defended(images))

    def features(self, images: Tensor) -> Tensor:
        """The features that the outer of two stacked defences sees: the input of the inner one's last linear layer."""
        head_inputs: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            self.defended(images)
        return head_inputs[-1]

    def embedding(self, images: Tensor) -> Tensor:
        """The image embedding that the outer of two stacked defences sees: the inner one's `features`.

        Those are the input of its last linear layer. A bare CLIP-like model would give its encoder's output instead,
        but calling the encoder here would skip the inner defence.
        """
        return self.features(images)

    @property
    def head(self) -> nn.Linear:
        """The last linear layer of the inner of two stacked defences, for the outer one to read or replace.

        It is found at first use, by running the inner defence on grey images.
        """
        if not self._heads:
            # Any weight gives the device and dtype. The generators are forked, so the trial call alters no later draw.
            weight = next(self.base.parameters())
            grey_images = weight.new_full((2, *self._shape), 0.5)
            with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
                found = find_head(self.defended, grey_images)
            if found.path is None:
                raise InputError(f"it needs a last linear layer, but in the defence inside it {found.problem}")
            self._heads.append(cast(nn.Linear, self.defended.get_submodule(found.path)))
        return self._heads[0]

    @property
    def layers(self) -> dict[str, nn.Module]:
        """The base model's modules by name, for the outer of two stacked defences to hook.

        The modules that the inner defence adds aren't listed.
        """
        return self.base.layers

    @property
    def prompts(self) -> tuple[str, ...]:
        """A zero-shot base model's prompt templates, passed through so that the outer of stacked defences has them."""
        return self.base.prompts

    def embed_text(self, prompts: Sequence[str]) -> Tensor:
        """A zero-shot base model's embeddings of `prompts`, passed on unchanged to the outer of stacked defences."""
        return self.base.embed_text(prompts)

    def tunable_prompt(self, tokens: int) -> Prompt:
        """The base model's prompt, for the outer of stacked defences to tune."""
        return self.base.tunable_prompt(tokens)

    def source(self, name: str) -> nn.Module:
        """A frozen second model, as the base model loads it."""
        return self.base.source(name)


@torch.no_grad()
def find_head(network: nn.Module, images: Tensor) -> Head:
    """Finds the linear layer whose output is a network's logits, for defences on features, or says why there is none.

    It hooks a forward pass on `images`, as names and the order of declaration say nothing reliable.
    """
    # Our wrappers keep the user's model as `inner`.
    if isinstance(getattr(network, "inner", network), torch.jit.ScriptModule):
        return Head(None, "a TorchScript model's layers can't be watched")
    hooked = deep_copy(network)
    calls: list[tuple[str, Tensor]] = []
    for path, layer in hooked.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(lambda _, __, output, path=path: calls.append((path, output.clone())))
    logits = hooked(images.clone())
    paths_giving_logits = [path for path, output in calls if _are_equal(output, logits)]
    if not paths_giving_logits:
        return Head(None, "its output doesn't come straight from one (an ensemble, a convolution or a softmax?)")
    head_path = paths_giving_logits[-1]
    if sum(path == head_path for path, _ in calls) > 1:
        return Head(None, "that layer is used more than once")
    head = cast(nn.Linear, hooked.get_submodule(head_path))
    head_before_pass = cast(nn.Linear, network.get_submodule(head_path))
    # The pass ran on a copy, so `network` still has the weights from before it.
    if not _are_equal(head.weight, head_before_pass.weight):
        return Head(None, "a forward pass rewrites that layer's weights")
    # Defences call the two parts separately, so the model must split into features and a layer that fits them.
    try:
        features = _without_layer(hooked, head_path)(images)
        splits = features.dim() == 2 and nn.functional.linear(features, head.weight, head.bias).shape == logits.shape
    except Exception as error:
        return Head(None, f"the model doesn't run without that layer ({one_line(error)})")
    return Head(head_path) if splits else Head(None, "that layer's input isn't one vector per image")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are exactly equal in float32, NaN included, to tell which layer's output is the logits."""
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), rtol=0, atol=0, equal_nan=True)


def _without_layer(network: nn.Module, path: str) -> nn.Module:
    """A copy of `network` on the same weights that skips the layer at `path`. Without its last, it gives features."""
    copied = shallow_copy(network)
    copied.set_submodule(path, nn.Identity())
    return copied


def _without_logits_adapter(network: nn.Module) -> nn.Module:
    """The user's own module, out of our adapter and normalisation, so that its layers have the names the user knows."""
    while isinstance(network, LogitsAdapter | Normalized):
        network = network.inner
    return network


def _call(hook: Hook, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
    """Adapts a defence's `hook(input, output)` to the arguments of PyTorch's forward hooks."""
    return hook(inputs[0], output)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns cuDNN off, because its recurrent layers have no backward pass in eval mode."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
