import numpy as np
import pytest
import torch

from bench.data.sources import digits
from defenses import rfi
from defenses.random_subspace import RandomSubspace
from defenses.rfi_classwise import RfiClasswise
from tests import helpers
from tests.helpers import run

pytestmark = pytest.mark.usefixtures("no_forecast")
IMAGES = digits("test").images()[:32]


def covariance(train):
    features = train.features.double().numpy()
    return features.T @ features / len(features)


@pytest.mark.parametrize("k", [1, 4, None])
def test_rfi_is_algorithm_1(model, train, k):
    values, vectors = np.linalg.eigh(covariance(train))
    weight = model.head.weight.double().numpy()
    per_class = 10 if k is None else k
    chosen = set()
    for row in weight:
        scores = values * (row @ vectors) ** 2
        chosen.update(np.argsort(-scores)[:per_class])
    kept = sorted(chosen)
    projected = weight @ vectors[:, kept] @ vectors[:, kept].T
    expected = model.features(IMAGES).numpy() @ projected.T
    state = rfi.Rfi(k).fit(model, train)
    assert state["rank"] == len(kept)
    np.testing.assert_allclose(rfi.Rfi(k).wrap(model, state)(IMAGES), expected + model.head.bias.numpy(), atol=1e-4)


@pytest.mark.parametrize("k", [1, 5])
def test_rfi_classwise_equals_a_brute_force_eigendecomposition(model, train, k):
    state = RfiClasswise().fit(model, train)
    for row, ours in zip(model.head.weight.double().numpy(), state["weight"], strict=True):
        product = np.outer(row, row) @ covariance(train)
        top = np.linalg.eigh((product + product.T) / 2).eigenvectors[:, -k:]
        np.testing.assert_allclose(ours, top @ top.T @ row, atol=1e-5)


def test_random_subspace_has_rfis_rank_and_another_span(model, train):
    control = RandomSubspace(2).fit(model, train)
    real = rfi.Rfi(2).fit(model, train)
    assert control["rank"] == real["rank"]
    assert control["rank"] == torch.linalg.matrix_rank(control["weight"], rtol=1e-4)
    assert not torch.allclose(control["weight"], real["weight"], atol=1e-2)


def test_rfi_opt_takes_the_k_that_is_most_robust_on_training_images_alone(toy, tmp_path):
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi-opt@grid=1+36"]
    chosen = run(*flags)["rfi-opt@grid=1+36"]["fitted"]
    assert chosen == {"k": 36, "rank": 36}
    np.savez(tmp_path / "toy/test.npz", images=np.zeros((20, 6, 6), np.uint8), labels=np.zeros(20))
    assert run(*flags, out="other")["rfi-opt@grid=1+36"]["fitted"] == chosen


def test_rfi_opt_takes_a_smaller_k_where_that_is_more_robust(toy):
    # The training images never vary in the bottom rows, so only the full rank keeps the weights that an attack uses.
    flags = [*toy, "--models", f"{helpers.MODELS}:fragile", "--n", 100, "--attacks", "fast", "--no-audit"]
    rows = run(*flags, "--defenses", "rfi-opt@grid=1+10+36")
    assert rows["rfi-opt@grid=1+10+36"]["fitted"]["k"] == 10
    assert rows["rfi-opt@grid=1+10+36"]["correct"]["fast"] > rows["none"]["correct"]["fast"] + 5
