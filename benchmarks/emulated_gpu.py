"""A GPU for machines without one. CPU memory is tagged as `cuda:N`, and the rules of a real device are enforced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# The host can't go on until these have their answer, or know its size.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "argwhere", "masked_select"}
WAITS |= {"unique", "bincount", "equal", "allclose", "__format__", "__repr__", "__contains__"}
INDEXING = {"__getitem__", "__setitem__"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


class EmulatedGpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.synchronisations = 0
        self.current = 0

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = function.__name__
        attribute = getattr(function, "__self__").__name__ if name == "__get__" else None  # noqa: B009
        if attribute in ("device", "is_cuda", "is_cpu"):
            place = _place(args[0])
            return {"device": place, "is_cuda": place != CPU, "is_cpu": place == CPU}[attribute]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        places = {_place(tensor) for tensor in tensors if tensor.dim() or _place(tensor) != CPU}
        place = next(iter(places - {CPU}), CPU)
        takes_cpu_indices = name in INDEXING and _place(args[0]) != CPU and _values_are_at(place, name, args)
        if len(places) > 1 and name not in MAY_MIX and not takes_cpu_indices:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {places}")
        if place != CPU:
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert {place} device type tensor to numpy. Use Tensor.cpu() first.")
            self.synchronisations += _waits(name, args, kwargs, mixed=len(places) > 1)
        if kwargs.get("device") is not None and name != "_parse_to":
            place = self._resolve(kwargs["device"])
            kwargs["device"] = CPU
            self.synchronisations += place != CPU and name in ("tensor", "as_tensor")
        result = function(*args, **kwargs)
        if place != CPU and name not in ("copy_", "__set__"):
            _tag(result, place)
        return result

    def _move(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if name == "cuda":
            wanted = args[0] if args else kwargs.pop("device", None)
            args = (f"cuda:{wanted}" if isinstance(wanted, int) else wanted or "cuda",)
        elif name == "cpu":
            args = (CPU,)
        elif args and isinstance(args[0], Tensor):
            args = _place(args[0]), args[0].dtype
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        place = _place(tensor) if device is None else self._resolve(device)
        moves = place != _place(tensor)
        self.synchronisations += moves and not non_blocking
        result = tensor.to(dtype or tensor.dtype, copy=copy or moves, memory_format=layout or torch.preserve_format)
        _tag(result, place)
        return result

    def _resolve(self, device: Any) -> torch.device:
        named = torch.device(device)
        return torch.device("cuda", self.current) if named == torch.device("cuda") else named


def _place(tensor: Tensor) -> torch.device:
    place: torch.device = getattr(_memory(tensor), "emulated_device", CPU)
    return place


def _memory(tensor: Tensor) -> object:
    """A sparse tensor shows no storage."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _tag(result: Any, place: torch.device) -> None:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            vars(_memory(leaf))["emulated_device"] = place


def _values_are_at(place: torch.device, name: str, args: Any) -> bool:
    return name == "__getitem__" or not isinstance(args[2], Tensor) or not args[2].dim() or _place(args[2]) == place


def _waits(name: str, args: Any, kwargs: dict[str, Any], mixed: bool) -> int:
    if name in INDEXING:
        # A mask is turned into positions, and a single position is read out.
        indices = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)]
        return sum(index.dtype == torch.bool or not index.dim() or _place(index) == CPU for index in indices)
    if name == "repeat_interleave":
        return int(isinstance(args[-1], Tensor) and "output_size" not in kwargs)
    return int(name in WAITS or (name == "where" and len(args) == 1) or (name == "copy_" and mixed))


@contextmanager
def emulated_gpu(count: int = 1, capability: tuple[int, int] = (9, 0)) -> Iterator[EmulatedGpu]:
    """For this thread of this process."""
    gpu = EmulatedGpu()
    answers = {
        "is_available": True,
        "device_count": count,
        "get_device_name": "Emulated GPU",
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=2**36, uuid="emulated"),
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
    }
    answers |= dict.fromkeys(["synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"], 0)
    functions: dict[str, Any] = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    functions["set_device"] = lambda device: setattr(gpu, "current", torch.device(device).index)
    # Optimisers ask the accelerator for its stream.
    no_streams = mock.patch.object(torch.accelerator, "current_accelerator", return_value=None)
    with mock.patch.multiple(torch.cuda, **functions), no_streams, gpu:
        yield gpu
