"""What was found out about a classifier, kept for later runs."""

from typing import Literal, Self

from attacks.effort import FULL_EFFORT, LOW_EFFORT, Effort
from bench.store.behaviour import Behaviour
from bench.store.record import Record

MemoryKind = Literal["", "copied", "rebuilt", "leaks"]
"""For a defence that remembers, how a query is kept from leaving a trace: on a copy, on a new one, or not at all."""


class Traits(Record):
    """What the preflight found out about a defended model."""

    flags: list[str] = []
    differentiable: bool = True
    """False where asking for a gradient raises, or reaches no input."""
    forward_passes: float = 1
    backward_passes: float = 0
    probed: int = 0
    correct: int = 0
    obeys_seed: bool = True
    slow: bool = False
    """Whether an image takes it about a second, so that it gets low `effort`."""
    starts_skewed: bool = False
    """Whether the classes of the first block are far from the whole set's, which spoils a table of the part so far."""
    rejects: bool = False
    memory: MemoryKind = ""

    @property
    def effort(self) -> Effort:
        """How much work the model can afford."""
        return LOW_EFFORT if self.slow else FULL_EFFORT

    @property
    def randomized(self) -> bool:
        return "randomized" in self.flags

    @property
    def batch_dependent(self) -> bool:
        return "batch-dependent" in self.flags

    @property
    def depends_on_others(self) -> bool:
        """On the images in its batch, or on those before it."""
        return self.batch_dependent or bool(self.memory)

    @property
    def gives_probabilities(self) -> bool:
        return "probabilities" in self.flags

    @property
    def lacks_gradients(self) -> bool:
        return not {"no-gradients", "non-finite-gradients"}.isdisjoint(self.flags)

    @property
    def hides_gradients(self) -> bool:
        """Whether attacks on its own gradients might overstate its robustness."""
        doubts = {"randomized", "saturated-loss", "misleading-gradients", "probabilities", "batch-dependent"}
        return self.lacks_gradients or not doubts.isdisjoint(self.flags)

    @property
    def handling(self) -> tuple[bool, bool, bool, bool]:
        """Those that change how attacks and the judge call it."""
        return self.randomized, self.differentiable, self.lacks_gradients, self.gives_probabilities


class CallTime(Record):
    """The seconds of one call to a model, on one core or GPU."""

    per_call: float = 0
    per_image: float = 0

    @classmethod
    def between(cls, single: float, batched: float, batch: int) -> Self:
        """From the time of a call on one image, and of one on `batch`."""
        per_image = max(batched - single, 0.1 * batched) / (batch - 1) if batch > 1 else single
        return cls(per_call=max(0, single - per_image), per_image=per_image)


class Pace(Record):
    """What a row's forecast is made from."""

    query: CallTime
    gradient: CallTime
    correct: float
    surviving: float
    """Rough shares of the images: those that it gets right, and those that will resist attack."""
    gains: bool = False
    """Whether it seems to keep more than the undefended model."""


class Latency(Record):
    batch: int
    median_ms: float
    iqr_ms: float
    overhead: float
    repeats: int


class TimingNote(Record):
    single: Latency
    batched: Latency
    peak_memory_mb: float
    hardware: str
    noisy: bool = False
    """Other work disturbed every attempt. Such a timing is shown with a flag, and never reused."""


class FitNote(Record):
    """The outcome of fitting one defence under one cache key."""

    state: str
    """The key of its file in `fitted/`."""
    seconds: float = 0
    files: dict[str, str] = {}
    """A hash of each file that `fit` was seen to read."""
    in_place: bool = False
    """Whether `fit` changed the defence itself, so that every process has to call it."""
    seedless: bool = False
    """Whether it drew no random number, and so serves every seed."""


class FilesRead(Record):
    hashes: dict[str, str] = {}
    """Of each file that an attack was seen to read, by its path from the working folder."""


class Probe(Record):
    """What a classifier did on the probe images when its results were first stored."""

    behaviour: Behaviour
    refuted: bool = False
    """Whether a model with this behaviour has failed to give the stored predictions, which are then never reused."""


class Token(Record):
    value: str
