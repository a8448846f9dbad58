"""Each of the audit's tests can fail, and says so for the attack that it tried."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from attacks.audit import adaptive, checks, fidelity, surrogate_pgd
from attacks.audit.adaptive import ADAPTIVE_ATTACKS, Ascent, ExactWayBack, UncutAscent
from attacks.audit.checks import Checks, check_attacks
from attacks.audit.longer_runs import run_longer
from attacks.audit.planting import check_planted
from attacks.base import Threat
from attacks.effort import FULL_EFFORT, LOW_EFFORT
from attacks.surrogates.defense_surrogates import AutogradSurrogate
from attacks.target import Target
from attacks.threats.criterion import Misclassification
from defenses.squeeze import median
from tests import models
from tests.attacks.toy import behind, plain
from tests.helpers import IMAGES, LABELS, robust

ROBUST = torch.from_numpy(robust()).nonzero()[:16, 0]
ALL_PASS = {"unbounded": True, "faithful": True, "planted": True, "converged": True}


@pytest.fixture(autouse=True)
def _short_searches(monkeypatch):
    """A linear model breaks in the first steps or not at all."""
    monkeypatch.setattr(surrogate_pgd, "STEPS_PER_ROBUST_IMAGE", 2)
    monkeypatch.setattr(checks, "QUERIES", 1)


def findings_for(defense, rows=ROBUST, attacks=None, effort=FULL_EFFORT):
    """What the tests find for `attacks`, by default for plain PGD alone."""
    model, context = behind(defense)
    model.effort = effort
    check_attacks(attacks or [Ascent()], model, IMAGES[rows], LABELS[rows], context)
    return context.findings


def passed(findings):
    return {name: test["passed"] for name, test in findings["tests"].items()}


def plain_pgd_on(model, context):
    """The defence's own gradients as a surrogate, and the search on them."""
    surrogate = Ascent().build_surrogate(context.watched, IMAGES, context)
    return surrogate, Ascent().pgd_for(surrogate.outputs, model, context)


def test_true_gradients_pass_every_test_on_robust_images():
    findings = findings_for(plain, attacks=ADAPTIVE_ATTACKS)
    assert findings["attack"] == Ascent.title
    assert passed(findings) == ALL_PASS
    assert "errors" not in findings


def test_unbounded_fails_where_no_image_ever_breaks():
    def always_class_zero(base, images):
        return 10 * torch.eye(10)[0] + base(images).tanh()

    of_class_zero = (LABELS == 0).nonzero()[:4, 0]
    assert passed(findings_for(always_class_zero, of_class_zero)) == {"unbounded": False}


def test_faithful_fails_where_a_smooth_output_is_added_to_a_hard_one():
    def with_decoy(base, images):
        logits = base(images)
        return torch.eye(10)[logits.argmax(1)] + 1e-3 * logits

    assert passed(findings_for(with_decoy)) == {"unbounded": True, "faithful": False}


@pytest.mark.parametrize("effort", [FULL_EFFORT, LOW_EFFORT], ids=["quick", "slow"])
def test_faithful_fails_where_the_gradient_is_a_blur_of_several_true_ones(effort):
    def with_blurred_gradient(base, images):
        shifted = [images.flatten(1).roll(4 * shift, 1) for shift in range(-3, 5)]
        blur = torch.stack(shifted).mean(0).view_as(images)
        return base(images.detach() + blur - blur.detach())

    findings = findings_for(with_blurred_gradient, effort=effort)
    assert passed(findings) == {"unbounded": True, "faithful": False}
    assert "cosine" in findings["tests"]["faithful"]["result"]


@pytest.mark.parametrize(
    ("randomized", "is_small", "adapts", "passes"),
    [(True, True, True, False), (True, True, False, True), (False, True, True, True), (False, False, True, False)],
)
def test_a_rough_gradient_is_not_enough_for_an_adaptive_filter_that_gets_no_exact_jacobian(
    monkeypatch, randomized, is_small, adapts, passes
):
    monkeypatch.setattr(fidelity, "is_small", lambda _: is_small)
    noise = 1e-3 if randomized else 0

    def with_rough_gradient(base, images):
        astray = 1.25 * base(images.flip(-1))
        return base(images + noise * torch.randn_like(images)) + astray - astray.detach()

    monkeypatch.setattr(fidelity, "is_nonlinear", lambda *_: adapts)
    model, context = behind(with_rough_gradient, randomized)
    _, pgd = plain_pgd_on(model, context)
    result = fidelity.check_gradient(pgd, IMAGES[ROBUST], LABELS[ROBUST], context, has_real_scores=True)
    assert result["passed"] == passes


def test_planted_fails_where_the_gradient_misses_half_of_the_pixels():
    def half_detached(base, images):
        return base(torch.cat([images[:, :, :3], images[:, :, 3:].detach()], 2))

    assert passed(findings_for(half_detached)) == {"unbounded": True, "faithful": True, "planted": False}


def test_an_example_that_chance_finds_is_planted_again_further_out():
    model, context = behind(plain)
    context.watched.features = lambda images: context.watched.base(images)[:, :1]  # where luck goes far
    surrogate, pgd = plain_pgd_on(model, context)
    assert check_planted(surrogate, pgd, context.watched, IMAGES[ROBUST])["passed"] is True

    no_further_out = check_planted(surrogate, pgd, context.watched, IMAGES[ROBUST], many_edge_draws=16)
    assert no_further_out["passed"] is None
    assert no_further_out["result"].endswith("so the test shows nothing")


@pytest.mark.parametrize(("rounds", "converged", "words"), [(1, False, "of 19 images"), (2, True, ", then 0")])
def test_longer_runs_go_on_while_they_break_images_and_fail_converged_at_their_limit(
    monkeypatch, rounds, converged, words
):
    monkeypatch.setattr(checks, "run_longer", partial(run_longer, max_rounds=rounds))
    is_correct = models.linear()(IMAGES).argmax(1) == LABELS
    breakable = (is_correct & torch.from_numpy(~robust())).nonzero()[:3, 0]
    findings = findings_for(plain, torch.cat([ROBUST, breakable]))
    assert passed(findings) == ALL_PASS | {"converged": converged}
    assert findings["tests"]["converged"]["result"].endswith(words)


def test_a_failure_to_converge_stands_though_a_weaker_attack_then_passes(monkeypatch):
    # Too few steps for the random starts that would find the weakness by luck.
    monkeypatch.setattr(surrogate_pgd, "STEPS_PER_ROBUST_IMAGE", 1)
    monkeypatch.setattr(checks, "run_longer", partial(run_longer, max_rounds=1))
    # Or the weaker attack would fail `faithful`.
    monkeypatch.setattr(fidelity, "check_gradient", partial(fidelity.check_gradient, min_cosine=0, poor_cosine=-1))
    fragile = models.fragile()
    linear = models.linear()

    def with_hidden_weakness(base, images):
        return base(images) + fragile(images.detach()) - linear(images.detach())

    model, context = behind(with_hidden_weakness)
    candidates = check_attacks([Ascent(), UncutAscent()], model, IMAGES[ROBUST], LABELS[ROBUST], context)
    assert context.findings["attack"] == UncutAscent.title
    assert passed(context.findings) == ALL_PASS | {"converged": False}
    assert len(candidates) == 3  # the images, and the longer run of each attack
    assert passed(findings_for(with_hidden_weakness, attacks=[Ascent()])) == ALL_PASS


def test_nothing_is_reported_where_no_attack_applies():
    layer = models.linear()[1]

    def sealed(base, images):
        return torch.eye(10)[layer(images.flatten(1)).argmax(1)]

    assert findings_for(sealed, attacks=ADAPTIVE_ATTACKS) == {}


@dataclass(frozen=True)
class Raises(Ascent):
    text: str

    title = "an attack that raises"

    def build_surrogate(self, watched, images, context):
        def fail(images):
            raise RuntimeError(self.text)

        return AutogradSurrogate(watched, fail)


def test_an_attack_whose_tests_raise_is_named_and_the_next_is_tried():
    findings = findings_for(plain, attacks=[Raises("underflow in dt\nand more"), Ascent()])
    assert findings["errors"] == {Raises.title: "RuntimeError: underflow in dt"}
    assert findings["attack"] == Ascent.title
    assert passed(findings) == ALL_PASS


def test_an_error_in_the_exact_jacobians_trial_is_named_and_the_tests_go_on(monkeypatch):
    monkeypatch.setattr(ExactWayBack, "build_surrogate", lambda *_: 1 / 0)
    findings = findings_for(plain)
    assert findings["errors"] == {ExactWayBack.title: "ZeroDivisionError: division by zero"}
    assert passed(findings) == ALL_PASS


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access was encountered", "CUDA out of memory"])
def test_a_fault_of_the_device_ends_the_tests(text):
    with pytest.raises(RuntimeError, match=text):
        findings_for(plain, attacks=[Raises(text), Ascent()])


def test_every_target_that_the_tests_derive_keeps_the_criterion_and_whole_batches(monkeypatch):
    model, context = behind(plain)
    model.criterion = Misclassification()
    model.batcher.whole = True
    used = set()
    call_model = Target.call_replica

    def recording_call(target, images):
        used.add(target)
        return call_model(target, images)

    monkeypatch.setattr(Target, "call_replica", recording_call)
    Checks().run(model, IMAGES[ROBUST], LABELS[ROBUST], context)
    # The plain ones only probe whether a surrogate has gradients, on one small batch.
    derived = [target for target in used if type(target) is not Target]
    assert len(derived) >= 3
    for target in derived:
        assert target.criterion is model.criterion
        assert target.batcher.whole


class NeverBroken(Misclassification):
    def broken(self, predictions, labels):
        return torch.zeros_like(labels, dtype=torch.bool)

    def clearly_broken(self, logits, labels, tolerance):
        return self.broken(logits, labels)


class BrokenFromTheStart(Misclassification):
    """Its boundary lies at the clean image, where the margin is far from zero."""

    def broken(self, predictions, labels):
        return torch.ones_like(labels, dtype=torch.bool)


@pytest.mark.parametrize(("criterion", "test"), [(NeverBroken(), "unbounded"), (BrokenFromTheStart(), "faithful")])
def test_the_tests_ask_the_criterion_what_is_broken(criterion, test):
    model, context = behind(plain)
    model.criterion = criterion
    check_attacks([Ascent()], model, IMAGES[ROBUST[:4]], LABELS[ROBUST[:4]], context)
    assert passed(context.findings)[test] is False


@pytest.mark.parametrize(("eps", "is_tested"), [(0.1, True), (1e-3, False)])
def test_the_exact_jacobian_is_the_one_tested_where_it_breaks_a_robust_image(monkeypatch, eps, is_tested):
    monkeypatch.setattr(checks, "_run_tests", lambda attack, surrogate, model, images, *_: ({}, None))
    monkeypatch.setattr(adaptive, "is_nonlinear", lambda *_: True)  # at so small an eps too
    model, context = behind(lambda base, images: base(median(images.detach())))
    top, second = model(IMAGES).topk(2).values.unbind(1)
    most_confident = IMAGES[(top - second).argsort(descending=True)[:4]]
    labels = model(most_confident).argmax(1)
    Checks().run(model, most_confident, labels, replace(context, threat=Threat("Linf", eps)))
    assert (context.findings["attack"] == ExactWayBack.title) == is_tested
