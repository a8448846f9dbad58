"""Straight-through estimators (Bengio et al. 2013) for the operations that usually cut a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attacks.surrogates.jacobians.interface import with_gradient_of
from attacks.target import Logits

# The names of torch functions, by how they cut a gradient.
DROPS_GRAPH = {"detach", "detach_", "data"}
STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign"}
LEAVES_TORCH = {"numpy", "__array__", "__dlpack__"}
TO_INTEGERS = {"to", "type", "byte", "int", "long", "short"}
TO_FLOATS = {"to", "type", "float", "double"}


class StraightThrough(TorchFunctionMode):
    """A context in which `detach`, `no_grad`, rounding and signs keep their values, but let gradients through."""

    def __init__(self) -> None:
        """Sets up a mode in which gradients pass a defence's detach, rounding and casts to integers, for attacks."""
        super().__init__()
        # Integer tensors can't carry a gradient, so each is remembered by id, with the floats that it came from.
        # Holding the integer tensor too keeps its id from being reused.
        self._integers_and_origins: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Runs one torch operation with its usual result, but keeps the graph where the operation would cut it.

        So an attack gets straight-through gradients past a defence's detach, no_grad, rounding and casts to integers.
        """
        kwargs = kwargs or {}
        first = args[0] if args else None
        name = _name_of(func)
        # These integers were cast from floats with a gradient, which a cast back to floats regains.
        if isinstance(first, Tensor) and id(first) in self._integers_and_origins:
            return self._reconnect_integers(name, first, func(*args, **kwargs))
        if not _has_gradient([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if func is torch.autograd.grad:  # the attack's own backward pass may go through the same graph
            kwargs["retain_graph"] = True
        # Only a later argument has a gradient, so it is enough to override any `no_grad`.
        if not isinstance(first, Tensor) or not first.requires_grad:
            with torch.enable_grad():
                return func(*args, **kwargs)
        if name in LEAVES_TORCH:  # such as `numpy`, which would raise, as the defence's own `detach` was skipped
            return func(first.detach(), *args[1:], **kwargs)
        with torch.enable_grad():
            if name in DROPS_GRAPH:  # `detach` or `.data`: the same values are returned, still in the graph
                return first if name == "detach_" else first.view_as(first)
            if name.removesuffix("_") in STEP_FUNCTIONS:
                return _step_function(name, first, *args[1:], **kwargs)
            result = func(*args, **kwargs)
        if name in TO_INTEGERS and isinstance(result, Tensor) and not result.is_floating_point():
            self._integers_and_origins[id(result)] = (result, first)
        return result

    def _reconnect_integers(self, name: str, integers: Tensor, result: object) -> object:
        """If the operation `name` cast `integers` back to floats, gives those the gradient of the original floats.

        So gradients pass a defence that quantises, as by `x.byte().float()`. Any other `result` is returned as it is.
        """
        if name not in TO_FLOATS or not isinstance(result, Tensor):
            return result
        if result.shape != integers.shape or not result.is_floating_point():
            return result
        _, origin = self._integers_and_origins[id(integers)]
        with torch.enable_grad():
            return with_gradient_of(result, origin)


def with_straight_through(model: Logits) -> Logits:
    """Wraps `model` so that gradients pass its `detach`, `no_grad`, rounding and signs. Its outputs don't change."""

    def run_straight_through(images: Tensor) -> Tensor:
        """The model's usual outputs, with gradients that pass its detach, no_grad and rounding, for attacks."""
        with StraightThrough():
            return model(images)

    return run_straight_through


def _name_of(func: Callable[..., Any]) -> str:
    """The name of a torch function, by which operations that cut gradients are recognised.

    For the getter of a property, such as `Tensor.data`, it is the property's.
    """
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(getattr(func, "__self__", None), "__name__", "")
    return name


def _step_function(name: str, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Applies the torch function `name`, such as `round` or the in-place `round_`, with the identity's gradient.

    Its true gradient is zero, which would stall an attack.
    """
    stepped = getattr(torch, name.removesuffix("_"))(tensor.detach(), *args, **kwargs)
    if name.endswith("_"):
        # Adding a constant in place gives the stepped values, and keeps the gradient.
        return tensor.add_(stepped - tensor.detach())
    return with_gradient_of(stepped, tensor)


def _has_gradient(value: object) -> bool:
    """Whether `value` is a tensor that requires a gradient, or a nested list or tuple that holds one.

    An operation with no such argument has no gradient to preserve, and can run as it is.
    """
    if isinstance(value, list | tuple):
        return any(map(_has_gradient, value))
    return isinstance(value, Tensor) and value.requires_grad
