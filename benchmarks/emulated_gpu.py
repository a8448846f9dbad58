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
# The host can't go on until these functions have their answer, or know its size.
SYNCHRONISING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "bincount", "equal", "allclose"),
}
INDEXING = {"__getitem__", "__setitem__"}
# These functions accept tensors on different devices.
MAY_MIX_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


class EmulatedGpu(TorchFunctionMode):
    """Intercepts every PyTorch call, to track which device each tensor would be on and to count the host's waits."""

    def __init__(self) -> None:
        """Starts a pretend GPU, for testing GPU code on a CPU, with `cuda:0` current and no waits counted yet."""
        super().__init__()
        self.synchronisations = 0
        """How often the host would have waited for a real GPU."""
        self._current_index = 0

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs a PyTorch call on the CPU as if on its arguments' device, so that GPU code is tested without a GPU.

        It tags the result with that device, raises what CUDA would for tensors on different devices, and counts each
        wait for the GPU.
        """
        kwargs = dict(kwargs or {})
        name = function.__name__
        # Reading an attribute of a tensor arrives as its descriptor's `__get__`.
        attribute = function.__self__.__name__ if name == "__get__" else None
        if attribute in ("device", "is_cuda", "is_cpu"):
            device = _device_of(args[0])
            return {"device": device, "is_cuda": device != CPU, "is_cpu": device == CPU}[attribute]
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)

        device, mixes_devices = _device_of_call(name, args, kwargs)
        if device != CPU:
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
            self.synchronisations += _synchronisations_of_call(name, args, kwargs, mixes_devices)
        # A call that makes a tensor on a named device. `_parse_to` only reads a device's name, and makes none.
        if kwargs.get("device") is not None and name != "_parse_to":
            device = self._with_index(kwargs["device"])
            kwargs["device"] = CPU  # it is really made here, and tagged below
            if device != CPU and name in ("tensor", "as_tensor"):  # these copy their data from the host
                self.synchronisations += 1
        result = function(*args, **kwargs)
        if device != CPU and name not in ("copy_", "__set__"):  # their destination stays where it is
            _tag(result, device)
        return result

    def set_device(self, device: Any) -> None:
        """Stands in for `torch.cuda.set_device`: a bare "cuda" means this GPU from now on."""
        self._current_index = torch.device(device).index

    def _move(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Emulates the tensor method `name` (`to`, `cuda`, `cpu` or `type_as`), as there is no real GPU to move to.

        A move to another device makes a CPU copy that is tagged with that device. It counts as a wait for the GPU
        unless it is non-blocking.
        """
        # First express the call by the arguments of `to`.
        if name == "cuda":
            wanted = args[0] if args else kwargs.pop("device", None)
            if isinstance(wanted, int):
                wanted = f"cuda:{wanted}"
            args = ("cuda" if wanted is None else wanted,)
        elif name == "cpu":
            args = (CPU,)
        elif args and isinstance(args[0], Tensor):  # `type_as(other)` or `to(other)`
            args = (_device_of(args[0]), args[0].dtype)
        must_copy = kwargs.pop("copy", False)  # PyTorch's parser of `to`'s arguments, below, refuses this one
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)

        source = _device_of(tensor)
        destination = source if device is None else self._with_index(device)
        changes_device = destination != source
        if changes_device and not non_blocking:
            self.synchronisations += 1
        result = tensor.to(
            dtype or tensor.dtype,
            copy=must_copy or changes_device,
            memory_format=memory_format or torch.preserve_format,
        )
        _tag(result, destination)
        return result

    def _with_index(self, device: Any) -> torch.device:
        """`device` with a bare "cuda" turned into the current GPU, such as "cuda:0", so that the two compare equal."""
        device = torch.device(device)
        return torch.device("cuda", self._current_index) if device == torch.device("cuda") else device


def _device_of(tensor: Tensor) -> torch.device:
    """The device that a tensor pretends to be on while a GPU is emulated: the tag on its memory, or else the CPU."""
    return getattr(_memory_of(tensor), "emulated_device", CPU)


def _memory_of(tensor: Tensor) -> object:
    """The object that is tagged with a tensor's emulated device: its storage, so that its views share the tag.

    A sparse tensor shows no storage, so it is tagged itself.
    """
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _tag(result: Any, device: torch.device) -> None:
    """Marks every tensor in a call's `result` as being on the emulated `device`, which later calls then check."""
    for tensor in _tensors_in(result):
        vars(_memory_of(tensor))["emulated_device"] = device


def _tensors_in(nested: Any) -> list[Tensor]:
    """The tensors anywhere in a call's nested arguments or result, so that their devices can be checked or set."""
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _device_of_call(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[torch.device, bool]:
    """The emulated device that the PyTorch function `name` would run on, and whether its tensors are on several.

    Raises CUDA's RuntimeError if they are on several and that function doesn't allow it.
    """
    # A scalar on the CPU may go with tensors on any device.
    tensors = [tensor for tensor in _tensors_in((args, kwargs)) if tensor.dim() or _device_of(tensor) != CPU]
    devices = {_device_of(tensor) for tensor in tensors}
    device = next(iter(devices - {CPU}), CPU)  # a GPU, if any tensor is on one
    mixes_devices = len(devices) > 1
    if mixes_devices and name not in MAY_MIX_DEVICES and not _only_indices_are_elsewhere(name, args, device):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
    return device, mixes_devices


def _only_indices_are_elsewhere(name: str, args: Any, device: torch.device) -> bool:
    """Whether a call that mixes devices is one that CUDA allows: indexing a GPU tensor with CPU indices.

    Any values that it assigns must be scalars, or on `device`.
    """
    if name not in INDEXING or _device_of(args[0]) == CPU:
        return False
    if name == "__getitem__":
        return True
    _tensor, _indices, values = args
    is_scalar = not isinstance(values, Tensor) or not values.dim()
    return is_scalar or _device_of(values) == device


def _synchronisations_of_call(name: str, args: Any, kwargs: dict[str, Any], mixes_devices: bool) -> int:
    """How often the host would wait for a real GPU in one call of the PyTorch function `name`.

    Such waits slow an attack down, and counting them lets a machine without a GPU catch that. `mixes_devices` says
    whether the call's tensors are on several devices.
    """
    if name in INDEXING:
        # Three kinds of index each cost a wait: a mask is turned into positions, a scalar tensor is read out, and CPU
        # indices are copied over.
        indices = _tensors_in(args[1])
        return sum(index.dtype == torch.bool or not index.dim() or _device_of(index) == CPU for index in indices)
    if name == "repeat_interleave":
        # The size of its result depends on a tensor of repeats, unless that size is given.
        return int(isinstance(args[-1], Tensor) and "output_size" not in kwargs)
    if name == "where":
        return int(len(args) == 1)  # with a condition alone it is `nonzero`, whose size the host must learn
    if name == "copy_":
        return int(mixes_devices)  # only a copy between devices waits
    return int(name in SYNCHRONISING)


@contextmanager
def emulated_gpu(count: int = 1, capability: tuple[int, int] = (9, 0)) -> Iterator[EmulatedGpu]:
    """A context for testing GPU code on a CPU: this thread sees `count` GPUs of this compute `capability`.

    Tensors stay in CPU memory, but mixing devices raises as in CUDA. The yielded object counts the waits for the GPU.
    """
    gpu = EmulatedGpu()
    # What each of these functions of `torch.cuda` returns in the context.
    answers = {
        "is_available": True,
        "device_count": count,
        "get_device_name": "Emulated GPU",
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=2**36, uuid="emulated"),
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
        "synchronize": 0,
        "reset_peak_memory_stats": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
    }
    cuda_functions = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    with (
        mock.patch.multiple(torch.cuda, set_device=gpu.set_device, **cuda_functions),
        # Optimisers would ask the accelerator for its stream, which the emulation lacks, so they are told of none.
        mock.patch.object(torch.accelerator, "current_accelerator", return_value=None),
        gpu,
    ):
        yield gpu
