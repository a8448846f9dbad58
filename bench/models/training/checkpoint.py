"""A training run's one file: weights, the optimiser's momentum, and the settings that made them."""

from pathlib import Path
from typing import Literal, NamedTuple

import safetensors.torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from attacks.faults import one_line
from bench.errors import InputError, say
from bench.machine.files import write_atomically
from bench.models.training.networks import ARCHITECTURES, Shape


class Training(BaseModel, extra="forbid", frozen=True):
    """The defaults are those of the paper's appendix B.1, except the momentum, which it prints as 0.1."""

    recipe: Literal["standard", "pgd", "iat", "cw", "robust-features", "noise"]
    arch: Literal["resnet18", "small"] = "resnet18"
    epochs: int = Field(default=200, ge=1)
    batch_size: int = Field(default=128, ge=2)
    lr: float = Field(default=0.1, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=2e-4, ge=0)
    norm: Literal["Linf", "L2"] = "Linf"
    eps: float = 8 / 255
    steps: int = Field(default=10, ge=1)
    inversion_steps: int = Field(default=1000, ge=1)
    sigma: float = Field(default=0.25, gt=0, allow_inf_nan=False)
    augment: bool = True
    seed: int = Field(default=0, ge=0, lt=2**32)


class Header(BaseModel, extra="forbid", frozen=True):
    format: Literal[1] = 1
    training: Training
    shape: Shape
    classes: int
    data: str
    epochs_done: int = 0


class Checkpoint(NamedTuple):
    header: Header
    tensors: dict[str, Tensor]

    def part(self, name: str) -> dict[str, Tensor]:
        return {
            key.removeprefix(f"{name}."): value for key, value in self.tensors.items() if key.startswith(f"{name}.")
        }

    def save(self, path: Path) -> None:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        write_atomically(path, safetensors.torch.save(tensors, {"bench": self.header.model_dump_json()}))


def read(path: Path) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"No checkpoint {path}. `python -m bench train --recipe NAME` makes one.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return Checkpoint(Header.model_validate_json(file.metadata()["bench"]), safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole checkpoint from `train` ({one_line(error)}).\n"
            "For other weights, give FILE.py:function, which builds the model and loads them."
        ) from None


def load_model(path: Path) -> nn.Sequential:
    checkpoint = read(path)
    header = checkpoint.header
    if header.epochs_done < header.training.epochs:
        say(f"Warning: {path.name} has had only {header.epochs_done} of its {header.training.epochs} epochs.")
    model = ARCHITECTURES[header.training.arch](header.shape, header.classes)
    model.load_state_dict(checkpoint.part("model"))
    return model.eval()
