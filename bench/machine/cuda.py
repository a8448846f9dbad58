"""What can keep a GPU from being used, in words that name the cure."""

import warnings

import torch

from attacks.faults import one_line
from bench.errors import InputError

TF32_CAPABILITY = (8, 0)


class BusyError(InputError):
    """In exclusive mode, a GPU admits one process."""


def problem() -> str | None:
    """Why a GPU that is there can't be used. PyTorch itself only answers that none is available."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    # The count comes from the driver's own tool, which works where CUDA doesn't start.
    if not caught and not torch.cuda.device_count():
        return None
    cause = str(caught[0].message).splitlines()[0][:160] if caught else "its driver may be too old"
    return (
        f"This machine has a GPU, but PyTorch's build for CUDA {torch.version.cuda} can't use it: {cause}. "
        "Update the driver, or install a PyTorch for the CUDA version that `nvidia-smi` shows."
    )


def claim(device: torch.device) -> None:
    """Makes it the GPU that a bare `.cuda()` means, and runs a first kernel on it."""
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
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= TF32_CAPABILITY
