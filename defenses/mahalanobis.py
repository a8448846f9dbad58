"""Lee et al. (NeurIPS 2018), on the last layer alone, with no step on the input."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, UnsuitedError
from defenses.detector import Detecting, fit_threshold, held_out, require_rate

HELD_OUT_SHARE = 0.2
# As a share of the mean variance, so that a unit that never fired in training still counts, but not without limit.
RIDGE = 1e-4


@dataclass(frozen=True)
class Mahalanobis:
    """Refuses an input whose features are far from every class's mean, under one covariance."""

    rate: float = 0.05

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        require_rate(self.rate)

    def fit(self, model: Model, train: Train) -> State:
        rows = held_out(train, HELD_OUT_SHARE)
        members = torch.ones(len(train.labels), dtype=torch.bool).index_fill(0, rows, False)
        if members.sum() <= len(train.labels.unique()):
            raise UnsuitedError("it needs more training images than classes")
        means, covariance = _class_statistics(train, members, model.head.out_features)
        variances, directions = torch.linalg.eigh(covariance)
        whitening = directions * (variances.clamp_min(0) + RIDGE * variances.mean()).clamp_min(1e-30).rsqrt()
        state = {"centres": (means @ whitening).float(), "whitening": whitening.float()}
        return state | {"threshold": fit_threshold(model, partial(_distance, state), train, rows, self.rate)}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return Detecting(model, partial(_distance, state), state["threshold"])


def _class_statistics(train: Train, members: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The mean of each class that has images, and the covariance about those means."""
    sums: Tensor | float = 0
    products: Tensor | float = 0
    start = 0
    for part in train.feature_batches():
        kept = members[start : start + len(part)]
        labels = train.labels[start : start + len(part)]
        features = part[kept.to(part.device)].double()
        start = start + len(part)
        sums = sums + F.one_hot(labels[kept], classes).to(features).T @ features
        products = products + features.T @ features
    assert isinstance(sums, Tensor)
    counts = torch.bincount(train.labels[members], minlength=classes).to(sums)
    sums = sums[counts > 0]
    counts = counts[counts > 0, None]
    return sums / counts, (products - sums.T @ (sums / counts)) / counts.sum()


def _distance(state: State, model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    features = model.features(images)
    distances = torch.cdist(
        features @ state["whitening"], state["centres"], compute_mode="donot_use_mm_for_euclid_dist"
    )
    return model.head(features), distances.amin(1)
