"""What an experiment consists of."""

from typing import NamedTuple

from bench.config.experiment import Experiment, Resources
from bench.store.record import Record
from reports.rows import BLOCK


class ModelFacts(Record):
    weights: str
    """A hash of the whole model: its tensors, settings and code."""
    data: str
    n: int
    classes: int
    from_zoo: bool
    tensors: str = ""
    """A hash of its tensors alone, where that is known."""
    large_images: bool = False
    inputs: dict[str, dict[str, str]] = {}
    """For each kind of result that reads more than the test set: a hash of each thing that it reads."""

    def for_an_id(self) -> dict[str, object]:
        return self.model_dump(exclude=set() if self.inputs else {"inputs"})


class Job(NamedTuple):
    """One block of one model under one defence, at every eps and under every attack."""

    model: int
    defense: int
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.defense}-{self.start}"

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop


class Manifest(Record):
    """An experiment as the store keeps it. Validation fills in its id, its start and its hashes."""

    id: str = ""
    started: float = 0
    experiment: Experiment
    resources: Resources
    models: list[ModelFacts] = []
    defenses: list[str] = []
    attacks: list[str] = []
    """These two are hashes."""
    command: list[str] = []
    """The arguments that it was run with. Empty for the Python API."""
    siblings: dict[int, str] = {}
    """Where the command named several seeds: the id of each one's experiment, this one's too."""

    def for_seed(self, seed: int) -> "Manifest":
        """The same command's experiment under another of its seeds."""
        experiment = self.experiment.model_copy(update={"seed": seed})
        return self.model_copy(update={"id": self.siblings.get(seed, self.id), "experiment": experiment})

    @property
    def command_id(self) -> str:
        """What `--experiment` takes: the id of its first seed."""
        return next(iter(self.siblings.values()), self.id)

    def has_published_figures(self, model: int) -> bool:
        return self.models[model].from_zoo and self.experiment.split == "test"

    def jobs(self) -> list[Job]:
        return [
            Job(model, defense, *block)
            for model, facts in enumerate(self.models)
            for defense in range(len(self.defenses))
            for block in blocks(facts.n)
        ]

    def row_name(self, model: int, defense: int) -> str:
        return f"{self.experiment.models[model].shown} / {self.experiment.defenses[defense].shown}"


def blocks(n: int) -> list[tuple[int, int]]:
    return [(start, min(start + BLOCK, n)) for start in range(0, n, BLOCK)]


def block_seed(seed: int, start: int) -> int:
    """The first block uses the seed itself, and so draws the same noise as the library would."""
    return seed + 1_000_003 * start
