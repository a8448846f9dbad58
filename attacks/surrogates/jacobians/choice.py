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

    A defence may pick among several transformations (branches), so this is usually a set (bank) with a matrix for each.
    For large images that works only if each output depends on just nearby pixels. Failing that, a deterministic defence
    of large images is imitated by a convolution and a rearrangement of the pixels, such as a shift. Otherwise this
    returns None.
    """
    shared = shared_bank(watched, images, threat)
    if shared is not None:
        # All attacks share the first matrices. This one adds those that its own images need to a copy.
        bank = shared.copy()
        bank.learn_missing_branches(watched, images)
        return BankJacobian(watched, bank)
    if watched.randomized or is_small(images):  # for small images, even full matrices have been tried by now
        return None
    amplitude = probe_amplitude(threat, images)
    return watched.once(("traced", amplitude), lambda sample: TracedJacobian.learn(watched, sample, amplitude), images)


def jacobian_for_all_images(watched: Watched, images: Tensor, amplitude: float = 4 / 255) -> LearnedJacobian | None:
    """Estimates one Jacobian of a defence's preprocessing for all `images`, for BPDA, by steps of size `amplitude`.

    Small images get a full matrix. For large ones that costs too much, so the preprocessing is imitated by a
    convolution and a rearrangement of the pixels. Returns None for a random defence, and where the estimate fails.
    """
    if watched.randomized:
        return None
    if is_small(images):
        return DenseJacobian.learn(watched, images, amplitude)
    return TracedJacobian.learn(watched, images, amplitude)


def shared_bank(watched: Watched, images: Tensor, threat: Threat) -> MatrixBank | None:
    """The Jacobians of the transformations that a defence picks among, for BPDA, or None if they can't be estimated.

    Their finite differences take many calls of the defence, so `once` caches them for all attacks. An attack must
    therefore copy this set (bank) of matrices before it adds any.
    """
    amplitude = probe_amplitude(threat, images)
    return watched.once(("bank", amplitude), lambda sample: MatrixBank.learn(watched, sample, amplitude), images)
