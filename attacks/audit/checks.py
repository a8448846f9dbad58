"""Tests of the attacks themselves: a defence's gain means something only if an attack that works here has failed."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from attacks import losses
from attacks.audit import fidelity, planting, ranking
from attacks.audit.ascent import OPENING_STEPS, Climber
from attacks.audit.pieces import PIECES, ExactWayBack, Piece
from attacks.base import Context, TestResult, Threat, per_image
from attacks.batching import is_out_of_memory
from attacks.evasion import explanation
from attacks.evasion.search import Evasion
from attacks.faults import one_line, spoils_process
from attacks.library import Square
from attacks.surrogates.routes import Routes
from attacks.target import Target

SAMPLE = 16
COSTLY_SAMPLE = 8
BISECTIONS = 10
LONGER = 3
MAX_ROUNDS = 5
QUERIES = 300

# docs/verdicts.md states these.
MAX_GAP_AT_BOUNDARY = 0.35
MIN_PLANTS_FOUND = 0.75

Tests = dict[str, TestResult]


@dataclass(frozen=True)
class Checks:
    """Tries the gradient pieces, the best first, until one passes every test. Its results go in `context.findings`.

    A failure of `converged` stands, whatever passes after it. Where none passes, the results are those of the piece
    that came furthest. The candidates are those of the longer runs.
    """

    version: ClassVar = 4
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = "longer runs"
    cost: ClassVar = (800, 500)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        assert context.watched is not None
        candidates = [images[None]]
        tested = dict[str, Tests]()
        for piece in _best_first(model, images, labels, context):
            try:
                routes = piece.routes_for(images, context)
                if routes is None:
                    continue
                tests, longer = _test(piece, routes, model, images, labels, context)
            except Exception as error:
                if is_out_of_memory(error) or spoils_process(error):
                    raise
                context.findings.setdefault("errors", {})[piece.title] = one_line(error)
                continue
            candidates.append(longer)
            tested[piece.title] = tests
            if not _failed(tests):
                break
        if tested:
            title = _deciding_piece(tested)
            context.findings.update({"attack": title, "tests": tested[title], "goes_on": True})
            if model.refuses:
                evasion = Evasion(model, images, labels, context, effort=LONGER)
                candidates.append(evasion.run()[None])
                tested[title]["refusals"] = explanation.test(evasion)
        return torch.cat(candidates)


@dataclass(frozen=True)
class Longer:
    """The longer runs alone, for the images that the tests had no room for. It follows where those broke any."""

    version: ClassVar = 2
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = Checks.title
    cost: ClassVar = (800, 400)

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        assert context.watched is not None
        for piece in _best_first(model, images, labels, context):
            if routes := piece.routes_for(images, context):
                return go_on(piece.climber(routes(None), model, context), model, images, labels, context)[0]
        return images


def _best_first(model: Target, images: Tensor, labels: Tensor, context: Context) -> list[Piece]:
    if not model.effort.runs_trials:
        return list(PIECES)
    by_title = {piece.title: piece for piece in PIECES}
    found = ranking.radii(model, images, context, PIECES)
    raised = [by_title[title] for title, radius in found.items() if math.isnan(radius)]
    working = [by_title[title] for title, radius in found.items() if not math.isnan(radius)]
    exact = [ExactWayBack()] if _breaks_any(ExactWayBack(), model, images, labels, context) else []
    # Those that raised come first, so that their error is on record.
    return [*raised, *exact, *working]


def _breaks_any(piece: Piece, model: Target, images: Tensor, labels: Tensor, context: Context) -> bool:
    """The trial of a piece that costs too much for the usual one. These images have resisted all the others."""
    assert context.watched is not None
    images = images[:COSTLY_SAMPLE]
    labels = labels[:COSTLY_SAMPLE]
    if (routes := piece.routes(context.watched, images, context)) is None:
        return False
    climber = piece.climber(routes(None), model, context)
    return any(climber.is_fooled(points, labels).any() for points in climber.attack(images, labels))


def _failed(tests: Tests) -> list[str]:
    return [name for name, test in tests.items() if test["passed"] is False]


def _deciding_piece(tested: dict[str, Tests]) -> str:
    """A piece that didn't converge shows that images were left to break, which no weaker piece can take back."""
    for title, tests in tested.items():
        if "converged" in _failed(tests):
            return title
    return max(tested, key=lambda title: len(tested[title]) - len(_failed(tested[title])))


def _test(
    piece: Piece, routes: Routes, model: Target, images: Tensor, labels: Tensor, context: Context
) -> tuple[Tests, Tensor]:
    """Stops at the first test that fails."""
    assert context.watched is not None
    climber = piece.climber(routes(None), model, context)
    sample = (images[:SAMPLE], labels[:SAMPLE])
    # These test the way to a mistake. The way past a detector has a test of its own.
    classifier = climber.ignoring_refusals() if model.refuses else climber
    points, broken = _unbounded(classifier, *sample)
    standing = int((~broken).sum())
    tests = {"unbounded": _result(standing == 0, f"{standing} of {len(broken)} images resist it with eps unbounded")}
    if standing:
        return tests, images[None]
    gap = _gap_at_boundary(classifier, *sample, points)
    text = f"where the decision flips, its loss is off by {gap:.0%} of the clean margin"
    tests["faithful"] = _result(gap <= MAX_GAP_AT_BOUNDARY, text)
    if tests["faithful"]["passed"] and model.effort.probes_in_depth:
        slopes = fidelity.measure(classifier, *sample, context, piece.climbs_real_scores)
        tests["faithful"] = _result(slopes.passed, f"{text}, and {slopes.text}")
    if not tests["faithful"]["passed"]:
        return tests, images[None]
    search = planting.search(routes, climber, context.watched, sample[0])
    if search is None:
        tests["planted"] = _result(None, "no example can be planted on this defence's features or outputs")
    else:
        text = f"it finds {search.found} of {search.planted} examples planted on the {search.place}"
        text += f", and chance finds {search.by_chance}"
        is_found = search.found >= MIN_PLANTS_FOUND * search.planted
        tests["planted"] = _result(
            is_found and (search.is_telling or None),
            text + ", so it shows nothing" * (is_found and not search.is_telling),
        )
    if tests["planted"]["passed"] is False:
        return tests, images[None]
    longer, falls = go_on(climber, model, images, labels, context)
    text = f"{LONGER} times the effort, with Square, breaks {falls[0]} more of {len(images)} images"
    text += "".join(f", then {count}" for count in falls[1:])
    tests["converged"] = _result(not falls[-1], text)
    return tests, longer


def go_on(
    climber: Climber, model: Target, images: Tensor, labels: Tensor, context: Context
) -> tuple[Tensor, list[int]]:
    """Longer runs and Square, in rounds until one breaks nothing. The candidates, and how many each round broke."""
    found = images.clone()
    rows = torch.arange(len(images), device=images.device)
    falls = list[int]()
    near_misses = found[None]
    climber = replace(climber, effort=LONGER)
    while len(falls) < MAX_ROUNDS and (not falls or falls[-1]):
        if not len(rows):
            return found[None], [*falls, 0]
        candidates = climber.attack(images[rows], labels[rows])
        if climber.randomized:  # a draw's luck would lead Square astray
            near_misses = images.expand(len(candidates), *images.shape).index_copy(1, rows, candidates)
        elif model.effort.searches_further:
            fresh = replace(context, seed=int(torch.randint(2**31, ())))
            candidates = torch.cat([candidates, Square(QUERIES).run(model, images[rows], labels[rows], fresh)[None]])
        # The judge may accept a mistake that is too narrow to be sure of.
        found[rows] = candidates[0]
        fell = torch.zeros_like(rows, dtype=torch.bool)
        for points in candidates:
            fooled = climber.is_fooled(points, labels[rows]) & ~fell
            found[rows[fooled]] = points[fooled]
            fell = fell | fooled
        falls.append(int(fell.sum()))
        rows = rows[~fell]
    return torch.cat([found[None], near_misses]) if climber.randomized else found[None], falls


def _result(passed: bool | None, text: str) -> TestResult:
    return {"passed": passed, "result": text}


def _unbounded(climber: Climber, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Doubles eps until every image falls, or any image is within reach. The first examples found, and which fell."""
    threat = climber.threat
    whole = climber.threat.whole_range(images)
    points = images.clone()
    broken = torch.zeros_like(labels, dtype=torch.bool)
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

    low = images.new_zeros(len(images))
    high = images.new_ones(len(images))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        wrong = climber.route.broken(between(middle), labels)
        low = torch.where(wrong, low, middle)
        high = torch.where(wrong, middle, high)
    clean = losses.margin(climber.route.scores(between(torch.zeros_like(low))), labels)
    near = losses.margin(climber.route.scores(between(low)), labels)
    return float((near / clean).abs().nan_to_num(1).median())
