"""Each attack on a detector, against the closed form of a linear model with a threshold on its margin."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from attacks.audit.checks import Checks
from attacks.base import Context, Threat
from attacks.evasion.refusal_check import check_refusals
from attacks.evasion.search import Evade, Evasion
from attacks.fast import Fast
from attacks.library import ApgdCe, ApgdTargeted, FabTargeted, Square
from attacks.pgd import Pgd
from bench.evaluation.judge import Judge
from tests import kinds_of_defense, models
from tests.helpers import defended_by
from tests.kinds_of_defense import Margin

IMAGES, LABELS = models.toy_data(60, 2)
EPS = {"Linf": 0.06, "L2": 0.2, "L1": 0.7}
GAP = 1.0


class ClosedForm(NamedTuple):
    accepted: torch.Tensor
    robust: torch.Tensor | None


def closed_form(norm, gap=GAP):
    """Which images are right and accepted when clean, and which of those have no accepted mistake within eps."""
    layer = models.linear(2)[1].requires_grad_(False)
    lead = layer(IMAGES.flatten(1)).diff()[:, 0] * (2 * LABELS - 1)
    accepted = lead > gap
    if norm == "L1":  # no pixel can move further than to the edge of [0, 1]
        return ClosedForm(accepted, None)
    reach = EPS[norm] * layer.weight.diff(dim=0).norm(1 if norm == "Linf" else 2)
    return ClosedForm(accepted, accepted & (lead - reach > -gap))


def attacked(attack, defense, norm):
    """The accepted images, the attack's candidates for them, and which of those images resist it."""
    defended = defended_by(defense, models.linear(2), IMAGES, LABELS)
    accepted = closed_form(norm).accepted
    images = IMAGES[accepted]
    labels = LABELS[accepted]
    threat = Threat(norm, EPS[norm])
    context = Context(threat, 0, 2, watched=defended.watched())
    points = attack.run(defended.target("direct"), images.clone(), labels, context)
    judged = Judge.of(defended).assess(points, images, labels, threat)
    return accepted, points, judged.predictions == labels


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize(
    ("attack", "form"),
    [
        *((attack, "score") for attack in (Fast(), ApgdCe(), ApgdTargeted(), Pgd(), Evade())),
        *((Fast(), form) for form in ("huge", "inf")),
        *((Evade(), form) for form in ("one-hot", "blank")),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
@pytest.mark.usefixtures("short_search")
def test_an_attack_leaves_exactly_the_images_of_the_closed_form(attack, form, norm):
    accepted, _, resisted = attacked(attack, Margin(GAP, form), norm)
    assert torch.equal(resisted, closed_form(norm).robust[accepted])


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_in_the_closed_form_the_detector_saves_some_images_but_not_all(norm):
    accepted, robust = closed_form(norm)
    assert robust.sum() > closed_form(norm, gap=0).robust.sum()
    assert robust.sum() < accepted.sum()


@pytest.mark.parametrize(
    ("attack", "norm", "must_break_some"),
    [
        (FabTargeted(), "Linf", False),
        (Square(60), "Linf", True),
        (Square(60), "L2", False),
        (ApgdCe(steps=10), "L1", True),
    ],
    ids=str,
)
def test_the_librarys_stages_return_no_refused_point(attack, norm, must_break_some):
    accepted, points, resisted = attacked(attack, Margin(GAP), norm)
    is_unchanged = (points == IMAGES[accepted]).flatten(1).all(1)
    assert torch.equal(is_unchanged, resisted)
    if must_break_some:
        assert not resisted.all()


def evasion_of(defense, network, eps=0.03):
    defended = defended_by(defense, network)
    images, labels = defended.model_and_data.batch(slice(40))
    correct = Judge.of(defended).predict(images, labels) == labels
    context = Context(Threat("Linf", eps), 0, 10, watched=defended.watched())
    return Evasion(defended.target("direct"), images[correct], labels[correct], context, step_factor=0.25), context


@pytest.mark.parametrize(
    ("defense", "passed", "words"),
    [
        (Margin(2.0), True, "its own score"),
        (Margin(2.0, "huge"), True, "a small margin"),
        (Margin(0.0), None, "refused none"),
        (kinds_of_defense.Secret(), False, ""),
    ],
    ids=["score", "hard", "never", "secret"],
)
def test_a_detector_is_vouched_for_only_if_the_attack_lowers_what_it_looks_at(defense, passed, words):
    evasion, _ = evasion_of(defense, models.fragile())
    evasion.try_losses(evasion.detector_losses[:2], evasion.threat)
    result = check_refusals(evasion)
    assert result["passed"] == passed, result
    assert words in result["result"], result


@pytest.mark.slow
def test_the_audits_other_tests_look_at_the_classifier_behind_the_detector():
    evasion, context = evasion_of(Margin(2.0), models.linear())
    evasion.run()
    context = replace(context, findings={})
    robust = ~evasion.is_broken
    Checks().run(evasion.model, evasion.images[robust], evasion.labels[robust], context)
    outcomes = {name: test["passed"] for name, test in context.findings["tests"].items()}
    assert outcomes == dict.fromkeys(["unbounded", "faithful", "planted", "converged", "refusals"], True)
