"""Gradients that see past inactive units.

Adversarial training on digits leaves units just below zero that a few pixels would switch on. The true gradient says
nothing of those pixels, so gradient attacks stall where Square, or luck, goes on.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

RECTIFIERS = {"relu", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}


@contextmanager
def soft_slopes(softness: float) -> Iterator[None]:
    """A context for a forward pass, in which ReLUs and their kin keep their values but get a sigmoid for their slope.

    Units just below zero then still guide an attack's gradient. Only a backward pass after the context sees those
    sigmoids. One inside it, such as a purifier's, stays exact, so no output changes.

    Args:
        softness: The sigmoid's width, as a multiple of the layer's typical input. With 0 the slopes stay exact.
    """
    if not softness:
        yield
        return
    # The recorder notes each ReLU's autograd node and smoothed derivative. Once torch.compile's tracer is imported, it
    # would trace the recorder itself, unless the form that is shielded from it is used.
    mode = _UncompiledRectifierRecorder if "torch._dynamo" in sys.modules else _RectifierRecorder
    with mode(softness) as recorder:
        yield
    recorder.record_pending_node()  # the last ReLU's, as each is recorded only at the next operator
    for node, slopes in recorder.nodes:
        node.register_hook(partial(_replace_gradient, slopes))


class _RectifierRecorder(TorchDispatchMode):
    """Collects the autograd node of each rectifier that is called, with the soft slopes to use for it.

    It works at the level of PyTorch's dispatcher, which sees into TorchScript too.
    """

    def __init__(self, softness: float) -> None:
        """Starts a record of each ReLU-like call's autograd node and smoothed derivative, in one forward pass.

        That derivative is a sigmoid, whose width `softness` sets, so that units just below zero still guide an attack.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._softness = softness
        self.nodes: list[tuple[torch.autograd.graph.Node, Tensor]] = []
        self._pending: tuple[Tensor, Tensor] | None = None
        """The latest rectifier's output and smoothed derivative. They wait here, as its node exists only later."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Stops PyTorch from wrapping this class's `__torch_dispatch__` to hide it from torch.compile (Dynamo).

        That wrapper would import Dynamo, which takes longer than most attacks do.
        """
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Runs each operator unchanged, and computes a smoothed derivative for ReLU-like ones that need a gradient.

        The attack's backward pass will use it, so that units just below zero still guide the attack.
        """
        self.record_pending_node()  # the previous ReLU's output has its autograd node only now
        if kwargs is None:
            kwargs = {}
        name = func.overloadpacket.__name__.removesuffix("_")
        # PyTorch runs ReLU6 as a hardtanh whose lower bound is 0.
        is_relu6 = name == "hardtanh" and list(args[1:2]) == [0]
        if not (name in RECTIFIERS or is_relu6) or not args[0].requires_grad:
            return func(*args, **kwargs)
        slopes = _sigmoid_slopes(args[0], self._softness)  # first, as the rectifier may work in place
        output = func(*args, **kwargs)
        self._pending = (output, slopes)
        return output

    def record_pending_node(self) -> None:
        """Adds the latest ReLU's autograd node to `nodes`, where a hook will give it its smoothed derivative.

        This can't be done during the ReLU's call, as an output gets its node only after the call returns.
        """
        if self._pending is None:
            return
        output, slopes = self._pending
        self._pending = None
        # A view's node is the whole tensor's, which these slopes don't fit.
        if not output._is_view() and output.grad_fn:
            self.nodes.append((output.grad_fn, slopes))


class _UncompiledRectifierRecorder(_RectifierRecorder):
    """The recorder for a process that has imported the compiler, which would otherwise trace the mode itself."""

    __torch_dispatch__ = torch._disable_dynamo(_RectifierRecorder.__torch_dispatch__)  # type: ignore[attr-defined]


@torch.no_grad()
def _sigmoid_slopes(inputs: Tensor, softness: float) -> Tensor:
    """A smoothed ReLU derivative, so that units just below zero still guide an attack.

    It is a sigmoid of `inputs`, `softness` times as wide as each image's root mean square input.
    """
    length = torch.linalg.vector_norm(inputs, dim=tuple(range(1, inputs.dim())), keepdim=True)
    # The ratio is 1 over the units in an image, which turns the L2 norm into a root mean square.
    width = softness * length * (length.numel() / inputs.numel()) ** 0.5
    slopes: Tensor = (inputs / width.clamp_min(torch.finfo(inputs.dtype).tiny)).sigmoid_()
    return slopes


def _replace_gradient(slopes: Tensor, _exact: object, output_gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """A backward hook that gives a ReLU the smoothed derivative `slopes`, so that inactive units guide an attack."""
    (output_gradient,) = output_gradients
    return None if output_gradient is None else (output_gradient * slopes,)
