"""A training run's one file: weights, the optimiser's momentum, and the settings that made them."""

from pathlib import Path
from typing import Literal, NamedTuple

import safetensors.torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from attacks.faults import one_line
from bench.errors import InputError, say
from bench.machine.files import write_atomically
from bench.models.training.networks import ARCHITECTURES, ImageShape


class Training(BaseModel, extra="forbid", frozen=True):
    """The settings of a training run.

    The defaults are those of the RFI paper's appendix B.1 (Singh et al., arXiv 2307.11672v1), except the momentum,
    which it prints as 0.1.
    """

    recipe: Literal["standard", "pgd", "iat", "cw", "robust-features", "noise"]
    """The training method: see `recipes`."""
    arch: Literal["resnet18", "small"] = "resnet18"
    epochs: int = Field(default=200, ge=1)
    batch_size: int = Field(default=128, ge=2)
    lr: float = Field(default=0.1, gt=0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=2e-4, ge=0)
    norm: Literal["Linf", "L2"] = "Linf"
    eps: float = 8 / 255
    steps: int = Field(default=10, ge=1)
    """The steps of PGD in adversarial training, whose ball has that `norm` and `eps`."""
    inversion_steps: int = Field(default=1000, ge=1)
    """The steps that make each image for "robust-features"."""
    sigma: float = Field(default=0.25, gt=0, allow_inf_nan=False)
    """The standard deviation for "noise"."""
    augment: bool = True
    """Whether images are cropped and flipped at random."""
    seed: int = Field(default=0, ge=0, lt=2**32)


class CheckpointHeader(BaseModel, extra="forbid", frozen=True):
    """What a checkpoint says about itself: enough to rebuild its network, and to resume its training."""

    format: Literal[1] = 1
    training: Training
    shape: ImageShape
    classes: int
    data: str
    """The fingerprint of the training images."""
    epochs_done: int = 0


class Checkpoint(NamedTuple):
    """The content of a file that `train` writes."""

    header: CheckpointHeader
    tensors: dict[str, Tensor]

    def part(self, name: str) -> dict[str, Tensor]:
        """The weights ("model") or SGD's momentum ("momentum") from this file, by parameter name, ready to load."""
        prefix = f"{name}."
        return {key.removeprefix(prefix): tensor for key, tensor in self.tensors.items() if key.startswith(prefix)}

    def save(self, path: Path) -> None:
        """Writes the checkpoint as safetensors, with the header as its metadata. No reader sees half a file."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        # "bench" is our package's name, and the key under which `read` looks for the header.
        write_atomically(path, safetensors.torch.save(tensors, {"bench": self.header.model_dump_json()}))


def read(path: Path) -> Checkpoint:
    """The checkpoint that `train` wrote at `path`. A missing, damaged or foreign file is refused, with advice."""
    if not path.is_file():
        raise InputError(f"No checkpoint {path}. `python -m bench train --recipe NAME` makes one.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = CheckpointHeader.model_validate_json(file.metadata()["bench"])
        return Checkpoint(header, safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole checkpoint from `train` ({one_line(error)}).\n"
            "For other weights, give FILE.py:function, which builds the model and loads them."
        ) from None


def load_model(path: Path) -> nn.Sequential:
    """The network in the checkpoint at `path`, in eval mode. It warns if the training hasn't finished."""
    checkpoint = read(path)
    header = checkpoint.header
    if header.epochs_done < header.training.epochs:
        say(f"Warning: {path.name} has had only {header.epochs_done} of its {header.training.epochs} epochs.")
    model = ARCHITECTURES[header.training.arch](header.shape, header.classes)
    model.load_state_dict(checkpoint.part("model"))
    return model.eval()
