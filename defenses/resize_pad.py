"""Random resizing and padding (Xie et al., ICLR 2018).

They enlarge by up to 1.1 times. We shrink by as much and pad back, as most models take one size.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Preprocessed, State, Train

# Their code pads with 0, on pixels in [-1, 1].
GREY = 0.5


@dataclass(frozen=True)
class ResizePad:
    """Shrinks each image at random, by up to `factor`, and pads it with mid-grey at a random offset."""

    factor: float = 1.1

    version: ClassVar = 2
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        if not 1 < self.factor < math.inf:
            raise ValueError("factor must be above 1")

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return Preprocessed(self.transform, model)

    def transform(self, images: Tensor) -> Tensor:
        shrink, *offsets = torch.rand(3, len(images), 1, device=images.device)
        for axis, offset in zip((2, 3), offsets, strict=True):
            images = self._along_last_axis(images.transpose(axis, 3), shrink, offset).transpose(axis, 3)
        return images.contiguous()

    def _along_last_axis(self, images: Tensor, shrink: Tensor, offset: Tensor) -> Tensor:
        """By nearest neighbour. `shrink` and `offset` are uniform draws, one for each image."""
        side = images.shape[3]
        lost = (shrink * (side - max(1, int(side / self.factor)) + 1)).long()
        place = torch.arange(side, device=images.device) - (offset * (lost + 1)).long()
        source = (place * side // (side - lost))[:, None, None].expand_as(images)
        return images.gather(3, source.clamp(0, side - 1)).where((source >= 0) & (source < side), GREY)
