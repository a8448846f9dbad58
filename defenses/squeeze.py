"""Feature squeezing: a detector that compares predictions on an input and on coarser copies of it."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train
from defenses.bit_depth import BitDepth
from defenses.detector import Detecting, fit_threshold, held_out_rows, require_rate


@dataclass(frozen=True)
class Squeeze:
    """Refuses an input whose probabilities move far when it is rounded to a few bits, or median-filtered.

    This is feature squeezing (Xu et al., NDSS 2018), with two of its three squeezers: non-local means is left out.

    Args:
        rate: The share of clean training images to refuse, which sets the threshold.
        bits: The bits that the rounding keeps of each channel.
    """

    rate: float = 0.05
    bits: int = 5

    version: ClassVar = 1
    needs: ClassVar = {"train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's settings for feature squeezing: the `rate` of clean images refused, and the `bits` kept."""
        require_rate(self.rate)
        BitDepth(self.bits)  # raises if `bits` is out of range

    def fit(self, model: Model, train: Train) -> State:
        """Sets the feature squeezing detector's threshold, to refuse the share `rate` of a training sample."""
        return {"threshold": fit_threshold(model, self.movement, train, held_out_rows(train), self.rate)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with an extra output, which refuses inputs whose prediction moves too far under squeezing."""
        return Detecting(model, self.movement, state["threshold"])

    def movement(self, model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and feature squeezing's detector score for each image, which is high for a likely attack.

        It is how far the probabilities move, in L1, under bit-depth reduction or a median filter, whichever is more.
        """
        logits = model(images)
        squeezed_copies = (BitDepth(self.bits).quantise(images), median(images))
        distances = [(model(squeezed).softmax(1) - logits.softmax(1)).abs().sum(1) for squeezed in squeezed_copies]
        return logits, torch.stack(distances).amax(0)


def median(images: Tensor) -> Tensor:
    """Feature squeezing's 2 x 2 median filter.

    Like SciPy's, it takes the upper middle value, and repeats the edge.
    """
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    above = padded[..., :-1, :]
    below = padded[..., 1:, :]
    column_high = torch.maximum(above, below)
    column_low = torch.minimum(above, below)
    # Of a window's four values, these are the two in the middle.
    lower_high = torch.minimum(column_high[..., :-1], column_high[..., 1:])
    higher_low = torch.maximum(column_low[..., :-1], column_low[..., 1:])
    return torch.maximum(lower_high, higher_low)
