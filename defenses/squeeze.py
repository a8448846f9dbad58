"""Feature squeezing (Xu et al., NDSS 2018), with two of its three squeezers: non-local means is left out."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train
from defenses.bit_depth import BitDepth
from defenses.detector import Detecting, fit_threshold, held_out, require_rate


@dataclass(frozen=True)
class Squeeze:
    """Refuses an input whose probabilities move far when it is rounded to a few bits, or median-filtered."""

    rate: float = 0.05
    bits: int = 5

    version: ClassVar = 1
    needs: ClassVar = {"train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        require_rate(self.rate)
        BitDepth(self.bits)

    def fit(self, model: Model, train: Train) -> State:
        return {"threshold": fit_threshold(model, self.movement, train, held_out(train), self.rate)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return Detecting(model, self.movement, state["threshold"])

    def movement(self, model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(images)
        squeezed = (BitDepth(self.bits).quantise(images), median(images))
        distances = [(model(each).softmax(1) - logits.softmax(1)).abs().sum(1) for each in squeezed]
        return logits, torch.stack(distances).amax(0)


def median(images: Tensor) -> Tensor:
    """Over 2 x 2 pixels, as SciPy has it: the upper of the two middle values, with the edge repeated."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    above = padded[..., :-1, :]
    below = padded[..., 1:, :]
    high = torch.maximum(above, below)
    low = torch.minimum(above, below)
    return torch.maximum(torch.minimum(high[..., :-1], high[..., 1:]), torch.maximum(low[..., :-1], low[..., 1:]))
