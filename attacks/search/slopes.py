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
    """A rectifier that is called inside it keeps its value, but a later backward pass finds a sigmoid for its slope.

    The sigmoid is `softness` times as wide as the layer's typical input. A backward pass inside it, such as a
    purifier's, stays exact, so no output changes.
    """
    mode = _UncompiledRectifiers if "torch._dynamo" in sys.modules else _Rectifiers
    with mode(softness) as rectifiers:
        yield
    rectifiers.note_node()
    for node, slopes in rectifiers.nodes:
        node.register_hook(partial(_replace_gradient, slopes))


class _Rectifiers(TorchDispatchMode):
    """Collects each one's node of the graph, with its soft slopes. This level sees into TorchScript too."""

    def __init__(self, softness: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._softness = softness
        self.nodes = list[tuple[torch.autograd.graph.Node, Tensor]]()
        self._last: tuple[Tensor, Tensor] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call imports the compiler, which takes longer than most searches

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.note_node()
        name = func.overloadpacket.__name__.removesuffix("_")
        is_rectifier = name in RECTIFIERS or (name == "hardtanh" and list(args[1:2]) == [0])  # ReLU6
        if not is_rectifier or not args[0].requires_grad:
            return func(*args, **kwargs or {})
        slopes = _sigmoid(args[0], self._softness)  # first, as it may work in place
        self._last = func(*args, **kwargs or {}), slopes
        return self._last[0]

    def note_node(self) -> None:
        """An output gets its node only after the call has returned. That of a view is the whole tensor's."""
        last = self._last
        self._last = None
        if last and not last[0]._is_view() and last[0].grad_fn:
            self.nodes.append((last[0].grad_fn, last[1]))


class _UncompiledRectifiers(_Rectifiers):
    """For a process that has the compiler, which would otherwise trace the mode itself."""

    __torch_dispatch__ = torch._disable_dynamo(_Rectifiers.__torch_dispatch__)  # type: ignore[attr-defined]


@torch.no_grad()
def _sigmoid(inputs: Tensor, softness: float) -> Tensor:
    length = torch.linalg.vector_norm(inputs, dim=tuple(range(1, inputs.dim())), keepdim=True)
    width = softness * length * (length.numel() / inputs.numel()) ** 0.5
    slopes: Tensor = (inputs / width.clamp_min(torch.finfo(inputs.dtype).tiny)).sigmoid_()
    return slopes


def _replace_gradient(slopes: Tensor, _: object, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
    return None if incoming[0] is None else (incoming[0] * slopes,)
