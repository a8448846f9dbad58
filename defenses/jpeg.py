"""JPEG compression of the input."""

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
    """Saves the image as a JPEG, and classifies what comes back.

    This is the defence of Guo et al. (ICLR 2018). They also retrain the model on compressed images; we don't.

    Args:
        quality: JPEG's quality setting, from 1 to 100.
    """

    quality: int = 75

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's `quality`, at which this defence compresses each input as a JPEG."""
        if not 1 <= self.quality <= 100:
            raise ValueError("quality must be from 1 to 100")

    def fit(self, model: Model, train: Train) -> State:
        """JPEG compression needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which compresses each image as a JPEG before the model sees it."""
        return Preprocessed(self.compress, model)

    def compress(self, images: Tensor) -> Tensor:
        """Encodes each image as a JPEG and decodes it again, to erase small perturbations. No gradient passes."""
        pixels = (255 * images.detach()).round().clamp(0, 255).to("cpu", torch.uint8)
        # Pillow takes channels last, and grey images without that axis.
        pictures = pixels.permute(0, 2, 3, 1).squeeze(3).numpy()
        decoded = []
        for picture in pictures:
            file = io.BytesIO()
            Image.fromarray(picture).save(file, "jpeg", quality=self.quality)
            decoded.append(np.atleast_3d(np.asarray(Image.open(file))))
        # Flattened and viewed again, so that the result has ordinary NCHW strides.
        flat = np.stack(decoded).transpose(0, 3, 1, 2).flatten()
        return torch.from_numpy(flat).view(images.shape).to(images) / 255
