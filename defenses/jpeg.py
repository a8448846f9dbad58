"""JPEG compression (Guo et al., ICLR 2018). They also retrain the model on compressed images; we don't."""

import io
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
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
        pixels = (255 * images.detach()).round().clamp(0, 255).to("cpu", torch.uint8).permute(0, 2, 3, 1)
        decoded = []
        for image in pixels.squeeze(3).numpy():
            file = io.BytesIO()
            Image.fromarray(image).save(file, "jpeg", quality=self.quality)
            decoded.append(np.atleast_3d(np.asarray(Image.open(file))))
        return torch.from_numpy(np.stack(decoded).transpose(0, 3, 1, 2).flatten()).view(images.shape).to(images) / 255
