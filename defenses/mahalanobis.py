"""A detector by the Mahalanobis distance of the features from the nearest class."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.base import Model, State, Train, UnsuitedError
from defenses.detector import Detecting, fit_threshold, held_out_rows, require_rate


@dataclass(frozen=True)
class Mahalanobis:
    """Refuses an input whose features are far from every class's mean, under one covariance.

    This is the detector of Lee et al. (NeurIPS 2018), on the last layer alone, and with no step on the input.

    Args:
        rate: The share of held-out clean training images to refuse, which sets the threshold.
    """

    rate: float = 0.05

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}
    rejects: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's `rate`: the share of clean images that the Mahalanobis detector refuses."""
        require_rate(self.rate)

    def fit(self, model: Model, train: Train) -> State:
        """Fits the detector: the features' class means and covariance, and a threshold on the distance from them.

        The threshold refuses the share `rate` of held-out training images.
        """
        held_out = held_out_rows(train, share=0.2)
        is_fitted_on = torch.ones(len(train.labels), dtype=torch.bool).index_fill(0, held_out, False)
        # With one image for each class, there is no spread around the means to estimate.
        if is_fitted_on.sum() <= len(train.labels.unique()):
            raise UnsuitedError("it needs more training images than classes")
        means, covariance = _class_statistics(train, is_fitted_on, model.head.out_features)
        # After whitening, the Mahalanobis distance is the Euclidean one.
        whitening = whitening_matrix(covariance)
        state = {"centres": (means @ whitening).float(), "whitening": whitening.float()}
        threshold = fit_threshold(model, partial(_distance, state), train, held_out, self.rate)
        return state | {"threshold": threshold}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model with an extra output, which refuses inputs whose features are too far from every class."""
        return Detecting(model, partial(_distance, state), state["threshold"])


def whitening_matrix(covariance: Tensor, ridge: float = 1e-4) -> Tensor:
    """The matrix after which Euclidean distance is Mahalanobis distance under `covariance`.

    `ridge` times the mean variance is added to each variance, so that a unit that never fired in training still
    counts, but not without limit.
    """
    variances, directions = torch.linalg.eigh(covariance)
    regularised = variances.clamp_min(0) + ridge * variances.mean()
    whitening: Tensor = directions * regularised.clamp_min(1e-30).rsqrt()
    return whitening


def _class_statistics(train: Train, is_fitted_on: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """For the Mahalanobis detector: the mean features of each class that has images, and their pooled covariance.

    Only the training images that the mask `is_fitted_on` marks count. Their features are read a batch at a time.
    """
    class_sums = torch.zeros((), dtype=torch.float64)
    outer_products = torch.zeros((), dtype=torch.float64)
    start = 0
    for batch in train.feature_batches():
        stop = start + len(batch)
        is_used = is_fitted_on[start:stop]
        labels = train.labels[start:stop][is_used]
        features = batch[is_used.to(batch.device)].double()
        class_sums = class_sums + F.one_hot(labels, classes).to(features).T @ features
        outer_products = outer_products + features.T @ features
        start = stop
    counts = torch.bincount(train.labels[is_fitted_on], minlength=classes).to(class_sums)
    has_images = counts > 0
    class_sums = class_sums[has_images]
    counts = counts[has_images, None]
    means = class_sums / counts
    covariance = (outer_products - class_sums.T @ means) / counts.sum()
    return means, covariance


def _distance(state: State, model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and a detector score for each image: its features' Mahalanobis distance to the nearest class mean."""
    features = model.features(images)
    whitened = features @ state["whitening"]
    # `centres` are the whitened class means. cdist's faster mode, by a matrix product, is less exact.
    distances = torch.cdist(whitened, state["centres"], compute_mode="donot_use_mm_for_euclid_dist")
    return model.head(features), distances.amin(1)
