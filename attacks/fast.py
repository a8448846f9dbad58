"""Our own attack, and its adaptive forms. They differ only in where their gradients come from."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat
from attacks.search.persistence import persist
from attacks.search.schedule import CAUTION, STEPS_PER_ROBUST_IMAGE, Search
from attacks.target import Target

# The evaluations of a random defence that each gradient is averaged over, by default.
EOT_DRAWS = 8


@dataclass(frozen=True)
class MarginSearch:
    """The search that `fast`, `eot` and `bpda` share. A change in what it outputs raises the version of all three."""

    caution: float = CAUTION
    """How many times the measured gain of further steps an (image, target class) pair may be short by, and yet go on.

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
        """An image's forward and backward passes under a strongly random defence, where the search nears its limit."""
        steps = self.caution * STEPS_PER_ROBUST_IMAGE
        return steps, steps

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Each image's adversarial example, or else the point that came closest.

        A search that ends while it is still breaking images goes on in further rounds. If it still is after those,
        `context.findings` says so.
        """
        search = self._plan_search(model, images, labels, context)
        search.run()
        if search.still_finding and _deserves_further_rounds(model, images, labels, context.threat):
            persist(search, context)
        if search.still_finding:
            context.findings["still_finding"] = True
        return search.closest

    def _plan_search(
        self, model: Target, images: Tensor, labels: Tensor, context: Context, saving: float = 40
    ) -> Search:
        """The search to run: a full one, or one of a single target and `saving` times fewer steps on poor gradients."""
        # Under noise most pairs look doubtful, so the limit is soon reached, at several draws a step.
        steps_per_robust_image = STEPS_PER_ROBUST_IMAGE / model.draws**0.5
        if _has_poor_gradients(model, images, labels, context.threat):
            return Search(model, images, labels, context, self.caution, steps_per_robust_image / saving, targets=1)
        return Search(model, images, labels, context, self.caution, steps_per_robust_image)


@dataclass(frozen=True)
class Fast(MarginSearch):
    """Margin ascent that spends its steps only on images whose verdict is in doubt."""

    version: ClassVar = 3


@dataclass(frozen=True)
class Eot(MarginSearch):
    """`fast` with gradients averaged over several draws (Athalye et al., ICML 2018), for randomised defences."""

    draws: int = EOT_DRAWS
    """The evaluations of the defence that each gradient is averaged over."""

    version: ClassVar = 2
    unhashed: ClassVar = ("cost", "calls_per_block")
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "randomness"
    escalates_to: ClassVar = None
    cost: ClassVar = (800, 800)
    gradients: ClassVar = "averaged"

    def __post_init__(self) -> None:
        """Checks `draws`, and scales the declared costs to it, for the forecast of the attack's time."""
        super().__post_init__()
        if self.draws < 1:
            raise ValueError("draws must be at least 1")
        steps_per_robust_image = 100  # under noise, where the search runs close to its limit
        passes = self.draws * steps_per_robust_image
        object.__setattr__(self, "cost", (passes, passes))
        object.__setattr__(self, "calls_per_block", self.draws * MarginSearch.calls_per_block)

    @property
    def noisy_cost(self) -> tuple[float, float]:
        """An image's passes at the limit on steps. A step takes `draws`, and the limit falls by their square root."""
        forward, backward = super().noisy_cost
        return self.draws**0.5 * forward, self.draws**0.5 * backward

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Runs `fast`'s search, with each call of a random model averaged over `draws` evaluations."""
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


def _has_poor_gradients(model: Target, images: Tensor, labels: Tensor, threat: Threat, min_share: float = 0.3) -> bool:
    """Whether a trial step along gradients that are under suspicion brings less than `min_share` of the promised gain.

    An expensive model gets no trial, as the few images that it could afford would say little.
    """
    if not (model.misleading and model.effort.runs_trials):
        return False
    share = _share_of_promised_gain(model, images, labels, threat)
    return share is None or share < min_share


def _deserves_further_rounds(
    model: Target, images: Tensor, labels: Tensor, threat: Threat, min_share: float = 0.05
) -> bool:
    """Whether a search that is still breaking images should go on along this model's gradients.

    It shouldn't if they are known to mislead. Nor should it if a trial step brings at most `min_share` of the gain
    that they promise, even though the preflight saw nothing wrong. With no gradient, random starts may yet succeed.
    """
    if model.misleading:
        return False
    share = _share_of_promised_gain(model, images, labels, threat)
    return share is None or share > min_share


def _share_of_promised_gain(
    model: Target, images: Tensor, labels: Tensor, threat: Threat, sample_size: int = 32
) -> float | None:
    """The rise in the margin from an FGSM step of eps/2, over the rise that the gradient predicts.

    It is about 1 for true gradients, near 0 for masked ones, and None where the gradient is zero.
    """
    images = images[:sample_size]
    labels = labels[:sample_size]
    _, margins_before, gradient = model.gradient(images, model.on_scores(losses.margin), labels)
    points = threat.project(images + threat.eps / 2 * threat.steepest(gradient, images), images)
    gain = losses.margin(model.class_logits(points), labels) - margins_before
    if not gradient.any():
        return None
    promised_gain = (gradient * (points - images)).sum()
    return float(gain.nansum() / promised_gain.clamp_min(1e-30))
