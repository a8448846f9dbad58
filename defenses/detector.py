"""What the built-in detectors share: a score for each input, and a threshold that refuses a set share of clean ones."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from defenses.base import Model, Train

Score = Callable[[Model, Tensor], tuple[Tensor, Tensor]]
"""The logits of some images, and how suspect each is."""
MAX_HELD_OUT = 2000
BATCH = 100


class Detecting(nn.Module):
    """The model's logits, and a last column that is the largest where the score is above the threshold."""

    def __init__(self, model: Model, score: Score, threshold: Tensor) -> None:
        super().__init__()
        self.model = model
        self.score = score
        self.threshold = threshold

    def forward(self, images: Tensor) -> Tensor:
        logits, suspicion = self.score(self.model, images)
        return torch.cat([logits, (logits.amax(1) + (suspicion - self.threshold))[:, None]], 1)


def held_out(train: Train, share: float = 1) -> Tensor:
    """The training images that set the threshold. They are evenly spaced, as a split may be sorted by class."""
    size = len(train.labels)
    return torch.linspace(0, size - 1, max(1, min(MAX_HELD_OUT, int(share * size)))).round().long()


@torch.no_grad()
def fit_threshold(model: Model, score: Score, train: Train, rows: Tensor, rate: float) -> Tensor:
    return threshold_for(torch.cat([score(model, train.images_at(part))[1] for part in rows.split(BATCH)]), rate)


def threshold_for(scores: Tensor, rate: float) -> Tensor:
    """Halfway between two scores, so that rounding refuses neither more nor fewer than `rate` of them."""
    ordered = scores.sort(descending=True).values
    ends = torch.cat([ordered[:1] + 1e-4 * ordered[:1].abs(), ordered, ordered[-1:] - 1])
    refused = round(rate * len(scores))
    return ends[refused : refused + 2].mean()


def require_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise ValueError("rate is the share of clean images to refuse, from 0 to below 1, such as 0.05")
