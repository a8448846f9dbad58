"""Chooses and learns the Jacobian that suits a defence. What the attacks on one defence can share is learned once."""

from torch import Tensor

from attacks.surrogates.jacobians.bank import BankJacobian, MatrixBank
from attacks.surrogates.jacobians.dense import DenseJacobian, is_small
from attacks.surrogates.jacobians.interface import LearnedJacobian
from attacks.surrogates.jacobians.probes import probe_amplitude
from attacks.surrogates.jacobians.traced import TracedJacobian
from attacks.threats.threat import Threat
from attacks.watched import Watched


def jacobian_by_branch(watched: Watched, images: Tensor, threat: Threat) -> LearnedJacobian | None:
    """The learned Jacobian for one attack on `images`: a bank with a matrix for each branch of the defence.

    Large images whose Jacobians aren't local have no bank. A deterministic defence then gets one rearrangement and
    filter for all of them. Returns None where nothing can be learned.
    """
    shared = shared_bank(watched, images, threat)
    if shared is not None:
        bank = shared.copy()
        bank.learn_missing_branches(watched, images)
        return BankJacobian(watched, bank)
    if watched.randomized or is_small(images):
        return None
    return shared_traced_jacobian(watched, images, threat)


def jacobian_for_all_images(watched: Watched, images: Tensor, amplitude: float = 4 / 255) -> LearnedJacobian | None:
    """Learns one Jacobian for all `images`, by probes of `amplitude`: dense if they are small, and otherwise traced.

    Returns None for a random defence, and where nothing can be learned.
    """
    if watched.randomized:
        return None
    if is_small(images):
        return DenseJacobian.learn(watched, images, amplitude)
    return TracedJacobian.learn(watched, images, amplitude)


def shared_bank(watched: Watched, images: Tensor, threat: Threat) -> MatrixBank | None:
    """The defence's bank of Jacobians, learned once for all attacks. Copy it before it learns any more."""
    amplitude = probe_amplitude(threat, images)
    return watched.once(("bank", amplitude), lambda sample: MatrixBank.learn(watched, sample, amplitude), images)


def shared_traced_jacobian(watched: Watched, images: Tensor, threat: Threat) -> TracedJacobian | None:
    """The defence's imitation as a filter and a rearrangement of pixels, learned once for all attacks."""
    amplitude = probe_amplitude(threat, images)
    return watched.once(("traced", amplitude), lambda sample: TracedJacobian.learn(watched, sample, amplitude), images)
