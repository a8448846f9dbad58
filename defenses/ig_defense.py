"""IG-Defense: masks the features that matter little to the likely class."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class IgDefense:
    """Guesses the class from a noisy copy, then masks all but that class's k most important features.

    This is IG-Defense with the LO-IR ranking (Kulkarni and Weng, ECCV 2024). We rank on the frozen last layer.

    Args:
        k: The number of features kept for each class. By default the authors' share, 50 of 512, of any width.
        sigma: The standard deviation of the Gaussian noise on the copy from which the class is guessed.
    """

    k: int | None = None
    sigma: float = 4 / 255

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's settings for IG-Defense: `k` features are kept for a class guessed under noise `sigma`."""
        require_positive(k=self.k, sigma=self.sigma)

    def fit(self, model: Model, train: Train) -> State:
        """Finds the k features that IG-Defense keeps for each class: those with the largest |weight| times activity.

        Activity is the size of the last layer's input on that class's training images.
        """
        weight = model.head.weight
        k = self._features_to_keep(width=weight.shape[1])
        importance = weight.abs() * _activity_by_class(train, weight)
        masks = torch.zeros_like(weight).scatter(1, importance.topk(k).indices, 1)
        return {"masks": masks, "k": torch.tensor(k)}  # `wrap` uses the masks, and reports show k

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which guesses the class, and then keeps only the features that matter most to it."""
        return _Masked(model, state["masks"], self.sigma)

    def _features_to_keep(self, width: int, default_share: float = 50 / 512) -> int:
        """How many of the model's `width` features each class's mask keeps: the user's `k`, or the paper's share."""
        if self.k is None:
            return max(1, round(default_share * width))
        return min(self.k, width)


class _Masked(nn.Module):
    """The model under IG-Defense. `masks` has a row for each class, with 1 for each feature that the class keeps."""

    def __init__(self, model: Model, masks: Tensor, sigma: float) -> None:
        """Puts the model under IG-Defense. `masks` has a row for each class, with 1 for each feature that it keeps.

        `sigma` is the noise on the copy of an image from which its class is guessed.
        """
        super().__init__()
        self.model = model
        self.masks = nn.Buffer(masks)
        self.sigma = sigma

    def forward(self, images: Tensor, sharpness: float = 100) -> Tensor:
        """IG-Defense: guesses each image's class from a noisy copy, and classifies it on that class's top features.

        The guess is a softmax of `sharpness` times the logits: almost one-hot, but differentiable.
        """
        noisy = images + self.sigma * torch.randn_like(images)
        guess = (sharpness * self.model(noisy)).softmax(1)
        masked_features = self.model.features(images) * (guess @ self.masks)
        logits: Tensor = self.model.head(masked_features)
        return logits


def _activity_by_class(train: Train, weight: Tensor) -> Tensor:
    """How strongly each feature fires on each class's training images, by which IG-Defense ranks the features.

    It is the sum of absolute values, shaped like the last layer's `weight`. The paper takes means, which rank a class's
    features in the same order.
    """
    classes = len(weight)
    activity = torch.zeros_like(weight, dtype=torch.float64)
    start = 0
    for features in train.feature_batches():
        labels = train.labels[start : start + len(features)].to(weight.device)
        activity += F.one_hot(labels, classes).double().T @ features.abs().double()
        start += len(features)
    return activity
