"""A random defence's expected accuracy: the chance that one prediction is right.

Each image has two sets of fixed draws, which no attack sees. On the first, one candidate is chosen for it over all
attacks. On the second, that candidate is scored. So more attacks bring no more luck.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from attacks import losses
from attacks.base import Threat
from bench.evaluation.judge import Assessment, Judge, offered_deltas, perturbed
from bench.store.cell_folder import Ints
from reports.constants import Mask

# The number of the first draw on which candidates are chosen. The scoring draws start at 0.
_FIRST_CHOOSING_DRAW = 1000


class Trial(NamedTuple):
    """How some points fared in the draws on which candidates are chosen."""

    predictions: Tensor
    """The label where over half of the draws are right, and else the commonest mistake."""
    merits: Tensor
    """Minus the number of right draws, with a fraction that breaks ties by the mean margin. Higher harms more."""


def try_out(judge: Judge, points: Tensor, labels: Tensor, indices: Tensor, attacked: bool) -> Trial:
    """Classifies `points` in the choosing draws of the test images `indices`, to rank them as candidates.

    `attacked` says that the points are an attack's. A detector's refusal of such a point is a right answer.
    """
    numbers = range(_FIRST_CHOOSING_DRAW, _FIRST_CHOOSING_DRAW + judge.choosing_draws)
    draws = [judge.logits(points, indices, number) for number in numbers]
    predictions, votes = judge.tally(draws, labels, attacked)
    margins = torch.stack([losses.margin(judge.model.scores(logits), labels) for logits in draws])
    # It lies within 0.4 of zero, so it never outweighs a draw.
    tie_breaker = margins.double().nan_to_num(0, 0, 0).mean(0).atan() / 4
    return Trial(predictions, tie_breaker - votes)


def right_draws(judge: Judge, points: Tensor, labels: Tensor, indices: Tensor, attacked: bool) -> Tensor:
    """In how many of its scoring draws each point is classified correctly. The arguments are those of `try_out`."""
    _, votes = judge.tally(judge.logits_of_draws(points, indices), labels, attacked)
    return votes


def assess(
    judge: Judge, candidates: Tensor, images: Tensor, labels: Tensor, threat: Threat, indices: Tensor, to_beat: Tensor
) -> Assessment:
    """Chooses each image's most harmful candidate, and scores it if it beats the image's best point so far.

    Args:
        judge: Classifies the points.
        candidates: One batch shaped like `images`, or a stack of such batches. Any outside `threat` is ignored.
        images: The clean images.
        labels: Their labels.
        threat: What the attacker may do to an image.
        indices: The images' indices in the test set.
        to_beat: The merit of each image's best point so far, which may be the clean image.
    """
    offered, rejected = offered_deltas(candidates, images, threat)
    merits = to_beat.clone()
    predictions = labels.clone()
    chosen_deltas = torch.zeros_like(images)
    for deltas in offered:
        rows = deltas.flatten(1).any(1).nonzero().flatten()
        if not len(rows):
            continue
        trial = try_out(judge, perturbed(images[rows], deltas[rows]), labels[rows], indices[rows.cpu()], attacked=True)
        is_better = trial.merits > merits[rows]
        rows = rows[is_better]
        merits[rows] = trial.merits[is_better]
        predictions[rows] = trial.predictions[is_better]
        chosen_deltas[rows] = deltas[rows]

    is_chosen = merits > to_beat
    votes = torch.zeros_like(labels)
    if is_chosen.any():
        points = perturbed(images[is_chosen], chosen_deltas[is_chosen])
        votes[is_chosen] = right_draws(judge, points, labels[is_chosen], indices[is_chosen.cpu()], attacked=True)
    admitted = int(offered.flatten(2).any(2).sum())
    return Assessment(is_chosen, predictions, chosen_deltas, rejected, admitted, votes, merits)


def disagreements(
    recorded: Ints, replayed: Ints, draws: int, *, min_repeated: float = 0.8, false_alarms: float = 1e-5
) -> Mask:
    """Which images' `recorded` counts of right draws are refuted by those of a replay, each out of `draws`.

    Where the replay has repeated the same draws, only rounding may change a count, and by one. Other hardware, or noise
    that ignores the seed, gives new draws. Then a count may differ by chance, and so may the total.

    Args:
        recorded: Each image's stored count.
        replayed: Its count today.
        draws: The draws in each count.
        min_repeated: The draws count as the same if this share of the images whose answers vary have equal counts.
        false_alarms: How often chance may refute sound results.
    """
    differences = replayed - recorded
    totals = replayed + recorded
    varies = (totals > 0) & (totals < 2 * draws)
    # With fewer images whose answers vary, their counts could be equal by chance.
    if varies.sum() >= 20 and (differences[varies] == 0).mean() >= min_repeated:
        return np.asarray(np.abs(differences) > 1)
    is_refuted = falls_short(np.maximum(recorded, replayed), np.minimum(recorded, replayed), draws, false_alarms)
    variances = _variances(totals, draws)
    # The images of a batch may share their noise, so the total's deviation can be as large as the sum of theirs.
    shared_deviation = min(np.sqrt(variances).sum(), np.sqrt(draws * variances.sum()))
    if abs(differences.sum()) > -special.ndtri(false_alarms / 2) * shared_deviation + 1:
        is_refuted |= differences * differences.sum() > 0
    return np.asarray(is_refuted)


def falls_short(claimed: NDArray[Any], found: NDArray[Any], draws: int, false_alarms: float = 1e-5) -> Mask:
    """Which images were `found` right in fewer of the `draws` than was `claimed`, by more than chance explains."""
    deviations = np.sqrt(_variances(claimed + found, draws))
    return np.asarray(claimed - found > -special.ndtri(false_alarms / 2 / max(1, len(found))) * deviations + 1)


def _variances(totals: NDArray[Any], draws: int) -> NDArray[np.float64]:
    """The variance of the difference between two counts out of `draws` each, as chance splits their total."""
    return np.asarray(totals * (2 * draws - totals) / (2 * draws - 1))
