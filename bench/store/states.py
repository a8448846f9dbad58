"""The tensors that a defence's `fit` returned, on disk."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from bench.config.hashing.content import of_tensors
from bench.machine.files import write_atomically
from bench.store import checksum, upgrade
from defenses.base import State


@dataclass(frozen=True)
class Fitted:
    """The outcome of a fit."""

    state: State
    fingerprint: str
    """A hash of the state's tensors."""
    seconds: float
    """How long the fit took. That includes the shared work that it used, whichever defence did that first."""

    @classmethod
    def of(cls, state: object, seconds: float, device: torch.device) -> "Fitted":
        """Wraps the tensors that a defence's `fit` returned after so many `seconds`, copied to `device`.

        Their hash goes into the cache key, so that a fit that comes out differently reuses no results.
        """
        tensors = _saveable_copy(state)
        on_device = {name: tensor.to(device) for name, tensor in tensors.items()}
        return cls(on_device, of_tensors(tensors), seconds)

    def save(self, path: Path) -> None:
        """Writes a defence's fitted tensors to a safetensors file, so that other processes needn't fit it again.

        The file also holds the fit's time and a checksum.
        """
        metadata = {"seconds": str(self.seconds), "seal": checksum.placeholder()}
        content = safetensors.torch.save(_saveable_copy(self.state), metadata)
        write_atomically(path, checksum.fill_in(content))


def load(path: Path, device: torch.device) -> Fitted | None:
    """Reads a defence's cached fitted tensors from `path` onto `device`. None if the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata()
        fitted = Fitted.of(state, float(metadata["seconds"]), device)
        content = path.read_bytes()
        # A file of an older format is checked in its own way.
        is_whole = checksum.is_valid(content) or upgrade.is_whole_state(content, metadata, fitted.fingerprint)
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
    return fitted if is_whole else None


def _saveable_copy(state: object) -> State:
    """A copy of what a defence's `fit` returned, as the contiguous CPU tensors that safetensors can save.

    A defence with nothing to learn may return None. Anything else but a dict of tensors raises TypeError.
    """
    if state is None:
        return {}
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise TypeError("fit must return a dict of tensors")
    return {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
