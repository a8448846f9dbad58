"""What a defended model computes on a few fixed images.

No hash sees all that a plugin depends on. So stored results are reused only if the model also behaves as it did then.
"""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

# Other hardware, or another version of PyTorch, rounds differently, and a defence that takes signs turns that into
# a jump on some images. So there the tolerance is wider, and not every image has to agree.
OTHER_PLATFORM_TOLERANCE = 10
"""The factor by which a reading's tolerance is widened on another platform."""
OTHER_PLATFORM_SHARE = 0.75
"""The share of the images that must agree on another platform."""
NOISE_TOLERANCE = 2
"""Two means of several draws lie well within this many times the spread of one draw."""

DISTANCES = "inner distances"
"""The name of the reading that says how far the base model's inputs lie from the clean images."""


class Reading(BaseModel):
    """One quantity that was measured on the probe images, such as the logits, with a row for each image."""

    values: list[list[float]]
    tolerance: float
    """What rounding may change, as a share of a value's size."""
    noise: float = 0
    """How far draws under one seed lie from their mean, where seeding doesn't make them repeat."""

    def agrees_with(self, other: Self, same_platform: bool) -> bool:
        """Whether two measurements of a model's outputs differ by no more than noise or rounding explains.

        Unless both come from the `same_platform`, the tolerance is wider and a quarter of the images may differ.
        """
        own_values = np.array(self.values)
        other_values = np.array(other.values)
        if own_values.shape != other_values.shape:
            return False
        # `noise` is how much a model's outputs vary under one seed. For most models it is 0.
        noise = max(self.noise, other.noise)
        if np.linalg.norm(own_values - other_values) <= NOISE_TOLERANCE * noise:
            return True
        if same_platform:
            return bool(close_rows(own_values, other_values, self.tolerance).all())
        is_close = close_rows(own_values, other_values, OTHER_PLATFORM_TOLERANCE * self.tolerance)
        return bool(is_close.mean() >= OTHER_PLATFORM_SHARE)

    def agrees_given_jumps(self, other: Self, jumps: list[NDArray[np.float64]]) -> bool:
        """Whether outputs from other hardware can be this same model's, given that it magnifies rounding errors.

        Without this allowance, such a defence could lose its stored results on a change of machine.

        Args:
            other: The reading from the other platform.
            jumps: What this reading's values became here when the input was nudged by a rounding error, or the seed
                was changed. On each image, `other` may differ by up to twice as much as the largest of these did.
        """
        own_values = np.array(self.values)
        other_values = np.array(other.values)
        if own_values.shape != other_values.shape:
            return False
        largest_jump = np.zeros(len(own_values))
        for jumped in jumps:
            if jumped.shape == own_values.shape:
                largest_jump = np.maximum(largest_jump, np.linalg.norm(jumped - own_values, axis=1))
        # Most images must differ by no more than their own jumps allow, or than ordinary rounding on other hardware.
        is_explained = np.linalg.norm(other_values - own_values, axis=1) <= NOISE_TOLERANCE * largest_jump
        is_close = close_rows(own_values, other_values, OTHER_PLATFORM_TOLERANCE * self.tolerance)
        return bool((is_close | is_explained).mean() >= OTHER_PLATFORM_SHARE)


class Behaviour(BaseModel):
    """All that was measured of one defended model on the probe images."""

    platform: str
    """The hardware and software that it was measured on."""
    readings: dict[str, Reading]
    """By the name of the quantity."""
    brief: bool = False
    """Whether it holds only the outputs on one image, as the defence is slow."""

    @property
    def repeatable(self) -> bool:
        """Whether the model gave the same outputs each time under one seed, so a later difference means a change."""
        return not any(reading.noise for reading in self.readings.values())

    def has_readings_of(self, other: Self) -> bool:
        """Whether a model's stored measurement has the same quantities as a new one, so that they can be compared.

        The stored one may lack `DISTANCES`, which says how far the defence moves its input, and still match: a model's
        id doesn't hash that quantity.
        """
        own_names = set(self.readings)
        other_names = set(other.readings)
        return own_names in (other_names, other_names - {DISTANCES})

    def agrees_with(self, other: Self) -> bool:
        """Whether a model's stored outputs on a few fixed images match the new ones, `other`, in every quantity."""
        if not self.has_readings_of(other):
            return False
        same_platform = self.platform == other.platform
        return all(reading.agrees_with(other.readings[name], same_platform) for name, reading in self.readings.items())


def close_rows(first: NDArray[np.float64], second: NDArray[np.float64], tolerance: float) -> NDArray[np.bool_]:
    """For each image, whether two matrices of outputs, with a row for each image, differ only by rounding.

    The tolerance is relative to a value's own size plus its row's typical size, so that values near zero may round. The
    typical size is the median, so that one huge value doesn't hide changes in the others.
    """
    typical_size = np.median(np.abs(first), axis=1, keepdims=True)
    is_close = np.abs(first - second) <= tolerance * (np.abs(first) + typical_size)
    return np.asarray(is_close.all(axis=1))
