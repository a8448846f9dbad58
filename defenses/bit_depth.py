"""Bit-depth reduction of the input."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from defenses.base import Model, Preprocessed, State, Train


@dataclass(frozen=True)
class BitDepth:
    """Rounds each pixel to the nearest of 2^bits levels.

    This is bit-depth reduction (Xu et al., NDSS 2018; Guo et al., ICLR 2018), with no retraining and no detector.

    Args:
        bits: The bits kept of each channel, from 1 to 16.
    """

    bits: int = 3

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's `bits`: how many bits of each pixel value the bit-depth reduction defence keeps."""
        if not 1 <= self.bits <= 16:
            raise ValueError("bits must be from 1 to 16")

    def fit(self, model: Model, train: Train) -> State:
        """Bit-depth reduction needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which rounds each pixel to `bits` bits before the model sees it."""
        return Preprocessed(self.quantise, model)

    def quantise(self, images: Tensor) -> Tensor:
        """Rounds each pixel to the nearest of 2^bits evenly spaced levels from 0 to 1, to erase small perturbations."""
        top_level: int = 2**self.bits - 1
        return (images * top_level).round() / top_level
