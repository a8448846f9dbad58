"""Finds what keeps a GPU from being used, and says so in words that name the cure."""

import warnings

import torch

from attacks.faults import one_line
from bench.errors import InputError

TF32_CAPABILITY = (8, 0)
"""The first compute capability with TF32 arithmetic: Ampere's."""


class BusyError(InputError):
    """The GPU is in exclusive mode, which admits one process, and another process holds it."""


def problem() -> str | None:
    """A message for the user on why this machine's GPU can't be used, where PyTorch only says that none is available.

    None if CUDA works, or if there is no GPU at all.
    """
    # PyTorch gives the reason only as a warning.
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    # The count comes from the driver's own tool, which works where CUDA doesn't start.
    if not caught and not torch.cuda.device_count():
        return None
    cause = "its driver may be too old"
    if caught:
        first_line = str(caught[0].message).splitlines()[0]
        cause = first_line[:160]
    return (
        f"This machine has a GPU, but PyTorch's build for CUDA {torch.version.cuda} can't use it: {cause}. "
        "Update the driver, or install a PyTorch for the CUDA version that `nvidia-smi` shows."
    )


def claim(device: torch.device) -> None:
    """Makes `device` the GPU that a bare `.cuda()` means, and runs a kernel, so that a fault shows before long work.

    The fault is raised as an `InputError` that tells the user what to do. For the CPU nothing happens.
    """
    if device.type != "cuda":
        return
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add(1).cpu()
    except RuntimeError as error:
        if "busy or unavailable" in str(error) or "exclusive" in str(error).lower():
            raise BusyError(
                f"{device} is held by another process, and admits only one (exclusive mode). Wait, or name another."
            ) from None
        if "no kernel image" in str(error):
            raise InputError(
                f"This PyTorch, built for CUDA {torch.version.cuda}, has no kernels for the "
                f"{torch.cuda.get_device_name(device)}. Install a build for an older CUDA, or use --device cpu."
            ) from None
        raise InputError(f"{device} can't be used: {one_line(error)}") from None


def has_tf32(device: torch.device) -> bool:
    """Whether a device is a GPU that can do float32 products in the faster, less precise TF32 format."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= TF32_CAPABILITY
