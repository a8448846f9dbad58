"""Each of the audit's tests can fail, and says so for the piece that it tried."""

from dataclasses import dataclass, replace

import pytest
import torch

from attacks.audit import ascent, checks, fidelity, pieces, planting
from attacks.audit.checks import Checks
from attacks.audit.pieces import Ascent, ExactWayBack, UncutAscent
from attacks.base import Threat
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
    """A linear model falls in the first steps or not at all."""
    monkeypatch.setattr(ascent, "STEPS_PER_SURVIVOR", 2)
    monkeypatch.setattr(checks, "QUERIES", 1)


@pytest.fixture
def only_ascent(monkeypatch):
    monkeypatch.setattr(checks, "PIECES", (Ascent(),))


def findings_for(defense, rows=ROBUST):
    model, context = behind(defense)
    Checks().run(model, IMAGES[rows], LABELS[rows], context)
    return context.findings


def passed(findings):
    return {name: test["passed"] for name, test in findings["tests"].items()}


def test_true_gradients_pass_every_test_on_robust_images():
    findings = findings_for(plain)
    assert findings["attack"] == Ascent.title
    assert passed(findings) == ALL_PASS
    assert "errors" not in findings


@pytest.mark.usefixtures("only_ascent")
def test_unbounded_fails_where_no_image_ever_falls():
    def always_class_zero(base, images):
        return 10 * torch.eye(10)[0] + base(images).tanh()

    assert passed(findings_for(always_class_zero, (LABELS == 0).nonzero()[:4, 0])) == {"unbounded": False}


@pytest.mark.usefixtures("only_ascent")
def test_faithful_fails_where_a_smooth_output_is_added_to_a_hard_one():
    def with_decoy(base, images):
        logits = base(images)
        return torch.eye(10)[logits.argmax(1)] + 1e-3 * logits

    assert passed(findings_for(with_decoy)) == {"unbounded": True, "faithful": False}


@pytest.mark.usefixtures("only_ascent")
def test_planted_fails_where_the_gradient_misses_half_of_the_pixels():
    def half_detached(base, images):
        return base(torch.cat([images[:, :, :3], images[:, :, 3:].detach()], 2))

    assert passed(findings_for(half_detached)) == {"unbounded": True, "faithful": True, "planted": False}


@pytest.mark.usefixtures("only_ascent")
@pytest.mark.parametrize(("rounds", "converged", "words"), [(1, False, "of 19 images"), (2, True, ", then 0")])
def test_longer_runs_go_on_while_they_break_images_and_fail_converged_at_their_limit(
    monkeypatch, rounds, converged, words
):
    monkeypatch.setattr(checks, "MAX_ROUNDS", rounds)
    right = models.linear()(IMAGES).argmax(1) == LABELS
    findings = findings_for(plain, torch.cat([ROBUST, (right & torch.from_numpy(~robust())).nonzero()[:3, 0]]))
    assert passed(findings) == ALL_PASS | {"converged": converged}
    assert findings["tests"]["converged"]["result"].endswith(words)


@pytest.mark.usefixtures("only_ascent")
def test_faithful_fails_where_the_gradient_is_a_blur_of_several_true_ones():
    def by_the_image(base, images):
        shifts = range(-3, 5)
        blur = torch.stack([images.flatten(1).roll(4 * shift, 1) for shift in shifts]).mean(0).view_as(images)
        return base(images.detach() + blur - blur.detach())

    findings = findings_for(by_the_image)
    assert passed(findings) == {"unbounded": True, "faithful": False}
    assert "cosine" in findings["tests"]["faithful"]["result"]


@pytest.mark.usefixtures("only_ascent")
def test_an_example_that_chance_finds_is_planted_again_further_out(monkeypatch):
    def planted():
        model, context = behind(plain)
        context.watched.features = lambda images: context.watched.base(images)[:, :1]  # where luck goes far
        Checks().run(model, IMAGES[ROBUST], LABELS[ROBUST], context)
        return context.findings["tests"]["planted"]

    assert planted()["passed"] is True
    monkeypatch.setattr(planting, "MANY_EDGE_DRAWS", planting.EDGE_DRAWS)
    assert planted()["passed"] is None
    assert planted()["result"].endswith("so it shows nothing")


def test_a_failure_to_converge_stands_though_a_weaker_piece_then_passes(monkeypatch):
    monkeypatch.setattr(ascent, "STEPS_PER_SURVIVOR", 1)  # too few for the random starts that would find it by luck
    monkeypatch.setattr(checks, "MAX_ROUNDS", 1)
    monkeypatch.setattr(checks, "PIECES", (Ascent(), UncutAscent()))
    monkeypatch.setattr(fidelity, "MIN_COSINE", 0)  # or the weaker piece would fail that
    monkeypatch.setattr(fidelity, "POOR_COSINE", -1)
    fragile = models.fragile()
    linear = models.linear()

    def with_hidden_weakness(base, images):
        return base(images) + fragile(images.detach()) - linear(images.detach())

    model, context = behind(with_hidden_weakness)
    candidates = Checks().run(model, IMAGES[ROBUST], LABELS[ROBUST], context)
    assert context.findings["attack"] == UncutAscent.title
    assert passed(context.findings) == ALL_PASS | {"converged": False}
    assert len(candidates) == 3  # the images, and the longer run of each piece
    monkeypatch.setattr(checks, "PIECES", (Ascent(),))
    assert passed(findings_for(with_hidden_weakness)) == ALL_PASS


def test_nothing_is_reported_where_no_piece_applies():
    layer = models.linear()[1]
    assert findings_for(lambda base, images: torch.eye(10)[layer(images.flatten(1)).argmax(1)]) == {}


@dataclass(frozen=True)
class Raises(Ascent):
    text: str

    title = "a piece that raises"

    def routes(self, watched, images, context):
        def route(images):
            raise RuntimeError(self.text)

        return lambda read: route


def test_a_piece_whose_tests_raise_is_named_and_the_next_is_tried(monkeypatch):
    monkeypatch.setattr(checks, "PIECES", (Raises("underflow in dt\nand more"), Ascent()))
    findings = findings_for(plain)
    assert findings["errors"] == {Raises.title: "RuntimeError: underflow in dt"}
    assert findings["attack"] == Ascent.title
    assert passed(findings) == ALL_PASS


@pytest.mark.parametrize("text", ["CUDA error: an illegal memory access was encountered", "CUDA out of memory"])
def test_a_fault_of_the_device_ends_the_tests(monkeypatch, text):
    monkeypatch.setattr(checks, "PIECES", (Raises(text), Ascent()))
    with pytest.raises(RuntimeError, match=text):
        findings_for(plain)


def test_every_target_that_the_tests_derive_keeps_the_criterion_and_whole_batches(monkeypatch):
    model, context = behind(plain)
    model.criterion = Misclassification()
    model.batcher.whole = True
    used = set()
    call_model = Target._model
    monkeypatch.setattr(Target, "_model", lambda self, images: used.add(self) or call_model(self, images))
    Checks().run(model, IMAGES[ROBUST], LABELS[ROBUST], context)
    # The plain ones only probe whether a route exists, on one small batch.
    derived = [target for target in used if type(target) is not Target]
    assert len(derived) >= 3
    assert all(target.criterion is model.criterion and target.batcher.whole for target in derived)


class NeverBroken(Misclassification):
    def broken(self, predictions, labels):
        return torch.zeros_like(labels, dtype=torch.bool)

    def clearly_broken(self, logits, labels, tolerance):
        return self.broken(logits, labels)


class BrokenFromTheStart(Misclassification):
    """Its boundary lies at the clean image, where the margin is far from zero."""

    def broken(self, predictions, labels):
        return torch.ones_like(labels, dtype=torch.bool)


@pytest.mark.usefixtures("only_ascent")
@pytest.mark.parametrize(("criterion", "test"), [(NeverBroken(), "unbounded"), (BrokenFromTheStart(), "faithful")])
def test_the_tests_ask_the_criterion_what_is_broken(criterion, test):
    model, context = behind(plain)
    model.criterion = criterion
    Checks().run(model, IMAGES[ROBUST[:4]], LABELS[ROBUST[:4]], context)
    assert passed(context.findings)[test] is False


@pytest.mark.parametrize(("eps", "is_tested"), [(0.1, True), (1e-3, False)])
def test_the_exact_way_back_is_the_one_tested_where_it_breaks_an_image_that_stood(monkeypatch, eps, is_tested):
    monkeypatch.setattr(checks, "_test", lambda piece, routes, model, images, *_: ({}, images[None]))
    monkeypatch.setattr(pieces, "depends_on_image", lambda *_: True)  # at so small an eps too
    model, context = behind(lambda base, images: base(median(images.detach())))
    logits = model(IMAGES)
    images = IMAGES[logits.topk(2).values.diff().abs()[:, 0].argsort(descending=True)[:4]]
    Checks().run(model, images, model(images).argmax(1), replace(context, threat=Threat("Linf", eps)))
    assert (context.findings["attack"] == ExactWayBack.title) == is_tested


@pytest.mark.parametrize(
    ("randomized", "adapts", "passes"), [(True, True, False), (True, False, True), (False, True, True)]
)
def test_a_rough_gradient_is_not_enough_for_a_random_filter_that_adapts(monkeypatch, randomized, adapts, passes):
    def roughly(base, images):
        astray = 1.25 * base(images.flip(-1))
        return base(images + 1e-3 * randomized * torch.randn_like(images)) + astray - astray.detach()

    monkeypatch.setattr(fidelity, "depends_on_image", lambda *_: adapts)
    model, context = behind(roughly, randomized)
    climber = Ascent().climber(Ascent().routes(context.watched, IMAGES, context)(None), model, context)
    assert fidelity.measure(climber, IMAGES[ROBUST], LABELS[ROBUST], context, True).passed == passes
