"""IG-Defense with the LO-IR ranking (Kulkarni and Weng, ECCV 2024).

They keep 50 of 512 features for each class. We keep that share of any width, and rank on the frozen last layer.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive
from defenses.rfi import feature_batches

KEPT_SHARE = 50 / 512
SHARPNESS = 100


@dataclass(frozen=True)
class IgDefense:
    """Guesses the class from a noisy copy, then masks all but that class's k most important features."""

    k: int | None = None
    sigma: float = 4 / 255

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(k=self.k, sigma=self.sigma)

    def fit(self, model: Model, train: Train) -> State:
        weight = model.head.weight
        start = 0
        # Sums, not means: a class's ranking is the same under both.
        activity = torch.zeros_like(weight, dtype=torch.float64)
        for features in feature_batches(train):
            labels = train.labels[start : start + len(features)].to(weight.device)
            activity += F.one_hot(labels, len(weight)).double().T @ features.abs().double()
            start += len(features)
        k = min(self.k or max(1, round(KEPT_SHARE * weight.shape[1])), weight.shape[1])
        important = (weight.abs() * activity).topk(k).indices
        return {"masks": torch.zeros_like(weight).scatter(1, important, 1), "k": torch.tensor(k)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return _Masked(model, state["masks"], self.sigma)


class _Masked(nn.Module):
    def __init__(self, model: Model, masks: Tensor, sigma: float) -> None:
        super().__init__()
        self.model = model
        self.masks = nn.Buffer(masks)
        self.sigma = sigma

    def forward(self, images: Tensor) -> Tensor:
        guess = (SHARPNESS * self.model(images + self.sigma * torch.randn_like(images))).softmax(1)
        logits: Tensor = self.model.head(self.model.features(images) * (guess @ self.masks))
        return logits
