"""Defences with a `certify`, for the linear models of models.py."""

from dataclasses import dataclass

import torch

from defenses.base import with_head_weight
from defenses.smoothing import Smoothing


@dataclass(frozen=True)
class Exact:
    """A defence that ignores the image's bottom rows, and certifies `factor` times the true Linf radius."""

    factor: float = 1.0
    needs = frozenset({"head"})
    certified_norm = "Linf"

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        weight = model.head.weight.clone()
        weight[:, 24:] = 0
        defended = with_head_weight(model, weight)
        defended.head.bias = torch.nn.Parameter(-0.5 * weight.sum(1), requires_grad=False)
        return defended

    def certify(self, model, state, images):
        defended = self.wrap(model, state)
        logits = defended(images)
        weight = defended.head.weight
        top, classes = logits.max(1)
        margins = top[:, None] - logits
        # An Linf step of 1 closes a margin by the L1 distance between the two classes' weights.
        radii = margins / (weight[classes][:, None] - weight).abs().sum(2)
        return classes, self.factor * radii.nan_to_num(torch.inf).amin(1)


@dataclass(frozen=True)
class Boastful(Smoothing):
    """Randomised smoothing that claims twice the radius that it has proven."""

    def certify(self, model, state, images):
        classes, radii = super().certify(model, state, images)
        return classes, 2 * radii
