"""Robust Feature Inference (Singh et al., arXiv 2307.11672v1, Algorithm 1)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive, with_head_weight


@dataclass(frozen=True)
class Rfi:
    """RFI: projects the last layer on each class's top k eigenvectors (default: the number of classes)."""

    k: int | None = None

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def __post_init__(self) -> None:
        require_positive(k=self.k)

    def fit(self, model: Model, train: Train) -> State:
        return project_head(model.head.weight, training_spectrum(train), self.k or model.head.out_features)

    def wrap(self, model: Model, state: State) -> nn.Module:
        return with_head_weight(model, state["weight"])


def training_spectrum(train: Train) -> State:
    """One eigendecomposition serves every k."""
    return train.shared("spectrum", lambda: spectrum(train.features))


def spectrum(features: Tensor) -> State:
    """Eigenvalues, ascending, and eigenvectors of the uncentred covariance."""
    covariance = features.new_zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    for batch in features.split(1024):
        covariance += batch.double().T @ batch.double()
    values, vectors = torch.linalg.eigh(covariance / len(features))
    return {"values": values, "vectors": vectors}


def project_head(weight: Tensor, spectrum: State, k: int) -> State:
    values, vectors = spectrum["values"], spectrum["vectors"]
    scores = values * (weight.double() @ vectors) ** 2
    kept = torch.zeros_like(values, dtype=torch.bool)
    kept[scores.topk(min(k, len(values))).indices.flatten()] = True
    basis = vectors[:, kept]
    return {
        "weight": (weight.double() @ basis @ basis.T).float(),
        "k": torch.tensor(k),
        "rank": kept.sum(),
        "eigenvalues": values,
        "kept": kept,
    }
