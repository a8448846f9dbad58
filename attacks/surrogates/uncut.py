"""Lets gradients through the operations that usually cut them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DROPS_GRAPH = {"detach", "detach_", "data"}
STEPS = {"round", "floor", "ceil", "trunc", "sign"}
LEAVES_TORCH = {"numpy", "__array__", "__dlpack__"}
TO_INTEGERS = {"to", "type", "byte", "int", "long", "short"}


class Uncut(TorchFunctionMode):
    """Inside it, `detach`, `no_grad`, rounding and signs keep their values, but let gradients straight through."""

    def __init__(self) -> None:
        super().__init__()
        # Integer tensors can't carry a gradient, so each is remembered with the floats that it came from.
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property, such as `data`
            name = getattr(getattr(func, "__self__", None), "__name__", "")
        if isinstance(first, Tensor) and id(first) in self._origins:
            result = func(*args, **kwargs)
            is_alike = isinstance(result, Tensor) and result.shape == first.shape and result.is_floating_point()
            if is_alike and name in ("float", "to", "type", "double"):
                return _straight_through(result, self._origins[id(first)][1])
            return result
        if not any(_has_gradient(each) for each in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:  # the attack's own backward pass may go through the same graph
            kwargs["retain_graph"] = True
        if not isinstance(first, Tensor) or not first.requires_grad:
            with torch.enable_grad():
                return func(*args, **kwargs)
        if name in LEAVES_TORCH:
            return func(first.detach(), *args[1:], **kwargs)
        with torch.enable_grad():
            if name in DROPS_GRAPH:
                return first if name == "detach_" else first.view_as(first)
            if name.removesuffix("_") in STEPS:
                stepped = getattr(torch, name.removesuffix("_"))(first.detach(), *args[1:], **kwargs)
                return first.add_(stepped - first.detach()) if name.endswith("_") else _straight_through(stepped, first)
            result = func(*args, **kwargs)
        if name in TO_INTEGERS and isinstance(result, Tensor) and not result.is_floating_point():
            self._origins[id(result)] = result, first
        return result


@torch.enable_grad()
def _straight_through(values: Tensor, origin: Tensor) -> Tensor:
    return values + (origin - origin.detach())


def _has_gradient(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad
