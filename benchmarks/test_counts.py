"""Holds the images that some defences and attacks leave correct, and their model passes, to the baseline."""

from functools import cache, partial

import pytest
import torch

from bench.fitting.fitter import run_fit
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cache import Cache
from defenses import sodef

# The library's AutoAttack takes about a second for each robust image.
IMAGES_BESIDE_LIBRARY = 16


@pytest.fixture(scope="module")
def library_score(contest):
    """A function that gives the robust count and cost of one of the AutoAttack library's attacks, by its name.

    Tests compare ours with it. It is slow, so each attack runs only once.
    """
    return cache(partial(contest.library, n=IMAGES_BESIDE_LIBRARY))


def fitted_model(run):
    """Fits the defence that a run names, and returns the defended model, so that a test can call it with no attack."""
    model_and_data = run.loader[0]
    # `work` gives the fit its training data, and caches the features. The "" stands for the model's hash in cache keys,
    # as this new results folder holds no other model to tell it from.
    work = SharedWork(Cache(run.store), model_and_data, run.runtime, "")
    with devices.arithmetic():  # repeatable float32, as in a real run
        named_defense = run.plugins.defenses[-1]  # every run lists the undefended model first
        fit = run_fit(named_defense, work, run.experiment.threats[0])
    return DefendedModel(run.runtime, model_and_data, fit.defense, fit.fitted.state)


@pytest.mark.parametrize("defense", ["none", "rfi", "rfi-classwise", "sodef", "antiadv", "tte", "hedge"])
def test_defense(hold_to_baseline, contest, monkeypatch, defense):
    """Fails if a defence's clean accuracy, or its model passes for a prediction, is worse than baseline.json allows."""
    # SODEF trains for a third of its usual length, to keep the test short.
    shorter_epochs = {phase: images // 3 for phase, images in sodef.MIN_EPOCH_IMAGES.items()}
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", shorter_epochs)
    defended = fitted_model(contest.draft(defenses=defense, n=250))
    module = defended.module()
    images, labels = defended.model_and_data.batch(slice(250))
    with torch.no_grad(), devices.arithmetic(), devices.seeded(0):
        correct = int((module(images).argmax(1) == labels).sum())
    # The base model counts each image that goes through it. Some defences also take gradients.
    passes = defended.passes.forward + defended.passes.backward
    hold_to_baseline(correct=correct, passes_per_prediction=passes / len(images))


@pytest.mark.parametrize("attack", ["apgd-ce", "apgd-dlr", "pgd", "transfer", "fast"])
def test_attack(hold_to_baseline, contest, attack):
    """Fails if an attack leaves clearly more images robust, or takes more model passes, than baseline.json records."""
    score = contest.ours(attack, n=100)
    hold_to_baseline(robust=score.robust, passes=score.passes)


@pytest.mark.parametrize(
    ("attack", "library_attack"),
    [("apgd-ce", "apgd-ce"), ("apgd-dlr", "apgd-dlr"), ("autoattack", "autoattack"), ("fast", "autoattack")],
)
def test_attack_beside_library(hold_to_baseline, show, contest, library_score, attack, library_attack):
    """Fails if our attack is weaker or costlier, relative to the AutoAttack library's, than baseline.json allows."""
    library = library_score(library_attack)
    assert library.robust >= 10, "the workload must keep enough images to cost something"
    ours = contest.ours(attack, n=IMAGES_BESIDE_LIBRARY)
    # The ratio of times is shown but not checked, as it depends on how fast this CPU runs convolutions beside Python.
    show(f"{ours.seconds / library.seconds:.3g} times as long as the library (not gated)")
    hold_to_baseline(extra_robust=ours.robust - library.robust, pass_ratio=ours.passes / library.passes)
