"""JPEG compression (Guo et al., ICLR 2018). They also retrain the model on compressed images; we don't."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, Preprocessed, State, Train


@dataclass(frozen=True)
class Jpeg:
    """Saves the image as a JPEG, and classifies what comes back."""

    quality: int = 75

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        if not 1 <= self.quality <= 100:
            raise ValueError("quality must be from 1 to 100")

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return Preprocessed(self.compress, model)

    def compress(self, images: Tensor) -> Tensor:
        from torchvision.io import decode_jpeg, encode_jpeg  # it takes a second to import

        pixels = (255 * images.detach()).round().clamp(0, 255).to("cpu", torch.uint8).contiguous()
        return torch.stack(decode_jpeg(encode_jpeg(list(pixels), self.quality))).to(images).contiguous() / 255
