"""Losses for an attack to raise. Each takes a batch of logits and its true labels, and gives one value an image."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """PGD's usual loss: each image's cross-entropy between its `logits` and its true class in `labels`."""
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's best wrong logit minus that of its true class in `labels`: positive once it is misclassified."""
    rivals = logits.scatter(1, labels[:, None], -torch.inf)
    return rivals.amax(1) - _label_logits(logits, labels)


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The loss that a targeted attack raises: each image's logit for a target class minus that for its label.

    `targets` holds one class for each image, or a row of them. The result has its shape.
    """
    gaps = logits - logits.gather(1, labels[:, None])
    return gaps.gather(1, targets.view(len(logits), -1)).view(targets.shape)


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """The difference of logits ratio (Croce and Hein, ICML 2020), which ignores the scale of the `logits`.

    It is the margin against the true class in `labels`, over the gap between the largest and the third largest logit.
    """
    ranked, order = logits.sort(dim=1)
    rival = torch.where(order[:, -1] == labels, ranked[:, -2], ranked[:, -1])
    return (rival - _label_logits(logits, labels)) / (ranked[:, -1] - ranked[:, -3] + 1e-12)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The targeted difference of logits ratio (Croce and Hein, ICML 2020). It needs four classes.

    It is the margin of each image's class in `targets` against that in `labels`, over the spread of the top `logits`.
    """
    ranked = logits.sort(dim=1).values
    return targeted_margin(logits, labels, targets) / (ranked[:, -1] - 0.5 * (ranked[:, -3] + ranked[:, -4]) + 1e-12)


def _label_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's logit for its true class, which the margin losses subtract from a wrong class's."""
    return logits.gather(1, labels[:, None])[:, 0]
