"""The audit's adaptive attacks (Tramèr et al., NeurIPS 2020). They share one search, and differ in their surrogate."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from attacks.audit.hidden_networks import watch_hidden_networks
from attacks.audit.surrogate_pgd import SurrogatePgd, SurrogateTarget
from attacks.base import Context, Threat
from attacks.surrogates.defense_surrogates import (
    AutogradSurrogate,
    BpdaSurrogate,
    DefenseSurrogate,
    EnsembleSurrogate,
    PathSurrogate,
    SuppliedSurrogate,
)
from attacks.surrogates.diagnostics import (
    SAMPLE_SIZE,
    is_long_purifier,
    is_nonlinear,
    mean_cosine,
    purification_path,
    sample_gradients,
    transforms_input,
)
from attacks.surrogates.jacobians.bank import TRIAL_IMAGES
from attacks.surrogates.jacobians.choice import jacobian_by_branch, shared_bank
from attacks.surrogates.jacobians.dense import is_small, mean_jacobian
from attacks.surrogates.jacobians.per_step import CorrectedJacobian, FreshJacobian
from attacks.surrogates.jacobians.probes import pixel_radius, probe_amplitude
from attacks.surrogates.straight_through import with_straight_through
from attacks.target import Logits, Target
from attacks.watched import Watched

EOT_DRAWS = 4
"""On a random defence, each gradient of an adaptive attack's full run is the mean of at least this many draws."""


@dataclass(frozen=True)
class AdaptiveAttack:
    """PGD on a surrogate of the defence, which a subclass builds."""

    version: ClassVar = 4
    title: ClassVar[str]
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar[tuple[float, float]] = (150, 150)
    has_real_scores: ClassVar = True
    """False where the surrogate's scores are a stand-in's, and not what a network inside the defence really gives."""

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Builds the differentiable stand-in for the defence on which this attack runs PGD. Each subclass has its own.

        Returns None if tests on `images` show that it can't be built, or would only repeat the gradients of a cheaper
        attack.
        """
        raise NotImplementedError

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Runs PGD on this attack's surrogate of the defence, and returns a stack of candidate adversarial examples.

        The attack is skipped if it doesn't suit this defence, or if others did better in a short trial on a few images.
        Then the images come back unchanged, and `context.findings` tells the report that it wasn't applied.
        """
        # `worthwhile` gives the titles of the attacks that did best in that trial or raised in it, or all titles for a
        # defence that is too slow for it. Without `worthwhile`, any attack runs.
        is_wanted = context.worthwhile is None or self.title in context.worthwhile(model, images)
        surrogate = self.surrogate_for(images, context) if is_wanted else None
        if surrogate is None:
            context.findings["applied"] = False
            return images
        return self.pgd_for(surrogate.outputs, model, context).attack(images, labels)

    def surrogate_for(self, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Builds this attack's differentiable stand-in for the defence, or returns None if the attack doesn't suit it.

        Whether it suits is tested on `images`, and failing that on `watched.sample`, the fixed images of the short
        trial that ranks the attacks. So one that ranked well isn't dropped because `images` happen not to show the need
        for it.
        """
        watched = context.watched
        assert watched is not None
        surrogate = self.build_surrogate(watched, images, context)
        if surrogate is None and watched.sample is not None:
            return self.build_surrogate(watched, watched.sample, context)
        return surrogate

    def pgd_for(self, outputs: Logits, model: Target, context: Context) -> SurrogatePgd:
        """Sets up the PGD search that follows the gradients of `outputs`, a differentiable stand-in for the defence.

        It takes the batch size and the rule for success from the real `model`. On a random defence each gradient is a
        mean over several draws (EOT).
        """
        # `watched` is the attack's view inside the defence, and tells whether that draws random numbers.
        randomized = context.watched is not None and context.watched.randomized
        draws = EOT_DRAWS if randomized else 1
        target = SurrogateTarget(outputs, context.classes, like=model, draws=draws)
        return SurrogatePgd(target, context.threat, context.classes, randomized)


@dataclass(frozen=True)
class Ascent(AdaptiveAttack):
    """PGD on the defence's own gradients, averaged over draws if it is random."""

    title: ClassVar = "PGD on its own gradients"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use plain autograd through the defended model, `watched.defended`, which so stands in for itself.

        Returns None if its gradients on a few of the `images` are all zero, or if asking for them raises.
        """
        surrogate = AutogradSurrogate(watched, watched.defended)
        return surrogate if sample_gradients(watched, surrogate, images, context.threat).any() else None


@dataclass(frozen=True)
class UncutAscent(AdaptiveAttack):
    """PGD with gradients passed straight through detach, no_grad, rounding and signs."""

    title: ClassVar = "PGD on straight-through gradients"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use autograd with gradients passed straight through the defence's detach, no_grad and rounding.

        Returns None if that gives no gradient, or the same as plain autograd, which another attack already uses.
        """
        surrogate = AutogradSurrogate(watched, with_straight_through(watched.defended))
        gradients = sample_gradients(watched, surrogate, images, context.threat)
        own_gradients = _own_gradients(watched, images, context.threat)
        return surrogate if gradients.any() and _differ(gradients, own_gradients) else None


@dataclass(frozen=True)
class Supplied(AdaptiveAttack):
    """PGD on the surrogate that the defence's author supplies."""

    title: ClassVar = "PGD on its supplied surrogate"
    has_real_scores: ClassVar = False

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """The differentiable stand-in that the defence's author supplies, if there is one."""
        return None if watched.surrogate is None else SuppliedSurrogate(watched, watched.surrogate)


@dataclass(frozen=True)
class Inner(AdaptiveAttack):
    """BPDA on the base model's own outputs, over the images that the defence hands it (Croce et al., ICML 2022)."""

    version: ClassVar = 5
    title: ClassVar = "BPDA with the identity"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use BPDA that treats the defence's preprocessing as the identity in the backward pass.

        Returns None unless the base model gets images of the original shape, and the gradients differ from those of
        plain autograd, which another attack already uses. Of a purifier's inputs, only those on its path count.
        """
        # What the defence hands the base model, of shape (versions of an image, images, ...).
        _, base_inputs = watched.look(images[:SAMPLE_SIZE])
        if base_inputs is None or base_inputs.shape[2:] != images.shape[1:]:
            return None
        path = watched.once(
            ("path", context.threat), partial(purification_path, watched, threat=context.threat), images
        )
        surrogate = BpdaSurrogate(watched) if path is None else PathSurrogate(watched, path)
        own_gradients = _own_gradients(watched, images, context.threat)
        gradients = sample_gradients(watched, surrogate, images, context.threat)
        return surrogate if _differ(gradients, own_gradients) else None


@dataclass(frozen=True)
class WayBack(AdaptiveAttack):
    """BPDA through a Jacobian, learned by probing each image, from the defence's input to the base model's."""

    version: ClassVar = 5
    title: ClassVar = "the learned Jacobian"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use BPDA through a Jacobian of the defence's preprocessing, estimated by finite differences.

        Returns None if the defence doesn't preprocess its input, purifies it at length, or has no Jacobian to estimate.
        """
        if is_long_purifier(watched) or not transforms_input(watched, images, context.threat):
            return None
        return _learned_bpda(watched, images, context.threat)


@dataclass(frozen=True)
class Hidden(AdaptiveAttack):
    """BPDA on each network that the defence runs itself, such as its own copy of the model."""

    version: ClassVar = 4
    title: ClassVar = "BPDA on a hidden network"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Gives PGD the mean of BPDA surrogates of the classifiers that the defence runs besides the base model.

        A defence may decide by such a network, as by its own copy of the model, and then the base model's gradients
        miss it. Returns None if there is no such network to attack.
        """
        # `watched` shows what the defence feeds the base model. Each of `networks` does so for another classifier.
        networks = watch_hidden_networks(watched, context.classes)
        members = []
        for network in networks:
            # A network behind preprocessing gets an estimated Jacobian of that. Any other gets the identity.
            is_transformed = transforms_input(network, images, context.threat)
            member = _learned_bpda(network, images, context.threat) if is_transformed else BpdaSurrogate(network)
            if member is not None:
                members.append(member)
        return EnsembleSurrogate(members) if members else None


@dataclass(frozen=True)
class LocalWayBack(AdaptiveAttack):
    """BPDA through a learned Jacobian that probes correct at every step, for adaptive filters such as a median."""

    version: ClassVar = 4
    title: ClassVar = "the Jacobian corrected at each step"
    probes_per_step: ClassVar = 10
    cost: ClassVar = (150 * (2 + probes_per_step), 150)

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use BPDA through the preprocessing's mean Jacobian, which finite differences correct at each step.

        It is for small images behind a filter whose Jacobian changes with the image, such as a median. Returns None
        otherwise, and also if the cheaper `WayBack` attack already suffices, or if the correction can't help.
        """
        if not _is_small_nonlinear_filter(watched, images, context.threat):
            return None
        # `WayBack` does BPDA through this bank of estimated Jacobians. It suffices if they are sparse (`is_local`),
        # as sparse ones are kept only if they predict the filter well.
        bank = shared_bank(watched, images, context.threat)
        if bank is None or bank.is_local:
            return None
        mean = mean_jacobian(watched, images, probe_amplitude(context.threat, images))
        # Which pixels each output value depends on. None if they are too many for a few finite differences to tell
        # apart, or if each value has one source pixel, so that there is nothing to choose between.
        support = None if mean is None else mean.support()
        if mean is None or support is None:
            return None
        # A random defence's gradient is a mean over draws, so the step's finite differences are split among those.
        probes = math.ceil(self.probes_per_step / (EOT_DRAWS if watched.randomized else 1))
        # Each finite difference moves every pixel by a quarter of what eps allows.
        amplitude = pixel_radius(context.threat, images) / 4
        return BpdaSurrogate(watched, CorrectedJacobian(watched, mean, support, amplitude, probes))


@dataclass(frozen=True)
class ExactWayBack(AdaptiveAttack):
    """BPDA through a new Jacobian for each image at every step. Too slow for the trial, it serves only the tests."""

    title: ClassVar = "the Jacobian relearned at each step"

    def build_surrogate(self, watched: Watched, images: Tensor, context: Context) -> DefenseSurrogate | None:
        """Has PGD use BPDA through a Jacobian of the preprocessing that is measured anew for each image at each step.

        That is expensive, so it is only for small images behind a deterministic filter whose Jacobian changes with the
        image, such as a median. Returns None otherwise, or unless the measured Jacobian predicts the filter well at
        half of a few random points.
        """
        if watched.randomized or not _is_small_nonlinear_filter(watched, images, context.threat):
            return None
        jacobian = FreshJacobian(watched)
        points = context.threat.random_start(images[:TRIAL_IMAGES])
        exact = sum(jacobian.is_exact_at(point) for point in points)
        return BpdaSurrogate(watched, jacobian) if 2 * exact >= len(points) else None


ADAPTIVE_ATTACKS = (
    Ascent(),
    UncutAscent(),
    Supplied(),
    Inner(),
    WayBack(),
    LocalWayBack(),
    Hidden(),
)
"""The attacks in the audit's trial. The cheapest come first, and win a tie."""


def _own_gradients(watched: Watched, images: Tensor, threat: Threat) -> Tensor:
    """The defence's plain autograd gradients near a few images. A surrogate with the same ones isn't worth a run."""
    return sample_gradients(watched, AutogradSurrogate(watched, watched.defended), images, threat)


def _differ(first: Tensor, second: Tensor, same_cosine: float = 0.999) -> bool:
    """Whether two batches of gradients differ in direction, with a mean cosine under `same_cosine`."""
    return mean_cosine(first, second) < same_cosine


def _is_small_nonlinear_filter(watched: Watched, images: Tensor, threat: Threat) -> bool:
    """Whether the defence filters small images in a way whose Jacobian changes with the image, as a median does."""
    return is_small(images) and not is_long_purifier(watched) and is_nonlinear(watched, images, threat)


def _learned_bpda(watched: Watched, images: Tensor, threat: Threat) -> BpdaSurrogate | None:
    """A BPDA surrogate whose backward pass uses a finite-difference Jacobian of the defence's preprocessing.

    It serves where the identity is a poor guess, as after a flip or a resize. None if no Jacobian can be estimated.
    """
    jacobian = jacobian_by_branch(watched, images, threat)
    return None if jacobian is None else BpdaSurrogate(watched, jacobian)
