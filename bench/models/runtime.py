from dataclasses import dataclass

import torch

from bench.config.experiment import Experiment, Precision, Resources

# Each thread has its own copy of the defended model, and a block has too few pieces to feed more.
MAX_THREADS = 8


@dataclass(frozen=True)
class Runtime:
    """How this process runs models."""

    device: torch.device
    cores: int
    seed: int = 0
    precision: Precision = "float32"
    batch_size: int | None = None
    """None fits it to each model."""
    compile: bool = False
    mixed: bool = False
    """Whether our search may explore in bf16."""
    tries: int | None = None

    @classmethod
    def of(cls, experiment: Experiment, resources: Resources, device: torch.device, cores: int) -> "Runtime":
        precision = experiment.nominal_precision
        mixed = experiment.precision == "auto" and not resources.compile
        seed = experiment.seed
        tries = experiment.tries
        return cls(device, cores, seed, precision, resources.batch_size, resources.compile, mixed, tries)

    @property
    def threads(self) -> int:
        return min(self.cores, MAX_THREADS) if self.device.type == "cpu" else 1
