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

    Only a backward pass after the context sees those slopes. One inside it, such as a purifier's, stays exact, so no
    output changes.

    Args:
        softness: The sigmoid's width, as a multiple of the layer's typical input. With 0 the slopes stay exact.
    """
    if not softness:
        yield
        return
    mode = _UncompiledRectifierRecorder if "torch._dynamo" in sys.modules else _RectifierRecorder
    with mode(softness) as recorder:
        yield
    recorder.record_pending_node()
    for node, slopes in recorder.nodes:
        node.register_hook(partial(_replace_gradient, slopes))


class _RectifierRecorder(TorchDispatchMode):
    """Collects the autograd node of each rectifier that is called, with the soft slopes to use for it.

    It works at the level of PyTorch's dispatcher, which sees into TorchScript too.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._softness = softness
        self.nodes: list[tuple[torch.autograd.graph.Node, Tensor]] = []
        self._pending: tuple[Tensor, Tensor] | None = None
        """The latest rectifier's output and soft slopes, until its node is recorded."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Tells PyTorch not to shield this mode from its compiler, whose import takes longer than most searches."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Runs an operator unchanged. For a rectifier that needs a gradient, it also computes the soft slopes."""
        self.record_pending_node()
        if kwargs is None:
            kwargs = {}
        name = func.overloadpacket.__name__.removesuffix("_")
        is_relu6 = name == "hardtanh" and list(args[1:2]) == [0]
        if not (name in RECTIFIERS or is_relu6) or not args[0].requires_grad:
            return func(*args, **kwargs)
        slopes = _sigmoid_slopes(args[0], self._softness)  # first, as the rectifier may work in place
        output = func(*args, **kwargs)
        self._pending = (output, slopes)
        return output

    def record_pending_node(self) -> None:
        """Adds the latest rectifier's autograd node to `nodes`. An output gets its node only after its call returns."""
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
    """A smooth stand-in for a ReLU's slopes: a sigmoid, `softness` times as wide as each image's RMS input."""
    length = torch.linalg.vector_norm(inputs, dim=tuple(range(1, inputs.dim())), keepdim=True)
    width = softness * length * (length.numel() / inputs.numel()) ** 0.5
    slopes: Tensor = (inputs / width.clamp_min(torch.finfo(inputs.dtype).tiny)).sigmoid_()
    return slopes


def _replace_gradient(slopes: Tensor, _exact: object, output_gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """A hook on a rectifier's autograd node, which backpropagates through `slopes` in place of the exact ones."""
    (output_gradient,) = output_gradients
    return None if output_gradient is None else (output_gradient * slopes,)
