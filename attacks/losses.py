"""Per-image losses of the logits. An attack raises them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit minus the label's: positive once misclassified."""
    rivals = logits.scatter(1, labels[:, None], -torch.inf)
    return rivals.amax(1) - logits.gather(1, labels[:, None])[:, 0]


def targeted_margin(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """The target's logit minus the label's. `targets` holds one class per image, or a row of them."""
    gaps = logits - logits.gather(1, labels[:, None])
    return gaps.gather(1, targets.view(len(logits), -1)).view(targets.shape)


def dlr(logits: Tensor, labels: Tensor) -> Tensor:
    """AutoAttack's difference of logits ratio."""
    ranked, order = logits.sort(dim=1)
    rival = torch.where(order[:, -1] == labels, ranked[:, -2], ranked[:, -1])
    return (rival - logits.gather(1, labels[:, None])[:, 0]) / (ranked[:, -1] - ranked[:, -3] + 1e-12)


def targeted_dlr(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """AutoAttack's targeted difference of logits ratio. It needs four classes."""
    ranked = logits.sort(dim=1).values
    return targeted_margin(logits, labels, targets) / (ranked[:, -1] - 0.5 * (ranked[:, -3] + ranked[:, -4]) + 1e-12)
