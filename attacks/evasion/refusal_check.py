"""The test `refusals`: whether `evade` lowers what the detector really looks at. If not, an expert might do better."""

from typing import NamedTuple

import torch
from torch import Tensor

from attacks.base import TestResult, Threat
from attacks.evasion.detector_losses import BASIC_LOSSES, OWN_SCORE, SMALL_MARGIN, DetectorLoss
from attacks.evasion.search import Evasion
from attacks.threats.criterion import REFUSED


class _AlongLines(NamedTuple):
    """What was measured at points on lines, one line for each image. Each shape begins with (points, images)."""

    is_refused: Tensor
    losses: Tensor
    gradients: Tensor


def check_refusals(
    evasion: Evasion,
    max_lines: int = 16,
    min_lines: int = 3,
    points_per_line: int = 16,
    max_slope_error: float = 0.5,
    min_accuracy: float = 0.98,
) -> TestResult:
    """Tests whether the attack on a detector lowers what that really looks at. If not, its failure proves little.

    A mistake is a perturbed image that gets a wrong class. The test walks along lines from a mistake that the detector
    refuses to one of the same image that it accepts. It passes if the gradient of the detector's score for refusing
    matches that score's real change, or if a threshold on the margin predicts the refusals.
    docs/audit-limits.md states the thresholds.

    Args:
        evasion: The finished attack on the detector. It is run further here, at whatever eps it takes to get enough
            mistakes accepted.
        max_lines: The most lines to walk along, one for each image.
        min_lines: With fewer images that have both kinds of mistake, the test fails.
        points_per_line: How many points are measured on each line.
        max_slope_error: The largest relative error that the gradient of the detector's own score may have.
        min_accuracy: The least balanced accuracy with which a threshold on the margin must predict the refusals.
    """
    _evade_with_growing_eps(evasion, max_lines)
    if not evasion.was_refused.any():
        return TestResult(passed=None, result="it refused none of the mistakes that were made")
    rows = (evasion.was_refused & evasion.is_broken).nonzero()[:max_lines, 0]
    if len(rows) < min_lines:
        return TestResult(passed=False, result=f"only {len(rows)} refused mistake(s) got past it, with eps unbounded")
    shares = torch.linspace(0, 1, points_per_line).to(evasion.images).view(-1, 1, 1, 1, 1)
    lines = evasion.refused[rows].lerp(evasion.accepted[rows], shares)

    if OWN_SCORE in evasion.detector_losses:
        error = _slope_error(_measure_along(evasion, OWN_SCORE, lines, rows), lines)
        if error <= max_slope_error:
            text = f"where it starts to refuse, its own score's gradient is off by {error:.0%}"
            return TestResult(passed=True, result=text)

    accuracy = _best_threshold_accuracy(_measure_along(evasion, SMALL_MARGIN, lines, rows))
    text = f"{SMALL_MARGIN.title} predicts its refusals at {accuracy:.0%} of points"
    return TestResult(passed=accuracy >= min_accuracy, result=text)


def _evade_with_growing_eps(evasion: Evasion, wanted: int) -> None:
    """Attacks a detector at twice the eps each time, until `wanted` images have both a refused and an accepted mistake.

    A mistake is a perturbed image that gets a wrong class, and an accepted one breaks its image. Each pair straddles
    the detector's threshold, so `check_refusals` can test between them which loss predicts a refusal. This also stops
    when every image is broken, or the ball holds every possible image.
    """
    threat = evasion.threat
    whole_range = threat.whole_range(evasion.images)
    # Of the attack's guesses at what the detector looks at, only these are lowered: its score for refusing and the
    # logit margin (`BASIC_LOSSES`), and the distances from clean images' features (`needs_guide`).
    detector_losses = [loss for loss in evasion.detector_losses if loss in BASIC_LOSSES or loss.needs_guide]
    while threat.eps < whole_range and not evasion.is_broken.all():
        if (evasion.was_refused & evasion.is_broken).sum() >= wanted:
            return
        threat = Threat(threat.norm, min(whole_range, 2 * threat.eps))
        evasion.try_losses(detector_losses, threat)


def _measure_along(evasion: Evasion, loss: DetectorLoss, lines: Tensor, rows: Tensor) -> _AlongLines:
    """At each point of `lines`: whether the detector refuses it, and `loss` with its gradient.

    This shows whether `loss`, which the attack `evasion` lowers, is what the detector looks at. `lines` has the shape
    (points, images, ...). For each of the images `rows`, it runs from a misclassified point that is refused to one that
    is accepted. The loss targets each point's predicted class. `seeded` gives a random defence one draw at all points.
    """
    is_refused = []
    losses = []
    gradients = []
    for points in lines:
        with evasion.watched.seeded(0):
            leading_classes = evasion.model.class_logits(points).nan_to_num().argmax(1)
        with evasion.watched.seeded(0):
            measured = evasion.gradients_at(loss, points, rows, leading_classes)
        is_refused.append(evasion.model.criterion.predictions(measured.outputs) == REFUSED)
        losses.append(measured.detector_loss)
        gradients.append(measured.detector_gradient)
    return _AlongLines(torch.stack(is_refused), torch.stack(losses), torch.stack(gradients))


def _best_threshold_accuracy(along: _AlongLines) -> float:
    """The balanced accuracy with which the best threshold on an attack's loss predicts which points a detector refuses.

    Near 1, that loss is what the detector looks at. It is 0 unless there are both refused and accepted points.
    """
    by_rising_loss = along.losses.flatten().argsort()
    refused = along.is_refused.flatten()[by_rising_loss].double()
    accepted = 1 - refused
    if not refused.any() or not accepted.any():
        return 0
    # The shares of each kind that lie at or below each possible threshold.
    accepted_below = accepted.cumsum(0) / accepted.sum()
    refused_below = refused.cumsum(0) / refused.sum()
    # The threshold refuses what lies above it, so this is the mean of its two rates of being right.
    return float((accepted_below + 1 - refused_below).max() / 2)


def _slope_error(along: _AlongLines, lines: Tensor) -> float:
    """The median relative error with which the gradient of a detector's score predicts its change along `lines`.

    A large one means that the gradient misleads the attack. Only the steps over which the detector changes its answer
    count. With none, the error is 1.
    """
    is_crossing = along.is_refused[1:] != along.is_refused[:-1]
    # The trapezoid rule: a step's change is predicted from the mean of the gradients at its two ends.
    mean_gradients = ((along.gradients[1:] + along.gradients[:-1]) / 2)[is_crossing]
    predicted = (mean_gradients * lines.diff(dim=0)[is_crossing]).flatten(1).sum(1)
    real = along.losses.diff(dim=0)[is_crossing]
    errors = (predicted / real - 1).abs().nan_to_num(1)
    return float(errors.median()) if len(errors) else 1
