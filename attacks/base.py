"""The attack interface, with the helpers that most attacks need."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from attacks.norms import L2_SLACK, LINF_SLACK, per_image, unit
from attacks.target import Target
from attacks.threat import Threat

__all__ = ["L2_SLACK", "LINF_SLACK", "Attack", "Context", "Threat", "per_image", "unit"]


@dataclass(frozen=True)
class Context:
    """What an attack is told besides the model and the images."""

    threat: Threat
    seed: int
    classes: int
    hints: tuple[Tensor, ...] = ()
    """Batches of high-loss points from the undefended model, for attacks that set `uses_hints`."""


class Attack(Protocol):
    """A frozen dataclass of parameters with one method. The global generators are seeded before each call.

    docs/extending.md lists what it may declare, such as its `cost`.
    """

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Candidates shaped like `images`, or a stack of several such batches."""
        ...
