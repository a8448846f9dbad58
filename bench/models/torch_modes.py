"""Ways to watch or change each PyTorch call that users' code makes, without touching that code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]
Keywords = dict[str, Any]

LOGARITHMS = {"log", "log_"}
LOG_SOFTMAX: dict[Function, Function] = {
    torch.softmax: torch.log_softmax,
    Tensor.softmax: Tensor.log_softmax,
    F.softmax: F.log_softmax,
}


class _Mode(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> Any:
        # An exported graph calls "log.default".
        return self.call(getattr(func, "__name__", "").partition(".")[0], func, args, kwargs or {})

    def call(self, name: str, function: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        raise NotImplementedError


class Watching(_Mode):
    def __init__(self) -> None:
        super().__init__()
        self.took_log = self.used_train_mode = False
        self.shapes_in_16_bits: set[torch.Size] = set()

    def call(self, name: str, function: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        result = function(*args, **kwargs)
        self.took_log |= name in LOGARITHMS
        if kwargs.get("training"):
            # A BatchNorm without running statistics has no other mode.
            self.used_train_mode |= args[1] is not None if name == "batch_norm" else bool(kwargs.get("p"))
        if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16):
            self.shapes_in_16_bits.add(result.shape)
        return result


class InFloat32(_Mode):
    """Autocast, and casts to other float types, do nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device_type = device.type

    def call(self, name: str, function: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        if name in ("half", "bfloat16", "double"):
            function = Tensor.float
        with torch.autocast(self._device_type, enabled=False):
            return function(*map(_as_float32, args), **{key: _as_float32(value) for key, value in kwargs.items()})


def _as_float32(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_float32, value))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class WithGradients(_Mode):
    """`no_grad` and `inference_mode` do nothing."""

    def call(self, name: str, function: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return function(*args, **kwargs)


class WithoutUnderflow(_Mode):
    """The logarithm of a softmax keeps its margins and gradients, which a probability of 0 turns into -inf and NaN."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self._last_softmax: tuple[Tensor, int, Callable[[], Tensor]] | None = None

    def call(self, name: str, function: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        if name in ("softmax", "exp") and args and args[0].dim() <= 3 and args[0].shape[-1] == self._classes:
            # In float64, for a softmax that is written out, or an ensemble that averages several first.
            scores = args[0].double()
            result = function(scores, *args[1:], **kwargs)
            if exact := LOG_SOFTMAX.get(function):
                self._last_softmax = result, _version(result), lambda: exact(scores, *args[1:], **kwargs)
            return result
        if name in LOGARITHMS and args and not kwargs and args[0].is_floating_point():
            return args[0].copy_(self._log(args[0].clone())) if name == "log_" else self._log(args[0])
        return function(*args, **kwargs)

    def _log(self, values: Tensor) -> Tensor:
        if self._last_softmax and self._last_softmax[0] is values and self._last_softmax[1] == _version(values):
            return self._last_softmax[2]()
        tiny = torch.finfo(values.dtype).tiny
        return torch.where(values >= tiny, values.clamp_min(tiny).log(), values.detach().log())


def _version(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version
