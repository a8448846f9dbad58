"""Random resizing and padding of the input."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Preprocessed, State, Train


@dataclass(frozen=True)
class ResizePad:
    """Shrinks each image at random, by up to `factor`, and pads it with mid-grey at a random offset.

    This is the randomisation of Xie et al. (ICLR 2018). They enlarge by up to 1.1 times. We shrink by as much and pad
    back, as most models take one size.

    Args:
        factor: The largest ratio of an image's side to its shrunken side.
    """

    factor: float = 1.1

    version: ClassVar = 2
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's `factor`, the most by which this defence shrinks an image. At 1 it would do nothing."""
        if not 1 < self.factor < math.inf:
            raise ValueError("factor must be above 1")

    def fit(self, model: Model, train: Train) -> State:
        """Random resizing needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which shrinks and pads each image at random before the model sees it."""
        return Preprocessed(self.transform, model)

    def transform(self, images: Tensor) -> Tensor:
        """Shrinks each image by a random amount, and pads it back at a random offset, to misalign a perturbation."""
        shrink, vertical_offset, horizontal_offset = torch.rand(3, len(images), 1, device=images.device)
        # The height first, as the width of the transposed image. Both axes shrink by the same draw.
        images = self._shrink_and_pad_width(images.transpose(2, 3), shrink, vertical_offset).transpose(2, 3)
        return self._shrink_and_pad_width(images, shrink, horizontal_offset).contiguous()

    def _shrink_and_pad_width(self, images: Tensor, shrink: Tensor, offset: Tensor, fill: float = 0.5) -> Tensor:
        """Half of the random resizing defence: shrinks each image's last axis by nearest neighbour, and pads it back.

        One gather serves the batch, though each image has a size and an offset of its own.

        Args:
            images: A batch with four axes.
            shrink: A uniform draw from [0, 1) for each image, which chooses how many pixels it loses.
            offset: A second such draw for each image, which chooses how much of the padding comes first.
            fill: The padding's value. The authors' code pads with 0, on pixels in [-1, 1].
        """
        width = images.shape[3]
        smallest_width = max(1, int(width / self.factor))
        padding = (shrink * (width - smallest_width + 1)).long()
        left_padding = (offset * (padding + 1)).long()
        # For each output column: its place in the shrunken image, and then the original column that it copies.
        shrunken_column = torch.arange(width, device=images.device) - left_padding
        source_column = shrunken_column * width // (width - padding)
        source_column = source_column[:, None, None].expand_as(images)
        is_inside = (source_column >= 0) & (source_column < width)
        return images.gather(3, source_column.clamp(0, width - 1)).where(is_inside, fill)
