"""Tests whether an evasion climbs what the detector really looks at. If it doesn't, an expert might do better."""

import torch
from torch import Tensor

from attacks.base import TestResult, Threat
from attacks.evasion.search import Evasion
from attacks.evasion.suspicions import MARGIN, OWN, Suspicion, sum_of
from attacks.threats.criterion import REFUSED

SAMPLE = 16
FEWEST = 3
POINTS = 16
# docs/verdicts.md states these.
MIN_EXPLAINED = 0.98
MAX_SLOPE_ERROR = 0.5


def test(evasion: Evasion) -> TestResult:
    """On lines from a mistake that is refused to one that is accepted, at whatever eps that takes."""
    _lift_eps(evasion)
    if not evasion.was_refused.any():
        return {"passed": None, "result": "it refused none of the mistakes that were made"}
    rows = (evasion.was_refused & evasion.done).nonzero()[:SAMPLE, 0]
    if len(rows) < FEWEST:
        return {"passed": False, "result": f"only {len(rows)} refused mistake(s) got past it, with eps unbounded"}
    shares = torch.linspace(0, 1, POINTS).to(evasion.images).view(-1, 1, 1, 1, 1)
    lines = evasion.refused[rows].lerp(evasion.found[rows], shares)
    candidates = [each for each in evasion.suspicions if each.absolute]
    if OWN in candidates and (error := _slope_error(*_along(evasion, OWN, lines, rows), lines)) <= MAX_SLOPE_ERROR:
        return {"passed": True, "result": f"where it starts to refuse, its own score's gradient is off by {error:.0%}"}
    explained = {each.title: _explained(*_along(evasion, each, lines, rows)[:2]) for each in candidates if each != OWN}
    title = max(explained, key=lambda title: explained[title])
    text = f"of what the attack lowers, {title} predicts its refusals best, at {explained[title]:.0%} of points"
    return {"passed": explained[title] >= MIN_EXPLAINED, "result": text}


def _lift_eps(evasion: Evasion) -> None:
    threat = evasion.threat
    whole = threat.whole_range(evasion.images)
    while threat.eps < whole and not evasion.done.all() and (evasion.was_refused & evasion.done).sum() < SAMPLE:
        threat = Threat(threat.norm, min(whole, 2 * threat.eps))
        evasion.try_all([each for each in evasion.suspicions if each in (OWN, MARGIN) or each.guided], threat)


def _along(evasion: Evasion, suspicion: Suspicion, lines: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At each point: whether it is refused, the suspicion, and its gradient. All under one draw."""
    found = []
    for points in lines:
        with evasion.watched.seeded(0):
            leading = evasion.model.class_logits(points).nan_to_num().argmax(1)
        with evasion.watched.seeded(0):
            outputs, _, _, level, gradient = evasion.measure(suspicion, points, rows, leading)
        found.append((evasion.model.criterion.predictions(outputs) == REFUSED, level, gradient))
    refused, levels, gradients = map(torch.stack, zip(*found, strict=True))
    return refused, levels, gradients


def _explained(refused: Tensor, levels: Tensor) -> float:
    """The best threshold's accuracy, with the refused and the accepted points weighing the same."""
    refused = refused.flatten()[levels.flatten().argsort()].double()
    accepted = 1 - refused
    if not refused.any() or not accepted.any():
        return 0
    return float((accepted.cumsum(0) / accepted.sum() + 1 - refused.cumsum(0) / refused.sum()).max() / 2)


def _slope_error(refused: Tensor, levels: Tensor, gradients: Tensor, lines: Tensor) -> float:
    """Over the steps that change the answer: how far the gradient is from predicting the score's change."""
    crossing = refused[1:] != refused[:-1]
    slopes = ((gradients[1:] + gradients[:-1]) / 2)[crossing]
    moves = lines.diff(dim=0)[crossing]
    errors = (sum_of(slopes * moves) / levels.diff(dim=0)[crossing] - 1).abs().nan_to_num(1)
    return float(errors.median()) if len(errors) else 1
