"""For an attacker who may send an image again: any wrong answer will do (after DiffHammer, NeurIPS 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context
from attacks.search.runs import climb, cosine
from attacks.target import Target

STEPS = 30
DRAWS = 8


@dataclass(frozen=True)
class Resend:
    """Raises the chance of a wrong answer, by following the draws that come nearest to one. For --tries."""

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "resubmission"
    gradients: ClassVar = "averaged"
    uses_hints: ClassVar = "always"
    cost: ClassVar = (2 * STEPS * DRAWS,) * 2

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        draws = DRAWS if model.draws > 1 else 1
        model.draws = 1
        return torch.stack(
            [_climb(model, images, labels, context, start, draws) for start in (images, context.hints[0])]
        )


def _climb(model: Target, images: Tensor, labels: Tensor, context: Context, points: Tensor, draws: int) -> Tensor:
    velocity = torch.zeros_like(images)
    margin = model.on_scores(losses.margin)
    for size in cosine(torch.linspace(0, 1, STEPS, device=images.device)):
        drawn = [model.gradient(points, margin, labels)[1:] for _ in range(draws)]
        margins, gradients = map(torch.stack, zip(*drawn, strict=True))
        # The slope of a smoothed count of wrong draws: one that is wrong already, or far from it, adds little.
        scaled = margins.nan_to_num() / margins.nan_to_num().std(0, correction=0).clamp_min(1e-12)
        weights = (-scaled.abs()).softmax(0)
        gradient = torch.einsum("di,di...->i...", weights, gradients)
        points = climb(context.threat, images, points, velocity, gradient, size)
    return points
