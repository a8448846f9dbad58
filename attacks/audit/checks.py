"""Tests of the attacks themselves: a defence's gain means something only if an attack that works here has failed."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.audit import planting
from attacks.audit.ascent import OPENING_STEPS, Climber
from attacks.audit.pieces import Ascent, Inner, LocalWayBack, Piece, Routes, Smooth, Supplied, UncutAscent, WayBack
from attacks.base import Context, TestResult, Threat, per_image
from attacks.batching import is_out_of_memory
from attacks.target import Target

# Those that fit this defence most closely come first, as the first to pass is also the one that runs for longer.
PIECES = (LocalWayBack(), WayBack(), Supplied(), UncutAscent(), Ascent(), Inner(), Smooth())
SAMPLE = 16
BISECTIONS = 10
LONGER = 3

# docs/verdicts.md states these.
MAX_GAP_AT_BOUNDARY = 0.35
MIN_PLANTS_FOUND = 0.75
MAX_LATE_BREAKS = 0.05


@dataclass(frozen=True)
class Checks:
    """Tries the gradient pieces in turn until one passes every test, and puts its results in `context.findings`.

    If none passes, they are those of the piece that came furthest. The candidates are those of the longer run.
    """

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = "longer runs"
    cost: ClassVar = (800, 500)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        assert context.watched is not None
        candidates, furthest = [images[None]], -1
        for piece in PIECES:
            try:
                routes = piece.routes(context.watched, images, context)
                if routes is None:
                    continue
                tests, longer = _test(piece, routes, model, images, labels, context)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                continue  # a route that this defence doesn't allow
            candidates.append(longer)
            passed = sum(test["passed"] is not False for test in tests.values())
            if passed > furthest:
                furthest = passed
                context.findings.update({"attack": piece.title, "tests": tests})
            if all(test["passed"] is not False for test in tests.values()):
                break
        return torch.cat(candidates)


def _test(
    piece: Piece, routes: Routes, model: Target, images: Tensor, labels: Tensor, context: Context
) -> tuple[dict[str, TestResult], Tensor]:
    """Stops at the first test that fails."""
    assert context.watched is not None
    climber, sample = piece.climber(routes(None), model, context), (images[:SAMPLE], labels[:SAMPLE])
    points, broken = _unbounded(climber, *sample)
    standing = int((~broken).sum())
    tests = {"unbounded": _outcome(standing == 0, f"{standing} of {len(broken)} images resist it with eps unbounded")}
    if standing:
        return tests, images[None]
    gap = _gap_at_boundary(climber, *sample, points)
    tests["faithful"] = _outcome(
        gap <= MAX_GAP_AT_BOUNDARY, f"where the decision flips, its loss is off by {gap:.0%} of the clean margin"
    )
    if gap > MAX_GAP_AT_BOUNDARY:
        return tests, images[None]
    search = planting.search(routes, climber, context.watched, sample[0])
    if search is None:
        tests["planted"] = _outcome(None, "no example can be planted on this defence's features or outputs")
    else:
        text = f"it finds {search.found} of {search.planted} examples planted on the {search.place}"
        text += f", and chance finds {search.by_chance}"
        tests["planted"] = _outcome(search.found >= MIN_PLANTS_FOUND * search.planted, text)
    if tests["planted"]["passed"] is False:
        return tests, images[None]
    longer = replace(climber, effort=LONGER).attack(images, labels)
    late = int(
        torch.stack([climber.route.fooled(climber.logits(climber.route(each)), labels) for each in longer]).any(0).sum()
    )
    text = f"{LONGER} times the effort breaks {late} more of {len(images)} images"
    tests["converged"] = _outcome(late <= max(1, MAX_LATE_BREAKS * len(images)), text)
    return tests, longer


def _outcome(passed: bool | None, text: str) -> TestResult:
    return {"passed": passed, "result": text}


def _unbounded(climber: Climber, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Doubles eps until every image falls, or any image is within reach. The first examples found, and which fell."""
    threat, whole = climber.threat, float(climber.threat.geometry.length(torch.ones_like(images[:1])))
    points, broken = images.clone(), torch.zeros_like(labels, dtype=torch.bool)
    while threat.eps < whole and len(rows := (~broken).nonzero()[:, 0]):
        threat = Threat(threat.norm, min(whole, max(2 * threat.eps, whole / 1000)))
        points[rows], _, broken[rows] = replace(climber, threat=threat).run(
            images[rows], images[rows], labels[rows], OPENING_STEPS, losses.margin, labels[rows]
        )
    return points, broken


def _gap_at_boundary(climber: Climber, images: Tensor, labels: Tensor, examples: Tensor) -> float:
    """The margin that the attack climbs should be zero where the defence changes its mind (after Pintor et al. 2022).

    It isn't for a decoy, or for a hard output with a smooth one added. Gives the median share of the clean margin.
    """

    def between(share: Tensor) -> Tensor:
        return climber.route(images + per_image(share, images) * (examples - images))

    low, high = images.new_zeros(len(images)), images.new_ones(len(images))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        wrong = climber.logits(between(middle)).argmax(1) != labels
        low, high = torch.where(wrong, low, middle), torch.where(wrong, middle, high)
    clean, near = (losses.margin(climber.scores(between(share)), labels) for share in (torch.zeros_like(low), low))
    return float((near / clean).abs().nan_to_num(1).median())
