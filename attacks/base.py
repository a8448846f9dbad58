"""The attack interface, with the helpers that most attacks need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol, TypedDict

from torch import Tensor

from attacks.target import Target
from attacks.threats.norms import per_image, unit
from attacks.threats.threat import Threat
from attacks.watched import Watched

__all__ = ["Attack", "Context", "Findings", "Threat", "per_image", "unit"]


class TestResult(TypedDict):
    """The outcome of one of the audit's tests of whether its own attacks work on a defence."""

    passed: bool | None
    """None for a test that can't be built for this defence."""
    result: str
    """What the test showed, in words for the report."""


class Findings(TypedDict, total=False):
    """What an attack reports besides its candidates. The keys are the audit's."""

    applied: bool
    """False from an adaptive attack that doesn't apply to this defence. One that ran leaves it out."""
    replaced: bool
    """True, in place of `applied`, where the user named such an attack and the harness ran a stand-in for it."""
    attack: str
    """The title of the adaptive attack that the audit tested."""
    tests: dict[str, TestResult]
    """What the audit's tests of that attack showed."""
    goes_on: bool
    """Whether that attack's longer runs were repeated for as long as they broke images."""
    settled: int
    """How many images those runs broke, as they saw it, before a round that broke none. The judge may count more."""
    gated: list[int]
    """Only for a defence with a gate: the test images that may owe their robustness to that gate alone."""
    errors: dict[str, str]
    """The title of each adaptive attack whose tests raised, and the error in one line."""


@dataclass(frozen=True)
class Context:
    """What an attack is told besides the model and the images."""

    threat: Threat
    """The norm and eps that candidates must stay within."""
    seed: int
    """For an attack that seeds a generator of its own. The global ones are seeded already."""
    classes: int
    """The number of classes."""
    hints: tuple[Tensor, ...] = ()
    """Transfer examples: batches of high-loss points from the undefended model, for attacks that set `uses_hints`."""
    watched: Watched | None = None
    """Shows what the defence hands the base model, for attacks that set `watches_base`."""
    source: Target | None = None
    """The model that an attack names as its `source_model`."""
    findings: Findings = field(default_factory=Findings)
    """What an attack puts here is stored with its results."""
    worthwhile: Callable[[Target, Tensor], Collection[str]] | None = None
    """In the audit: given a model and images, the titles of the adaptive attacks that are worth a full run."""
    is_trial: bool = False
    """Whether these few images only show if the attack is worth running on the rest, so that it should stay cheap."""
    min_yield: float = 0
    """Square goes on to a round with more queries only if the last round broke more than this share of its images."""
    indices: Tensor | None = None
    """The images' indices in the user's test data. They needn't ascend, as a sorted set is reordered."""


class Attack(Protocol):
    """A frozen dataclass of parameters with one method. The global generators are seeded before each call.

    docs/extending.md lists what it may declare, such as its `cost`.
    """

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Attacks `images`, and returns perturbed images shaped like them, or a stack of several such batches.

        The harness checks each candidate against the threat model, and classifies it afresh.

        Args:
            model: The defended model, which gives logits and gradients.
            images: Clean images in [0, 1].
            labels: The images' true classes.
            context: The norm and eps, and extras that the attack's class asks for, such as transfer examples.
        """
        ...
