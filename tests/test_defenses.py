from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bench.data.sources import digits
from bench.machine import devices
from bench.models.classifier import Classifier, Passes, find_head
from bench.models.loaders import demo
from defenses import rfi, sodef
from defenses.antiadv import AntiAdv
from defenses.hedge import Hedge
from defenses.random_subspace import RandomSubspace
from defenses.rfi_classwise import RfiClasswise
from defenses.tte import Tte
from tests import helpers
from tests.helpers import run

IMAGES = digits("test").images()[:32]


@pytest.fixture(scope="module")
def model():
    network = demo.model().requires_grad_(False)
    return Classifier(network, find_head(network, IMAGES), Passes())


@pytest.fixture(scope="module")
def train(model):
    features = model.features(digits("train").images())
    return SimpleNamespace(
        features=features, labels=digits("train").labels, threat=("Linf", 0.1), shared=lambda name, compute: compute()
    )


def covariance(train):
    features = train.features.double().numpy()
    return features.T @ features / len(features)


@pytest.mark.parametrize("k", [1, 4, None])
def test_rfi_is_algorithm_1(model, train, k):
    values, vectors = np.linalg.eigh(covariance(train))
    weight = model.head.weight.double().numpy()
    kept = sorted({i for row in weight for i in np.argsort(-values * (row @ vectors) ** 2)[: k or 10]})
    expected = model.features(IMAGES).numpy() @ (weight @ vectors[:, kept] @ vectors[:, kept].T).T
    state = rfi.Rfi(k).fit(model, train)
    assert state["rank"] == len(kept)
    np.testing.assert_allclose(rfi.Rfi(k).wrap(model, state)(IMAGES), expected + model.head.bias.numpy(), atol=1e-4)


@pytest.mark.parametrize("k", [1, 5])
def test_rfi_classwise_equals_a_brute_force_eigendecomposition(model, train, k):
    state = RfiClasswise().fit(model, train)
    for row, ours in zip(model.head.weight.double().numpy(), state["weight"], strict=True):
        product = np.outer(row, row) @ covariance(train)
        top = np.linalg.eigh((product + product.T) / 2)[1][:, -k:]
        np.testing.assert_allclose(ours, top @ top.T @ row, atol=1e-5)


def test_random_subspace_has_rfis_rank_and_another_span(model, train):
    control, real = RandomSubspace(2).fit(model, train), rfi.Rfi(2).fit(model, train)
    assert control["rank"] == real["rank"] == torch.linalg.matrix_rank(control["weight"], rtol=1e-4)
    assert not torch.allclose(control["weight"], real["weight"], atol=1e-2)


def test_rfi_opt_takes_the_k_that_is_most_robust_on_training_images_alone(toy, tmp_path):
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi-opt@grid=1+36"]
    chosen = run(*flags)["rfi-opt@grid=1+36"]["fitted"]
    assert chosen == {"k": 36, "rank": 36}
    np.savez(tmp_path / "toy/test.npz", images=np.zeros((20, 6, 6), np.uint8), labels=np.zeros(20))
    assert run(*flags, out="other")["rfi-opt@grid=1+36"]["fitted"] == chosen


def test_rfi_opt_takes_a_smaller_k_where_that_is_more_robust(toy):
    # The training images never vary in the bottom rows, so only the full rank keeps the weights that an attack uses.
    flags = [*toy, "--models", f"{helpers.MODELS}:fragile", "--n", 100, "--attacks", "fast"]
    rows = run(*flags, "--defenses", "rfi-opt@grid=1+10+36")
    assert rows["rfi-opt@grid=1+10+36"]["fitted"]["k"] == 10
    assert rows["rfi-opt@grid=1+10+36"]["correct"]["fast"] > rows["none"]["correct"]["fast"] + 5


def test_features_and_their_spectrum_are_computed_once(toy, monkeypatch):
    calls, spectrum = [], rfi.accumulated_spectrum
    monkeypatch.setattr(rfi, "accumulated_spectrum", lambda features: calls.append(1) or spectrum(features))
    rows = run(*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi,rfi@k=1,rfi-classwise")
    assert (rows["rfi"]["params"], rows["rfi@k=1"]["params"], calls) == ({"k": 10}, {"k": 1}, [1])
    assert len([file for file in helpers.written() if "fitted" in file.parts]) == 4 + 1


def test_antiadv_takes_two_unclamped_steps_in_three_forward_passes(model):
    predicted, delta = model(IMAGES).argmax(1), torch.zeros_like(IMAGES)
    for _ in range(2):
        point = (IMAGES + delta).requires_grad_()
        delta -= 0.15 * torch.autograd.grad(F.cross_entropy(model(point), predicted), point)[0].sign()
    assert (IMAGES + delta).min() < 0
    before = model.passes.forward, model.passes.backward
    with torch.no_grad():
        logits = AntiAdv().wrap(model, {})(IMAGES)
    assert (model.passes.forward - before[0], model.passes.backward - before[1]) == (3 * 32, 2 * 32)
    torch.testing.assert_close(logits, model(IMAGES + delta))


def test_hedge_raises_the_summed_loss_inside_the_ball(model, train):
    seen = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())), devices.seeded(0):
        logits = Hedge().wrap(model, Hedge().fit(model, train))(IMAGES)
    assert len(seen) == 21
    assert all((point - IMAGES).abs().max() <= 0.1 + 1e-6 and point.min() >= 0 and point.max() <= 1 for point in seen)
    assert (logits.log_softmax(1).sum(1) < model(IMAGES).log_softmax(1).sum(1)).all()


def test_tte_averages_five_views_and_their_mirror_images():
    image = torch.zeros(1, 1, 12, 12)
    image[0, 0, 5, 4] = 10
    averaged = Tte().wrap(torch.nn.Identity(), {})(image)[0, 0]
    places = [(5, 4), (1, 0), (1, 8), (9, 0), (9, 8)]
    assert averaged.nonzero().tolist() == sorted([y, x] for y, left in places for x in (left, 11 - left))
    assert averaged.max() == 1


def test_sodef_is_stable_accurate_and_solved_as_torchdiffeq_would(model, train, monkeypatch):
    monkeypatch.setitem(sodef.MIN_EPOCH_IMAGES, "stability", 1)
    monkeypatch.setitem(sodef.MIN_EPOCH_IMAGES, "output", 1)
    with devices.seeded(0):
        state = {name: tensor.detach() for name, tensor in sodef.Sodef().fit(model, train).items()}
    torch.testing.assert_close(state["reduction"] @ state["reduction"].T, torch.eye(64), atol=1e-4, rtol=0)
    flow, starts = sodef.Flow(state["flow_weight"], state["flow_bias"]), train.features @ state["reduction"].T
    jacobian = torch.autograd.functional.jacobian(lambda point: flow(None, point), starts[0])
    torch.testing.assert_close(flow.jacobian_diagonal(starts[:1])[0], jacobian.diagonal())
    assert flow.jacobian_diagonal(starts).max() < 0

    starts = starts[:16].requires_grad_()
    ends = flow.solve_lean(starts), flow.solve(starts, "rk4")
    torch.testing.assert_close(*ends, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(end.sum(), starts)[0] for end in ends), atol=1e-3, rtol=1e-3)

    slopes = [torch.autograd.grad(flow.solve(starts, solver).sum(), starts)[0] for solver in ("rk4", "dopri5")]
    assert torch.cosine_similarity(*slopes).min() > 0.99

    images, labels = digits("test").images(), digits("test").labels
    for solver in ("rk4", "dopri5"):
        defended = sodef.Sodef(solver=solver).wrap(model, state)
        assert (defended(images).argmax(1) == labels).sum() >= (model(images).argmax(1) == labels).sum() - 15
