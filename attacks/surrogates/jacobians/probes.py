"""Probes: the small moves of an image from whose effect on the base inputs a Jacobian is learned."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attacks.threats.threat import Threat
from attacks.watched import Watched

TINY_AMPLITUDE = 2e-4
"""Too small to take an image into another branch of a defence, and far above rounding in float32."""
EXACT_COSINE = 0.9
"""A Jacobian counts as exact if what it predicts for a new probe has this cosine with the real effect."""


def pixel_radius(threat: Threat, images: Tensor) -> float:
    """How far every pixel can move at once within the threat's ball, to size noise in any norm. In Linf, it is eps."""
    return threat.eps / threat.whole_range(images)


def probe_amplitude(threat: Threat, images: Tensor, smallest: float = 4 / 255, largest: float = 0.25) -> float:
    """The step for each pixel in finite differences on a defence: as large as an attack's, and above 8-bit rounding."""
    return min(largest, max(smallest, pixel_radius(threat, images)))


def random_signs(shape: Sequence[int], like: Tensor) -> Tensor:
    """Random values of -1 and 1, as directions for finite differences, with the dtype and device of `like`.

    They are drawn on the CPU, so that a seed gives the same ones on every device.
    """
    return (2 * torch.randint(2, tuple(shape)) - 1).to(like)


def hadamard(at_least: int) -> Tensor:
    """The smallest Sylvester-Hadamard matrix with `at_least` rows, as directions for finite differences.

    Its columns of signs are orthogonal, so all pixels can move at once and their effects still be told apart.
    """
    matrix = torch.ones(1, 1)
    while len(matrix) < at_least:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


def gray_code_stripes(size: int) -> Tensor:
    """Patterns of -1 and 1, of shape (bits, size), that spell each position in Gray code, the highest bit first.

    Shown to a defence as stripes, they reveal where each pixel that it hands on came from. In Gray code, a stripe
    that a blur has washed out costs one pixel's error at most.
    """
    positions = torch.arange(size)
    gray_code = positions ^ (positions >> 1)
    shifts = torch.arange((size - 1).bit_length()).flip(0)
    return 2.0 * ((gray_code >> shifts[:, None]) & 1) - 1


def append_gray_bit(positions: Tensor, bit: Tensor) -> Tensor:
    """One step of decoding Gray code: extends the binary `positions` read so far by the next lower `bit`.

    It serves to read, from a defence's outputs for stripe patterns, where each of their pixels came from.
    """
    return 2 * positions + ((positions & 1) ^ bit)


def peek_at_both(watched: Watched, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """What the defence hands the base model for two batches, under one random draw, for a finite difference.

    Returns None if either can't be seen, or their shapes differ.
    """
    with watched.one_draw():
        return if_comparable(watched.peek(first), watched.peek(second))


def if_comparable(first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """Returns two observations of the base model's input if they can be subtracted: both exist, with one shape.

    Otherwise it returns None, as a defence may skip the model or resize at random, and no finite difference exists.
    """
    if first is None or second is None or first.shape != second.shape:
        return None
    return first, second


def zero_branch_jumps(changes: Tensor, max_ratio: float = 2.0) -> Tensor:
    """Zeroes the finite differences whose move (probe) made the defence switch to another transformation (branch).

    Such a jump is no slope, and would swamp the estimate of a Jacobian.

    Args:
        changes: What each probe did, of shape (inputs per image, probes, values).
        max_ratio: A probe has crossed a branch if its effect is over this many times the lower quartile's.
    """
    lengths: Tensor = changes.norm(dim=2, keepdim=True)
    return changes * (lengths <= max_ratio * lengths.quantile(0.25, 1, keepdim=True))


def noise_floor(noise: Tensor, largest: Tensor, deviations: float = 3.5, share_of_largest: float = 0.002) -> Tensor:
    """The size up to which a measured entry of a Jacobian is taken for zero, which keeps it sparse and free of noise.

    Args:
        noise: The standard deviation of the measurement, for each output value.
        largest: The size of each output value's largest entry.
        deviations: Entries within this many standard deviations are noise.
        share_of_largest: Entries below this share of the largest are negligible.
    """
    return torch.maximum(deviations * noise, share_of_largest * largest)
