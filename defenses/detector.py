"""What the built-in detectors share: a score for each input, and a threshold that refuses a set share of clean ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from defenses.base import Model, Train

Score = Callable[[Model, Tensor], tuple[Tensor, Tensor]]
"""From a model and images to their logits and their detector scores. A higher score is more likely an attack."""


class Detecting(nn.Module):
    """A classifier that refuses an input whose detector `score` is above `threshold`."""

    def __init__(self, model: Model, score: Score, threshold: Tensor) -> None:
        """Turns `model` into a detector, which refuses an input whose `score` is above `threshold`.

        `score(model, images)` gives the logits, and how suspicious each image is.
        """
        super().__init__()
        self.model = model
        self.score = score
        self.threshold = threshold

    def forward(self, images: Tensor) -> Tensor:
        """The logits, and a last column, "refuse", which is the largest where the score exceeds the threshold."""
        logits, scores = self.score(self.model, images)
        refusal = logits.amax(1) + (scores - self.threshold)
        return torch.cat([logits, refusal[:, None]], 1)


def held_out_rows(train: Train, share: float = 1, at_most: int = 2000) -> Tensor:
    """The indices of the training images on which a detector's threshold is set: `share` of them, up to `at_most`.

    They are evenly spaced, as a split may be sorted by class.
    """
    size = len(train.labels)
    count = max(1, min(at_most, int(share * size)))
    return torch.linspace(0, size - 1, count).round().long()


@torch.no_grad()
def fit_threshold(model: Model, score: Score, train: Train, rows: Tensor, rate: float, batch_size: int = 100) -> Tensor:
    """The threshold on a detector's `score` that refuses the share `rate` of the training images at `rows`.

    Those images are clean, so `rate` is the detector's false alarm rate. `score` gives logits and suspicion scores.
    """
    scores = []
    for batch_rows in rows.split(batch_size):
        _, batch_scores = score(model, train.images_at(batch_rows))
        scores.append(batch_scores)
    return threshold_for(torch.cat(scores), rate)


def threshold_for(scores: Tensor, rate: float) -> Tensor:
    """The threshold above which the share `rate` of a detector's `scores` lie.

    It is halfway between two neighbouring scores, so that rounding refuses neither more images nor fewer.
    """
    descending = scores.sort(descending=True).values
    # With a value beyond each end, rates of 0 and 1 have two neighbours as well. The upper one is only just beyond, so
    # that a rate of 0 still refuses what scores clearly above all of these.
    above_all = descending[:1] + 1e-4 * descending[:1].abs()
    below_all = descending[-1:] - 1
    padded = torch.cat([above_all, descending, below_all])
    refused = round(rate * len(scores))
    return padded[refused : refused + 2].mean()


def require_rate(rate: float) -> None:
    """Raises a ValueError unless `rate` can be a detector's share of clean images to refuse."""
    if not 0 <= rate < 1:
        raise ValueError("rate is the share of clean images to refuse, from 0 to below 1, such as 0.05")
