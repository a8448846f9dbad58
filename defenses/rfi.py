"""Robust Feature Inference (Singh et al., arXiv 2307.11672v1, Algorithm 1)."""

from collections.abc import Iterable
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
    return train.shared("spectrum", lambda: accumulated_spectrum(feature_batches(train)))


def feature_batches(train: Train) -> Iterable[Tensor]:
    # A caller's own `train` may offer only the whole.
    return train.feature_batches() if hasattr(train, "feature_batches") else [train.features]


def spectrum(features: Tensor) -> State:
    return accumulated_spectrum([features])


def accumulated_spectrum(parts: Iterable[Tensor]) -> State:
    """Eigenvalues, ascending, and eigenvectors of the uncentred covariance."""
    covariance = torch.zeros((), dtype=torch.float64)
    count = 0
    for batch in (batch for part in parts for batch in part.split(1024)):
        covariance = covariance + batch.double().T @ batch.double()
        count = count + len(batch)
    values, vectors = torch.linalg.eigh(covariance / count)
    return {"values": values, "vectors": vectors}


def project_head(weight: Tensor, spectrum: State, k: int) -> State:
    values = spectrum["values"]
    vectors = spectrum["vectors"]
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
