"""The records that say what an experiment consists of. They are part of the store's format."""

from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from bench.config import Experiment, Resources, ThreatSpec

BLOCK = 500
"""Images are attacked in fixed ranges of this many, each with its own seed."""


class Record(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class ModelFacts(Record):
    weights: str
    data: str
    n: int
    classes: int
    from_zoo: bool


class Job(NamedTuple):
    """One block of one model under one defence, at every eps and under every attack."""

    model: int
    defense: int
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.defense}-{self.start}"


class Manifest(Record):
    id: str
    started: float
    experiment: Experiment
    resources: Resources
    models: list[ModelFacts]
    defenses: list[str]
    attacks: list[str]
    """These two are fingerprints, so that a worker notices code that was edited after the start."""

    def jobs(self) -> list[Job]:
        return [
            Job(model, defense, start, min(start + BLOCK, facts.n))
            for model, facts in enumerate(self.models)
            for defense in range(len(self.defenses))
            for start in range(0, facts.n, BLOCK)
        ]


class Traits(Record):
    """What the preflight found out about a defended model."""

    flags: list[str] = []
    differentiable: bool = True
    """False where asking for a gradient raises, or reaches no input."""
    forward_passes: float = 1
    backward_passes: float = 0
    probed: int = 0
    correct: int = 0

    @property
    def randomized(self) -> bool:
        return "randomized" in self.flags

    @property
    def lacks_gradients(self) -> bool:
        return not {"no-gradients", "non-finite-gradients"}.isdisjoint(self.flags)

    @property
    def hides_gradients(self) -> bool:
        """Whether attacks on its own gradients might overstate its robustness."""
        doubts = {"randomized", "saturated-loss", "misleading-gradients", "probabilities", "batch-dependent"}
        return self.lacks_gradients or not doubts.isdisjoint(self.flags)


class Latency(Record):
    batch: int
    median_ms: float
    iqr_ms: float
    overhead: float
    repeats: int


class Timing(Record):
    single: Latency
    batched: Latency
    peak_memory_mb: float
    hardware: str


class Cell(Record):
    """One stage of one attack on one defended model: the unit that is stored and shared."""

    key: str
    attack: str
    """The attack's source."""
    stage: str
    after: str | None = None
    """Only the images that this cell left standing are attacked."""
    uses_hints: bool = False
    expected_seconds: float = 0
    """Per image."""


class RowPlan(Record):
    defense: int
    threat: ThreatSpec
    params: dict[str, Any] = {}
    fitted: dict[str, Any] = {}
    fit_key: str = ""
    fit_seconds: float = 0
    defended: str = ""
    """Identifies the classifier: weights, defence and fitted state. Empty until it is fitted and probed."""
    error: str | None = None
    traits: Traits = Traits()
    timing: Timing | None = None
    columns: dict[str, list[Cell]] = {}
    """ "clean" first, then each attack's stages in order."""
    inherited: dict[str, list[str]] = {}
    """For each attack, its last cells at smaller eps, whose examples count here too."""
    hints: Cell | None = None

    def cells(self) -> list[Cell]:
        """In the order to run them. The hints come as late as they can: another job may have made them by then."""
        ordered: dict[str, Cell] = {}
        for cell in (cell for stages in self.columns.values() for cell in stages):
            if cell.uses_hints and self.hints:
                ordered.setdefault(self.hints.key, self.hints)
            ordered.setdefault(cell.key, cell)
        return list(ordered.values())


class ModelPlan(Record):
    rows: list[RowPlan]
    versions: dict[str, str]


class Failures(Record):
    messages: dict[str, str] = {}
    """By cell key; "*" stands for the whole job."""
