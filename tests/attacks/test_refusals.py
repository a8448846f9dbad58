"""Each attack on a detector, against the closed form of a linear model with a threshold on its margin."""

from dataclasses import replace

import pytest
import torch

from attacks.audit.checks import Checks
from attacks.base import Context, Threat
from attacks.evasion import explanation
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


def closed_form(norm, gap=GAP):
    layer = models.linear(2)[1].requires_grad_(False)
    lead = layer(IMAGES.flatten(1)).diff()[:, 0] * (2 * LABELS - 1)
    if norm == "L1":  # no pixel can move further than to the edge of [0, 1]
        return lead > gap, None
    reach = EPS[norm] * layer.weight.diff(dim=0).norm(1 if norm == "Linf" else 2)
    return lead > gap, (lead > gap) & (lead - reach > -gap)


def attacked(attack, defense, norm):
    """The accepted images, the attack's candidates for them, and which of those images it leaves."""
    defended = defended_by(defense, models.linear(2), IMAGES, LABELS)
    accepted = closed_form(norm)[0]
    images = IMAGES[accepted]
    labels = LABELS[accepted]
    threat = Threat(norm, EPS[norm])
    context = Context(threat, 0, 2, watched=defended.watched())
    points = attack.run(defended.target("direct"), images.clone(), labels, context)
    return accepted, points, Judge.of(defended).assess(points, images, labels, threat).predictions == labels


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
    accepted, _, left = attacked(attack, Margin(GAP, form), norm)
    kept = closed_form(norm)[1]
    assert torch.equal(left, kept[accepted])
    assert closed_form(norm, 0)[1].sum() < kept.sum() < accepted.sum()


@pytest.mark.parametrize(
    ("attack", "norm"),
    [(FabTargeted(), "Linf"), (Square(60), "Linf"), (Square(60), "L2"), (ApgdCe(steps=10), "L1")],
    ids=str,
)
def test_the_librarys_stages_return_no_refused_point(attack, norm):
    accepted, points, left = attacked(attack, Margin(GAP), norm)
    assert torch.equal((points == IMAGES[accepted]).flatten(1).all(1), left)
    assert isinstance(attack, FabTargeted) or norm == "L2" or not left.all()


def evasion_of(defense, network, eps=0.03):
    defended = defended_by(defense, network)
    images, labels = defended.model_and_data.batch(slice(40))
    right = Judge.of(defended).predict(images, labels) == labels
    context = Context(Threat("Linf", eps), 0, 10, watched=defended.watched())
    return Evasion(defended.target("direct"), images[right], labels[right], context, effort=0.25), context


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
def test_a_detector_is_vouched_for_only_if_the_attack_climbs_what_it_looks_at(defense, passed, words):
    evasion, _ = evasion_of(defense, models.fragile())
    evasion.try_all(evasion.suspicions[:2], evasion.threat)
    result = explanation.test(evasion)
    assert result["passed"] == passed, result
    assert words in result["result"], result


@pytest.mark.slow
def test_the_audits_other_tests_look_at_the_classifier_behind_the_detector():
    evasion, context = evasion_of(Margin(2.0), models.linear())
    evasion.run()
    context = replace(context, findings={})
    kept = ~evasion.done
    Checks().run(evasion.model, evasion.images[kept], evasion.labels[kept], context)
    outcomes = {name: test["passed"] for name, test in context.findings["tests"].items()}
    assert outcomes == dict.fromkeys(["unbounded", "faithful", "planted", "converged", "refusals"], True)
