"""Robust Feature Inference (RFI), and the eigendecomposition that its variants share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive, with_head_weight


@dataclass(frozen=True)
class Rfi:
    """RFI: projects the last layer on each class's top k eigenvectors (default: the number of classes).

    This is Robust Feature Inference (Singh et al., arXiv 2307.11672v1, Algorithm 1). The eigenvectors are those of the
    training features' covariance. The result is an ordinary linear layer, so a prediction costs nothing extra.

    Args:
        k: The number of eigenvectors that each class chooses. The union of their choices is kept.
    """

    k: int | None = None

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def __post_init__(self) -> None:
        """Checks the user's `k`: how many eigenvectors of the features Robust Feature Inference keeps for a class."""
        require_positive(k=self.k)

    def fit(self, model: Model, train: Train) -> State:
        """Robust Feature Inference: projects the last layer's weights on the most robust directions of its input.

        Those are the k eigenvectors of the training features' covariance that score highest for each class.
        """
        k = model.head.out_features if self.k is None else self.k
        return project_head(model.head.weight, training_spectrum(train), k)

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, whose last layer has the weights that `fit` projected on robust features."""
        return with_head_weight(model, state["weight"])


def training_spectrum(train: Train) -> State:
    """The eigendecomposition of the training features' covariance, on which Robust Feature Inference is built.

    It is computed once, and shared by every k and variant of that defence.
    """
    return train.shared("spectrum", lambda: accumulated_spectrum(train.feature_batches()))


def accumulated_spectrum(feature_batches: Iterable[Tensor], rows_at_once: int = 1024) -> State:
    """The eigenvalues (`values`, ascending) and eigenvectors (`vectors`) of the features' uncentred covariance.

    Robust Feature Inference projects the last layer on some of these eigenvectors. The covariance is summed in float64,
    `rows_at_once` images at a time, so memory doesn't grow with their number.
    """
    outer_products = torch.zeros((), dtype=torch.float64)
    count = 0
    for batch in feature_batches:
        for features in batch.split(rows_at_once):
            outer_products = outer_products + features.double().T @ features.double()
            count += len(features)
    values, vectors = torch.linalg.eigh(outer_products / count)
    return {"values": values, "vectors": vectors}


def project_head(weight: Tensor, spectrum: State, k: int) -> State:
    """Robust Feature Inference's Algorithm 1: projects a last layer on the union of each class's k best eigenvectors.

    An eigenvector's robustness score for a class is its eigenvalue times its squared product with the class's weights.

    Args:
        weight: The last layer's weights, of shape (classes, width).
        spectrum: The `values` and `vectors` of the features' covariance.
        k: The number of eigenvectors that each class chooses.

    Returns:
        The projected `weight`, and for reports `k`, the `rank`, all `eigenvalues`, and a mask of those that are `kept`.
    """
    values = spectrum["values"]
    vectors = spectrum["vectors"]
    scores = values * (weight.double() @ vectors) ** 2
    chosen = scores.topk(min(k, len(values))).indices
    kept = torch.zeros_like(values, dtype=torch.bool)
    kept[chosen.flatten()] = True
    basis = vectors[:, kept]
    return {
        "weight": (weight.double() @ basis @ basis.T).float(),
        "k": torch.tensor(k),
        "rank": kept.sum(),
        "eigenvalues": values,
        "kept": kept,
    }
