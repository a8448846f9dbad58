"""The manifest: an experiment's settings and hashes as the store keeps them, and the jobs that it divides into."""

from typing import Annotated, NamedTuple

from pydantic import StringConstraints

from bench.config.experiment import Experiment, Resources
from bench.store.record import MASKED, Record
from reports.constants import BLOCK

ExperimentId = Annotated[str, StringConstraints(pattern=r"^\w*$")]
"""Folders are named by it, so a stranger's bundle mustn't make it a path."""


class ModelFacts(Record):
    """What validation found out about one of an experiment's models and its test set."""

    weights: str
    """A hash of the whole model: its tensors, settings and code."""
    data: str
    """A hash of the test set."""
    n: int
    """How many of its first images are evaluated."""
    classes: int
    from_zoo: bool
    """Whether it is one of RobustBench's models."""
    tensors: str = ""
    """A hash of its tensors alone, where that is known."""
    large_images: bool = False
    inputs: dict[str, dict[str, str]] = {}
    """For each kind of result that reads more than the test set: a hash of each thing that it reads."""
    indices: list[int] = []
    """If the set was reordered, as one sorted by class is: each image's index in the user's data, for whole blocks."""
    tried: int = 0
    """On how many images at least the model was found to suit its data, so that a later run needn't try it again."""

    def index_in_data(self, position: int) -> int:
        """The index that the user knows an image by, given its `position` in the order of evaluation."""
        return self.indices[position] if self.indices else position

    def hashed_fields(self) -> dict[str, object]:
        """The facts about a model and its data that are hashed into the experiment's id.

        `inputs` has hashes of any data besides the test set, such as corrupted images. It is left out when empty, so
        that an experiment without such data keeps the id that it is stored under.
        """
        unhashed = {"indices", "tried"}  # `data` covers the order
        return self.model_dump(exclude=unhashed if self.inputs else {*unhashed, "inputs"})


class Job(NamedTuple):
    """A worker's unit of work: one block of images, for one model and defence, at every eps and under every attack."""

    model_index: int
    """An index into the experiment's models."""
    defense_index: int
    """An index into the experiment's defences."""
    start: int
    stop: int

    @property
    def name(self) -> str:
        """The job's name within its experiment, for the files of its lock and its failures."""
        return f"{self.model_index}-{self.defense_index}-{self.start}"

    @property
    def span(self) -> tuple[int, int]:
        """The test images that the job covers, as the (start, stop) pair by which stored results are looked up."""
        return self.start, self.stop


class Manifest(Record):
    """An experiment as the store keeps it. Validation fills in its id, its start and its hashes."""

    id: ExperimentId = ""
    started: float = 0
    experiment: Experiment
    resources: Resources
    models: list[ModelFacts] = []
    defenses: list[str] = []
    """A hash of each defence."""
    attacks: list[str] = []
    """A hash of each attack."""
    command: Annotated[list[str], MASKED] = []
    """The arguments that it was run with. Empty for the Python API."""
    siblings: dict[int, ExperimentId] = {}
    """Where the command named several seeds: the id of each seed's experiment, this one's too."""

    def for_seed(self, seed: int) -> "Manifest":
        """The manifest of the same command under another of its seeds, as each seed is an experiment of its own."""
        experiment = self.experiment.model_copy(update={"seed": seed})
        return self.model_copy(update={"id": self.siblings.get(seed, self.id), "experiment": experiment})

    @property
    def command_id(self) -> str:
        """The id that all the seeds of one command share, and that `--experiment` takes. It is the first seed's."""
        return next(iter(self.siblings.values()), self.id)

    def has_published_figures(self, model_index: int) -> bool:
        """Whether a model's results can be compared with published ones: it is RobustBench's, on the test split."""
        return self.models[model_index].from_zoo and self.experiment.split == "test"

    def jobs(self) -> list[Job]:
        """All the experiment's work in the units that workers get: one model, one defence and up to 500 images."""
        jobs = []
        for model_index, facts in enumerate(self.models):
            for defense_index in range(len(self.defenses)):
                jobs += [Job(model_index, defense_index, start, stop) for start, stop in blocks(facts.n)]
        return jobs

    def row_name(self, model_index: int, defense_index: int) -> str:
        """What messages call one model under one defence, such as "resnet20 / rfi"."""
        return f"{self.experiment.models[model_index].shown} / {self.experiment.defenses[defense_index].shown}"


def blocks(n: int) -> list[tuple[int, int]]:
    """Divides the first n test images into the ranges that jobs work on, of up to `BLOCK` images each."""
    return [(start, min(start + BLOCK, n)) for start in range(0, n, BLOCK)]


def block_seed(seed: int, start: int) -> int:
    """The random seed for attacking a range of images from index `start`, in a run with this `seed`.

    Each such range has its own, so results don't depend on the order of the work. The first uses the run's seed itself,
    and so draws the same noise as the AutoAttack library would.
    """
    return seed + 1_000_003 * start  # a large step, so that nearby seeds share no range's seed
