"""Our own attack, and its adaptive forms. They differ only in where their gradients come from."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attacks import losses
from attacks.base import Context
from attacks.search.persistence import persist
from attacks.search.schedule import CAUTION, STEPS_PER_SURVIVOR, Search
from attacks.target import Target

EOT_DRAWS = 8
# What a surviving image takes under noise, where the search runs close to its limit.
NOISY_STEPS = 100
# Gradients are astray if a small step brings less than this share of the gain that they promise. They get few steps.
MIN_REALISED = 0.3
ASTRAY_SAVING = 40
# Below this share they get no further rounds, even if the preflight saw nothing wrong.
USELESS = 0.05
TRIED_IMAGES = 32


@dataclass(frozen=True)
class MarginSearch:
    """The search that `fast`, `eot` and `bpda` share. A change in what it outputs raises the version of all three."""

    caution: float = CAUTION
    """How many times the measured gain of further steps a pair may still be short by, and yet go on.

    The limit on steps grows with it.
    """

    relies_on: ClassVar[str] = "gradients"
    escalates_to: ClassVar[str | None] = "attacks.escalation:Escalation"
    cost: ClassVar = (40, 45)
    calls_per_block: ClassVar = 150
    fewest_images: ClassVar = 16
    uses_hints: ClassVar = "defended"
    gradients: ClassVar = "direct"

    def __post_init__(self) -> None:
        if not self.caution > 0:
            raise ValueError("caution must be above 0")

    @property
    def noisy_cost(self) -> tuple[float, float]:
        """The search's limit, which it nears where a defence's noise is strong."""
        return (self.caution * STEPS_PER_SURVIVOR,) * 2

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        # Under noise most pairs look doubtful, so the limit is soon reached, at several draws a step.
        allowance = STEPS_PER_SURVIVOR / model.draws**0.5
        is_tried = model.misleading and model.effort.runs_trials  # a few images would say little
        if is_tried and (_realised_share(model, images, labels, context) or 0) < MIN_REALISED:
            search = Search(model, images, labels, context, self.caution, allowance / ASTRAY_SAVING, targets=1)
        else:
            search = Search(model, images, labels, context, self.caution, allowance)
        search.run()
        if search.still_finding and not model.misleading:
            share = _realised_share(model, images, labels, context)
            if share is None or share > USELESS:
                persist(search, context)
        if search.still_finding:
            context.findings["still_finding"] = True
        return search.closest


@dataclass(frozen=True)
class Fast(MarginSearch):
    """Margin ascent that spends its steps only on images whose verdict is in doubt."""

    version: ClassVar = 3


@dataclass(frozen=True)
class Eot(MarginSearch):
    """`fast` with gradients averaged over several draws (Athalye et al., ICML 2018), for randomised defences."""

    draws: int = EOT_DRAWS

    version: ClassVar = 2
    unhashed: ClassVar = ("cost", "calls_per_block")
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "randomness"
    escalates_to: ClassVar = None
    cost: ClassVar = (800, 800)
    gradients: ClassVar = "averaged"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws < 1:
            raise ValueError("draws must be at least 1")
        object.__setattr__(self, "cost", (self.draws * NOISY_STEPS,) * 2)
        object.__setattr__(self, "calls_per_block", self.draws * MarginSearch.calls_per_block)

    @property
    def noisy_cost(self) -> tuple[float, float]:
        return (self.draws**0.5 * super().noisy_cost[0],) * 2

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        if model.draws > 1:  # else the defence isn't random, and one draw is exact
            model.draws = self.draws
        return super().run(model, images, labels, context)


@dataclass(frozen=True)
class Bpda(MarginSearch):
    """`fast` with the gradients of a surrogate (Athalye et al., ICML 2018), for defences that have none."""

    version: ClassVar = 2
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "missing-gradients"
    escalates_to: ClassVar = None
    gradients: ClassVar = "surrogate"


def _realised_share(model: Target, images: Tensor, labels: Tensor, context: Context) -> float | None:
    """Of the gain that the gradient promises for a step. None where there is no gradient."""
    images = images[:TRIED_IMAGES]
    labels = labels[:TRIED_IMAGES]
    threat = context.threat
    _, before, gradient = model.gradient(images, model.on_scores(losses.margin), labels)
    points = threat.project(images + threat.eps / 2 * threat.steepest(gradient, images), images)
    gain = losses.margin(model.class_logits(points), labels) - before
    return float(gain.nansum() / (gradient * (points - images)).sum().clamp_min(1e-30)) if gradient.any() else None
