"""Test-time transformation ensembling (Pérez et al. 2021)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Tte:
    """Averages the logits of the image, four corner crops of it padded, and the mirror images of all five."""

    pad: int = 4

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def __post_init__(self) -> None:
        require_positive(pad=self.pad)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Ensemble(model, self.pad)


class _Ensemble(nn.Module):
    def __init__(self, model: Model, pad: int) -> None:
        super().__init__()
        self.model = model
        self.pad = pad

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        padded = F.pad(images, [self.pad] * 4)
        corners = (0, 2 * self.pad)
        views = [images] + [padded[..., top : top + height, left : left + width] for top in corners for left in corners]
        views += [view.flip(-1) for view in views]
        return torch.stack([self.model(view.contiguous()) for view in views]).mean(0)
