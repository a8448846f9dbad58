"""Fitted tensors on disk. This is the one part of the store that needs torch."""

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
    state: State
    fingerprint: str
    seconds: float
    """Includes the shared work that it used, whoever did that first."""

    @classmethod
    def of(cls, state: object, seconds: float, device: torch.device) -> "Fitted":
        tensors = checked_state(state)
        return cls({name: tensor.to(device) for name, tensor in tensors.items()}, of_tensors(tensors), seconds)

    def save(self, path: Path) -> None:
        notes = {"seconds": str(self.seconds), "seal": checksum.placeholder()}
        write_atomically(path, checksum.fill_in(safetensors.torch.save(checked_state(self.state), notes)))


def checked_state(state: object) -> State:
    """A copy that safetensors can save. A defence with nothing to learn may return None."""
    state = {} if state is None else state
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise TypeError("fit must return a dict of tensors")
    return {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}


def load(path: Path, device: torch.device) -> Fitted | None:
    """None where the file is missing or damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = file.metadata()
        fitted = Fitted.of(state, float(notes["seconds"]), device)
        content = path.read_bytes()
        is_whole = checksum.is_valid(content) or upgrade.is_whole_state(content, notes, fitted.fingerprint)
        return fitted if is_whole else None
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return None
