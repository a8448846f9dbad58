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
    """Estimates the Jacobian of a defence's preprocessing by finite differences, for one BPDA attack on `images`.

    A defence may pick among several transformations (branches), so this is usually a bank with a matrix for each. Large
    images get none unless each output depends only on nearby pixels. A deterministic defence is then fitted as one
    filter and one move of the pixels. Returns None where nothing can be estimated.
    """
    shared = shared_bank(watched, images, threat)
    if shared is not None:
        # All attacks share the first matrices. This one adds those that its own images need to a copy.
        bank = shared.copy()
        bank.learn_missing_branches(watched, images)
        return BankJacobian(watched, bank)
    if watched.randomized or is_small(images):
        return None
    return shared_traced_jacobian(watched, images, threat)


def jacobian_for_all_images(watched: Watched, images: Tensor, amplitude: float = 4 / 255) -> LearnedJacobian | None:
    """Estimates one Jacobian of a defence's preprocessing for all `images`, for BPDA, by moves of size `amplitude`.

    Small images get a full matrix, and large ones a fitted filter with a move of the pixels. Returns None for a random
    defence, and where nothing can be estimated.
    """
    if watched.randomized:
        return None
    if is_small(images):
        return DenseJacobian.learn(watched, images, amplitude)
    return TracedJacobian.learn(watched, images, amplitude)


def shared_bank(watched: Watched, images: Tensor, threat: Threat) -> MatrixBank | None:
    """The Jacobians of the transformations that a defence picks among, for BPDA, or None if they can't be estimated.

    They take many calls of the defence, so all attacks share them. Copy the bank before it learns any more.
    """
    amplitude = probe_amplitude(threat, images)
    return watched.once(("bank", amplitude), lambda sample: MatrixBank.learn(watched, sample, amplitude), images)


def shared_traced_jacobian(watched: Watched, images: Tensor, threat: Threat) -> TracedJacobian | None:
    """A differentiable imitation of the defence's preprocessing, as a filter and a move of the pixels, or None.

    Fitting it takes many calls of the defence, so it is cached for all attacks.
    """
    amplitude = probe_amplitude(threat, images)
    return watched.once(("traced", amplitude), lambda sample: TracedJacobian.learn(watched, sample, amplitude), images)
