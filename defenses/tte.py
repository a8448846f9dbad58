"""Test-time transformation ensembling (TTE)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Tte:
    """Averages the logits of the image, four corner crops of it padded, and the mirror images of all five.

    This is test-time transformation ensembling (Pérez et al. 2021), with fixed crops in place of random ones.

    Args:
        pad: The width of the black border that is added before cropping, and so how far a crop shifts the image.
    """

    pad: int = 4

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        """Checks the user's `pad`: by how many pixels test-time ensembling shifts the crops that it averages over."""
        require_positive(pad=self.pad)

    def fit(self, model: Model, train: Train) -> State:
        """Averaging over crops and flips needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which averages the logits over ten shifted and mirrored copies of each image."""
        return _Ensemble(model, self.pad)


class _Ensemble(nn.Module):
    """The model, averaged over ten shifted and mirrored copies of each image."""

    def __init__(self, model: Model, pad: int) -> None:
        """Wraps the model in an average over crops and flips of each image. A crop shifts it by `pad` pixels."""
        super().__init__()
        self.model = model
        self.pad = pad

    def forward(self, images: Tensor) -> Tensor:
        """Test-time ensembling: the mean logits of each image, four shifted crops of it, and their mirror images."""
        height, width = images.shape[-2:]
        padded = F.pad(images, [self.pad] * 4)
        offsets = (0, 2 * self.pad)
        crops = [padded[..., top : top + height, left : left + width] for top in offsets for left in offsets]
        copies = [images, *crops]
        copies += [copy.flip(-1) for copy in copies]
        return torch.stack([self.model(copy.contiguous()) for copy in copies]).mean(0)
