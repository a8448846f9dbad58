"""For an attacker who may send an image again: any wrong answer will do (after DiffHammer, NeurIPS 2024)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Context, Threat
from attacks.pgd_loop import PgdRuns, cosine_schedule
from attacks.target import Target

# The PGD steps of each of the two runs.
STEPS = 30
# The evaluations of a random defence at each step.
DRAWS = 8


@dataclass(frozen=True)
class Resend:
    """Raises the chance of a wrong answer, by following the draws that come nearest to one. For --tries."""

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    added_for: ClassVar = "resubmission"
    gradients: ClassVar = "averaged"
    uses_hints: ClassVar = "always"
    cost: ClassVar = (2 * STEPS * DRAWS, 2 * STEPS * DRAWS)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Attacks a random defence for an attacker who may send an image many times, and needs just one wrong answer.

        Returns two batches of perturbed images: PGD on the error rate from the clean images, and from adversarial
        examples for the undefended model: the first batch of `context.hints`, which has the highest margin loss.
        """
        # A draw is one evaluation. Each step takes `DRAWS` of a random model, and one of any other.
        draws = DRAWS if model.draws > 1 else 1
        model.draws = 1  # the draws are weighted here, so the model mustn't average them
        starts = (images, context.hints[0])
        return torch.stack([_raise_error_rate(model, context.threat, images, labels, start, draws) for start in starts])


def _raise_error_rate(
    model: Target, threat: Threat, images: Tensor, labels: Tensor, start: Tensor, draws: int
) -> Tensor:
    """Runs PGD from `start` to make a random model err as often as possible, and returns the last points.

    Each step estimates the error rate's gradient from `draws` evaluations.
    """
    runs = PgdRuns(images, start)
    for size in cosine_schedule(STEPS, images.device):
        runs.step(threat, _error_rate_gradient(model, runs.points, labels, draws), size)
    return runs.points


def _error_rate_gradient(model: Target, points: Tensor, labels: Tensor, draws: int) -> Tensor:
    """The gradient of a smoothed count of wrong answers among `draws` evaluations of a random model.

    Each draw's margin gradient is weighted by how near that draw is to the decision boundary: one that is wrong
    already, or far from it, adds little.
    """
    loss = model.on_scores(losses.margin)
    _, margins_by_draw, gradients = zip(*(model.gradient(points, loss, labels) for _ in range(draws)), strict=True)
    margins = torch.stack(margins_by_draw).nan_to_num()
    # In units of each image's spread over the draws, so that the weights don't depend on the logits' scale.
    scaled = margins / margins.std(0, correction=0).clamp_min(1e-12)
    weights = (-scaled.abs()).softmax(0)
    return torch.einsum("di,di...->i...", weights, torch.stack(gradients))
