"""The settings with which one process runs models."""

from dataclasses import dataclass

import torch

from bench.config.experiment import Experiment, Precision, Resources


@dataclass(frozen=True)
class Runtime:
    """How this process runs models: the experiment's settings, with its own device and cores."""

    device: torch.device
    cores: int
    seed: int = 0
    precision: Precision = "float32"
    """The arithmetic that attacks search in."""
    batch_size: int | None = None
    """None chooses one for each model."""
    compile: bool = False
    """Whether attacks may search on a network from `torch.compile`."""
    may_use_bf16: bool = False
    """Whether our own search may explore in bf16."""
    tries: int | None = None
    """How often an attacker may send each image to a random defence (--tries)."""
    max_threads: int = 8
    """Each thread has its own copy of the defended model, and a block has too few batches to feed more."""

    @classmethod
    def of(cls, experiment: Experiment, resources: Resources, device: torch.device, cores: int) -> "Runtime":
        """Gathers the settings by which one process runs models: the experiment's, and its own device and cores."""
        return cls(
            device=device,
            cores=cores,
            seed=experiment.seed,
            precision=experiment.nominal_precision,
            batch_size=resources.batch_size,
            compile=resources.compile,
            # Attacks try bf16 by themselves only if the user has left the precision to us, and doesn't compile.
            may_use_bf16=experiment.precision == "auto" and not resources.compile,
            tries=experiment.tries,
        )

    @property
    def threads(self) -> int:
        """How many threads call a model at once: one for each core of a CPU, up to `max_threads`, and one for a GPU."""
        return min(self.cores, self.max_threads) if self.device.type == "cpu" else 1
