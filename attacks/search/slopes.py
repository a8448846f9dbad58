"""Gradients that see past inactive units.

Adversarial training on digits leaves units just below zero that a few pixels would switch on. The true gradient says
nothing of those pixels, so gradient attacks stall where Square, or luck, goes on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

RECTIFIERS = {"relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}


class SoftSlopes(TorchFunctionMode):
    """A rectifier that is called inside it keeps its value, but a later backward pass finds a sigmoid for its slope.

    The sigmoid is `softness` times as wide as the layer's typical input. A backward pass inside it, such as a
    purifier's, stays exact, so no output changes.
    """

    def __init__(self, softness: float) -> None:
        super().__init__()
        self._softness, self._has_ended = softness, False

    def __exit__(self, *error: Any) -> None:
        self._has_ended = True
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default").removesuffix("_")
        if name not in RECTIFIERS or not args or not (args[0].requires_grad and torch.is_grad_enabled()):
            return func(*args, **kwargs or {})
        slopes = self._slopes(args[0].detach())  # first, as it may work in place
        outputs = func(*args, **kwargs or {})
        if not outputs._is_view():  # else the graph's node is that of the whole tensor
            outputs.grad_fn.register_hook(partial(self._replace_gradient, slopes))
        return outputs

    def _slopes(self, inputs: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(inputs, dim=tuple(range(1, inputs.dim())), keepdim=True)
        width = self._softness * length * (length.numel() / inputs.numel()) ** 0.5
        slopes: Tensor = (inputs / width.clamp_min(torch.finfo(inputs.dtype).tiny)).sigmoid_()
        return slopes

    def _replace_gradient(self, slopes: Tensor, _: object, incoming: tuple[Tensor | None]) -> tuple[Tensor] | None:
        return (incoming[0] * slopes,) if self._has_ended and incoming[0] is not None else None
