"""The attack interface, with the helpers that most attacks need."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol, TypedDict

from torch import Tensor

from attacks.target import Target
from attacks.threats.norms import L2_SLACK, LINF_SLACK, per_image, unit
from attacks.threats.threat import Threat
from attacks.watched import Watched

__all__ = ["L2_SLACK", "LINF_SLACK", "Attack", "Context", "Findings", "TestResult", "Threat", "per_image", "unit"]


class TestResult(TypedDict):
    passed: bool | None
    """None for a test that can't be built for this defence."""
    result: str


class Findings(TypedDict, total=False):
    still_finding: bool
    """The attack stopped at its limit while it was still breaking images."""
    applied: bool
    """False from a piece of the audit that doesn't apply to this defence. One that ran leaves it out."""
    attack: str
    tests: dict[str, TestResult]
    """What the audit's tests of that attack showed."""
    goes_on: bool
    """Whether its longer runs were repeated for as long as they broke images."""
    errors: dict[str, str]
    """The title of each piece whose tests raised, and the error in one line."""


@dataclass(frozen=True)
class Context:
    """What an attack is told besides the model and the images."""

    threat: Threat
    seed: int
    classes: int
    hints: tuple[Tensor, ...] = ()
    """Batches of high-loss points from the undefended model, for attacks that set `uses_hints`."""
    watched: Watched | None = None
    """For attacks that set `watches_base`."""
    source: Target | None = None
    """The model that an attack names as its `source_model`."""
    findings: Findings = field(default_factory=Findings)
    """What an attack puts here is stored with its results."""
    worthwhile: Callable[[Target, Tensor], Collection[str]] | None = None
    """In the audit: gives the titles of the pieces that work best on this model."""
    indices: Tensor | None = None
    """Of the images in the test set."""


class Attack(Protocol):
    """A frozen dataclass of parameters with one method. The global generators are seeded before each call.

    docs/extending.md lists what it may declare, such as its `cost`.
    """

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Candidates shaped like `images`, or a stack of several such batches."""
        ...
