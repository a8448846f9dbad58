"""What a defended model does on a few images. No hash sees everything, so this must agree too."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

# Other hardware, or another release of PyTorch, rounds differently, and a defence that takes signs turns that into
# a jump on some images. So there the tolerance is wider, and not every image has to agree.
OTHER_PLATFORM_TOLERANCE = 10
OTHER_PLATFORM_SHARE = 0.75
# Two means of several draws lie well within this many times the spread of one draw.
NOISE_TOLERANCE = 2
DISTANCES = "inner distances"
"""The reading that says how far from the clean images a defence takes those that it hands the model."""


class Reading(BaseModel):
    """One quantity, such as the logits, with a row per image."""

    values: list[list[float]]
    tolerance: float
    """What rounding may change, as a share of a value's size."""
    noise: float = 0
    """How far draws under one seed lie from their mean, where seeding doesn't make them repeat."""

    def agrees_with(self, other: Self, same_platform: bool) -> bool:
        first = np.array(self.values)
        second = np.array(other.values)
        if first.shape != second.shape:
            return False
        if np.linalg.norm(first - second) <= NOISE_TOLERANCE * max(self.noise, other.noise):
            return True
        if same_platform:
            return bool(close_rows(first, second, self.tolerance).all())
        return bool(close_rows(first, second, OTHER_PLATFORM_TOLERANCE * self.tolerance).mean() >= OTHER_PLATFORM_SHARE)

    def agrees_within(self, other: Self, jumps: list[NDArray[np.float64]]) -> bool:
        """On another platform, where rounding alone is seen to turn these values into each of `jumps`."""
        first = np.array(self.values)
        second = np.array(other.values)
        if first.shape != second.shape:
            return False
        sizes = [np.linalg.norm(jump - first, axis=1) for jump in jumps if jump.shape == first.shape]
        explained = np.linalg.norm(second - first, axis=1) <= NOISE_TOLERANCE * np.max(
            [0 * first[:, 0], *sizes], axis=0
        )
        close = close_rows(first, second, OTHER_PLATFORM_TOLERANCE * self.tolerance)
        return bool((close | explained).mean() >= OTHER_PLATFORM_SHARE)


class Behaviour(BaseModel):
    platform: str
    readings: dict[str, Reading]
    brief: bool = False
    """For a slow defence: the outputs on one image."""

    @property
    def repeatable(self) -> bool:
        return not any(reading.noise for reading in self.readings.values())

    def has_readings_of(self, other: Self) -> bool:
        """A stored probe may lack the `DISTANCES`."""
        return self.readings.keys() in (other.readings.keys(), other.readings.keys() - {DISTANCES})

    def agrees_with(self, other: Self) -> bool:
        return self.has_readings_of(other) and all(
            reading.agrees_with(other.readings[name], self.platform == other.platform)
            for name, reading in self.readings.items()
        )


def close_rows(first: NDArray[np.float64], second: NDArray[np.float64], tolerance: float) -> NDArray[np.bool_]:
    """A value's size is its own plus its row's typical one. The median, so that one huge value hides nothing."""
    size = np.abs(first) + np.median(np.abs(first), axis=1, keepdims=True)
    close: NDArray[np.bool_] = np.asarray((np.abs(first - second) <= tolerance * size).all(axis=1))
    return close
