import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack import AutoAttack, fab_projections
from pyautoattack.autopgd_base import L1_projection
from pyautoattack.square import SquareAttack

import bench
from attacks.base import Context, Threat
from attacks.escalation import GrowingSquare
from attacks.fast import Fast
from attacks.library import ApgdCe, ApgdDlr, ApgdTargeted, FabTargeted, Square
from attacks.target import Target
from attacks.threats import projection
from attacks.transfer import HighestLoss
from bench.data.sources import digits
from bench.machine import devices
from bench.models.loaders import demo
from tests import helpers, models
from tests.helpers import PLUGINS, run, verdicts

ALL = "apgd-ce,apgd-dlr,autoattack,transfer,fast,pgd"


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.13)])
def test_verdicts_on_a_linear_model_are_the_closed_form(toy, norm, eps):
    row = run(*toy, "--n", 100, "--norm", norm, "--eps", eps, "--attacks", ALL)["none"]
    robust = helpers.provably_robust(models.linear()[1], *(part[:100] for part in models.toy_data(1200)), norm, eps)
    assert 20 < robust.sum() < row["correct"]["clean"] - 20
    for attack in ("autoattack", "transfer", "fast"):
        assert (verdicts(attack) == robust).all(), attack
    for attack in ("apgd-ce", "apgd-dlr", "pgd"):
        assert verdicts(attack)[robust].all(), attack
        assert row["correct"][attack] < row["correct"]["clean"] - 10
    assert row["flags"] == []


@pytest.mark.slow
def test_verdicts_in_l1_are_the_closed_form():
    # Noise, so that one pixel is the best to move. It has 0.25 of room at least, so the box doesn't bind.
    model, (images, _) = models.linear(4), models.toy_data(16, 4)
    model[1].weight.data = torch.randn(4, 36)
    model[1].bias.data = -0.5 * model[1].weight.sum(1)
    labels, attacks = model(images).argmax(1), ["autoattack", "fast", "transfer", "pgd"]
    table = bench.evaluate(model, images, labels, norm="L1", eps=0.1, attacks=attacks, out="results")
    robust = helpers.provably_robust(model[1], images, labels, "L1", 0.1)
    assert 3 <= robust.sum() <= 13
    for attack in attacks[:3]:
        assert (verdicts(attack) == robust).all(), attack
    assert verdicts("pgd")[robust].all()
    assert not table["flags"][0]


@given(seed=st.integers(0, 10_000), eps=st.sampled_from([0.1, 3.0, 500.0]))
def test_the_l1_projection_equals_the_librarys(seed, eps):
    generator = torch.Generator().manual_seed(seed)
    images, delta = torch.rand(4, 1, 9, 9, generator=generator), torch.randn(4, 1, 9, 9, generator=generator)
    ours = Threat("L1", eps).project(images + delta, images)
    torch.testing.assert_close(ours, images + delta + L1_projection(images, delta, eps), atol=1e-4, rtol=0)
    assert Threat("L1", eps).admits(ours, images).all()


@pytest.mark.parametrize("norm", ["L2", "L1"])
@pytest.mark.parametrize("size", [(24, 32), (32, 24), (24, 24), (12, 12)])
def test_square_breaks_images_of_sizes_that_the_library_fails_on(norm, size):
    def brightness(images):
        return torch.stack([images[:, :, :9, :9].mean((1, 2, 3)), torch.full((len(images),), 0.4999)], 1)

    images, threat = torch.full((3, 3, *size), 0.5), Threat(norm, 3.0)
    points = Square(300).run(Target([brightness], 9), images, torch.zeros(3).long(), Context(threat, 0, 2))
    assert threat.admits(points, images).all()
    assert brightness(points).argmax(1).all()


@pytest.mark.parametrize("classes", [2, 3, 5])
def test_few_classes(classes):
    images, labels = models.toy_data(40, classes)
    (row,) = bench.evaluate(models.linear(classes), images, labels, eps=0.035).to_dict("records")
    robust = helpers.provably_robust(models.linear(classes)[1], images, labels, "Linf", 0.035)
    assert 0 < robust.mean() < 1
    assert row["autoattack"] == row["worst"] == pytest.approx(100 * robust.mean())
    assert ("few-classes" in row["flags"]) == (classes < 4)


@pytest.mark.slow
@pytest.mark.extra
def test_each_column_equals_the_unmodified_library_under_the_same_seed():
    row = run("--suite", "demo", "--defenses", "none", "--n", 40, "--eps", 0.2)["none"]
    model, images, labels = demo.model().requires_grad_(False), digits("test").images()[:40], digits("test").labels[:40]
    for attack in ("apgd-ce", "apgd-dlr", "autoattack"):
        protocol = {} if attack == "autoattack" else {"version": "custom", "attacks": [attack]}
        library = AutoAttack(model, eps=0.2, seed=0, **protocol)
        library.apgd.n_restarts = 1
        with devices.seeded(0):
            _, predictions = library.run_standard_evaluation(images, labels)
        assert (verdicts(attack) == (predictions == labels).numpy()).all(), attack
    assert 0 < row["correct"]["autoattack"] < row["correct"]["clean"]


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.1), ("Linf", 0.25), ("Linf", 0.9), ("L2", 1.0), ("L1", 4.0)])
def test_square_returns_the_librarys_images_bit_for_bit(norm, eps):
    model, images, labels = demo.model().requires_grad_(False), digits("test").images()[:7], digits("test").labels[:7]
    library = SquareAttack(model, norm=norm, eps=eps, n_queries=600, seed=3, resc_schedule=False)
    with devices.seeded(0):
        ours = Square(600).run(Target([model], 100), images, labels, Context(Threat(norm, eps), 3, 10))
        assert torch.equal(ours, library.perturb(images, labels).clamp(0, 1))
    assert eps == 0.1 or not torch.equal(ours, images)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.15)])
@pytest.mark.parametrize("name", ["apgd", "apgd_dlr", "apgd_targeted", "fab"])
def test_our_loops_ask_for_gradients_at_the_librarys_points(name, norm, eps):
    model, images, labels = demo.model().requires_grad_(False), digits("test").images()[:4], digits("test").labels[:4]
    library, points = AutoAttack(model, norm=norm, eps=eps, seed=0), []
    library.apgd.loss = "dlr" if name == "apgd_dlr" else "ce"
    peer = getattr(library, name.removesuffix("_dlr"))
    peer.seed, peer.targeted = 0, name == "fab"
    model.register_forward_pre_hook(lambda _, x: points.append(x[0].detach().clone()) if x[0].requires_grad else None)
    peer.perturb(images, labels)
    theirs = torch.stack(points)
    points.clear()
    attack = {"apgd": ApgdCe, "apgd_dlr": ApgdDlr, "apgd_targeted": ApgdTargeted, "fab": FabTargeted}[name]()
    attack.run(Target([model], 100), images, labels, Context(Threat(norm, eps), 0, 10))
    assert len(points) == len(theirs) >= 100
    # FAB's projection rounds otherwise, and its walk amplifies that.
    steps = slice(5 if name == "fab" else None)
    torch.testing.assert_close(torch.stack(points)[steps], theirs[steps], atol=1e-3 if name == "fab" else 1e-6, rtol=0)


def test_a_survivor_costs_the_full_protocol_and_apgd_ce_is_computed_once(toy):
    row = run(*toy, "--n", 1, "--eps", 1e-4, "--attacks", "apgd-ce,autoattack")["none"]
    assert row["correct"]["autoattack"] == 1
    assert row["passes"]["autoattack"]["backward"] == 1910
    assert row["passes"]["autoattack"]["forward"] == pytest.approx(7856, abs=5)
    assert len({file.parent for file in helpers.written() if "cells" in file.parts}) == 1 + 4


def test_eps_zero_is_clean_accuracy_at_no_cost(toy):
    row = run(*toy, "--n", 50, "--eps", 0, "--attacks", ALL)["none"]
    assert set(row["correct"].values()) == {row["correct"]["clean"]}
    assert all(row["passes"][attack]["backward"] == 0 for attack in ALL.split(","))


def test_candidates_outside_the_ball_prove_nothing(toy):
    attacks = f"{PLUGINS}:Fgsm", f"{PLUGINS}:Fgsm@overshoot=1.01"
    row = run(*toy, "--n", 60, "--attacks", ",".join(attacks))["none"]
    assert row["correct"][attacks[0]] < row["correct"][attacks[1]] == row["correct"]["clean"]
    assert "invalid-examples" in row["flags"]


def test_an_example_at_a_small_eps_counts_at_every_larger_one(toy):
    # Uniform noise breaks different images at different radii, so only carrying over makes this hold.
    run(*toy, "--n", 500, "--eps", "0.11,0.1,0.12,0.1", "--attacks", f"{PLUGINS}:Slow@seconds=0,pgd,fast")
    rows = helpers.samples().assign(correct=lambda rows: rows.label == rows.prediction)
    by_eps = rows.pivot(index=["attack", "index"], columns="eps", values="correct")
    assert list(by_eps.columns) == [0.1, 0.11, 0.12]
    assert (by_eps[0.1] >= by_eps[0.11]).all()
    assert (by_eps[0.11] >= by_eps[0.12]).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@given(seed=st.integers(0, 10_000), distance=st.sampled_from([0.01, 1, 10, 1000]))
def test_projection_equals_the_librarys(norm, seed, distance):
    generator = torch.Generator().manual_seed(seed)
    points = (1.4 * torch.rand(8, 200, generator=generator) - 0.2).clamp(0, 1)
    normals = torch.randn(8, 200, generator=generator) * (torch.rand(8, 200, generator=generator) > 0.1)
    offsets = (points * normals).sum(1) + distance * torch.randn(8, generator=generator)
    theirs = getattr(fab_projections, f"projection_{norm}")(points, normals, offsets)
    torch.testing.assert_close(
        getattr(projection, f"project_{norm}")(points, normals, offsets), theirs, atol=1e-3, rtol=0
    )


def attack_digits(attack, scale=1.0, replicas=1):
    model, images, labels = demo.model().requires_grad_(False), digits("test").images()[:99], digits("test").labels[:99]
    with devices.seeded(0):
        target = Target([lambda images: scale * model(images)] * replicas, 16)
        return attack.run(target, images, labels, Context(Threat("Linf", 0.2), 0, 10)), images, labels


def test_fast_is_blind_to_the_scale_of_the_logits():
    # Powers of two, so that rounding is the same as well.
    assert torch.equal(attack_digits(Fast(), 2.0**-10)[0], attack_digits(Fast(), 2.0**10)[0])


def needles(images):
    """Class 1 wins only where three given pixels are all at their highest, and no gradient leads there."""
    found = (images.flatten(1)[:, :3] > 0.59).all(1).float()
    return torch.stack([torch.full_like(found, 0.5), found], 1)


def test_fast_says_when_its_limit_ends_a_search_that_is_still_finding():
    images, labels = torch.full((400, 1, 2, 2), 0.5), torch.zeros(400, dtype=torch.long)
    left = {}
    for caution in (0.1, 3):
        context = Context(Threat("Linf", 0.1), 0, 2)
        points = Fast(caution).run(Target([needles], 500), images, labels, context)
        left[caution] = int((needles(points).argmax(1) == 0).sum()), context.findings
    assert left[0.1][0] > 100
    assert left[0.1][1] == {"still_finding": True}
    assert left[3][0] < 100


def test_a_row_is_flagged_while_its_search_was_still_finding(toy):
    row = run(*toy, "--n", 500, "--attacks", f"{PLUGINS}:Unfinished")["none"]
    assert row["flags"] == ["still-finding"]


def test_the_fallback_square_grows_only_while_it_breaks_images():
    model, calls = models.linear(), []
    images = models.toy_data(20)[0]
    target = Target([lambda images: calls.append(1) or model(images)], 100)
    for eps, fewest, most in ((1e-5, 200, 210), (0.045, 1200, 6220)):
        calls.clear()
        GrowingSquare().run(target, images, model(images).argmax(1), Context(Threat("Linf", eps), 0, 10))
        assert fewest <= len(calls) <= most


def test_the_number_of_threads_changes_no_bit():
    assert torch.equal(attack_digits(ApgdCe(), replicas=1)[0], attack_digits(ApgdCe(), replicas=3)[0])


def test_transfer_offers_high_loss_points_where_the_attack_failed():
    points, images, labels = attack_digits(HighestLoss())
    model, loss = demo.model(), torch.nn.CrossEntropyLoss(reduction="none")
    failed = model(points[0]).argmax(1) == labels
    assert failed.sum() > 10
    assert (loss(model(points[-1]), labels) > loss(model(images), labels))[failed].all()


@pytest.mark.slow
def test_running_out_of_memory_shrinks_the_batch_and_changes_no_verdict(toy):
    flags = [*toy, "--n", 40, "--attacks", "apgd-ce,fast,transfer", "--defenses", "rfi,antiadv"]
    run(*flags, out="roomy")
    run(*flags, "--models", f"{helpers.MODELS}:short_of_memory")
    assert helpers.samples().prediction.equals(helpers.samples("roomy").prediction)


def test_reduced_precision_searches_are_labelled_and_judged_in_float32(toy):
    row = run(*toy, "--n", 100, "--attacks", "fast", "--precision", "bf16")["none"]
    robust = helpers.provably_robust(models.linear()[1], *(part[:100] for part in models.toy_data(1200)), "Linf", 0.03)
    assert verdicts("fast")[robust].all()
    assert row["correct"]["fast"] <= robust.sum() + 3
    assert row["flags"] == ["reduced-precision"]
