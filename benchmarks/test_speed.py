"""`tox -e bench`. Each figure is a count, or a ratio to a peer that is measured in the same test."""

import time
from functools import cache

import pytest
import torch

from bench.fitting.fitter import run_fit
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.measuring.timing import stopwatch
from bench.models.defended import Defended
from bench.store.cache import Cache
from defenses.none import NoDefense


@pytest.fixture(scope="module")
def library(contest):
    """Times the peer afresh, except for AutoAttack, which is long enough to even out the machine's load."""
    once = cache(contest.library)
    return lambda attack: once(attack) if attack == "autoattack" else contest.library(attack)


def fit(run):
    work = SharedWork(Cache(run.store), run.subjects[0], run.runtime, "")
    with devices.arithmetic():
        return run_fit(run.plugins.defenses[-1], work, run.experiment.threats[0])


@pytest.mark.benchmark(group="inference", max_time=0.5)
@pytest.mark.parametrize("name", ["none", "rfi", "rfi-classwise", "sodef", "antiadv", "tte", "hedge"])
def test_inference(benchmark, gate, contest, name):
    run = contest.coordinator(defenses=name)
    subject = run.subjects[0]
    fitted = fit(run)
    defended = Defended(run.runtime, subject, fitted.defense, fitted.fitted.state)
    model, base = defended.module(), Defended(run.runtime, subject, NoDefense(), {}).module()
    images, labels = subject.batch(slice(250))
    with torch.no_grad(), devices.arithmetic(), devices.seeded(0):
        correct = int((model(images).argmax(1) == labels).sum())
        passes = (defended.passes.forward + defended.passes.backward) / len(images)
        benchmark(lambda: (model(images), devices.synchronize(subject.device)))
        measured = stopwatch.measure_one(base, model, images, len(images), "")
    gate(correct=correct, passes=passes, time_ratio=measured.batched.overhead)


@pytest.mark.benchmark(group="fit")
@pytest.mark.parametrize(("name", "rounds"), [("rfi", 5), ("sodef", 1)])
def test_fit(benchmark, gate, contest, name, rounds):
    """The peer is one pass of the model over the training split."""
    peer = []

    def fresh():
        run = contest.coordinator(defenses=name)
        subject = run.subjects[0]
        _ = run.plugins.defenses, subject.head  # they load on first use, which is no part of the fit
        with torch.no_grad(), devices.arithmetic():
            for _ in range(5):
                started = time.perf_counter()
                for images in subject.train.images().split(250):
                    subject.network(images.to(subject.device)).cpu()
                peer.append(time.perf_counter() - started)
        return (run,), {}

    benchmark.pedantic(fit, setup=fresh, rounds=rounds)
    gate(time_ratio=benchmark.stats["min"] / min(peer))


@pytest.mark.benchmark(group="attacks")
@pytest.mark.parametrize(
    ("name", "peer", "rounds"),
    [
        ("apgd-ce", "apgd-ce", 5),
        ("apgd-dlr", "apgd-dlr", 5),
        ("pgd", "apgd-ce", 5),
        ("autoattack", "autoattack", 1),
        ("transfer", "autoattack", 2),
        ("fast", "autoattack", 2),
    ],
)
def test_attack(benchmark, gate, contest, library, name, peer, rounds):
    our_scores, their_scores = [], []
    # In turns, so that a change in the machine's load meets both sides.
    benchmark.pedantic(
        lambda: our_scores.append(contest.ours(name)), setup=lambda: their_scores.append(library(peer)), rounds=rounds
    )
    ours, theirs = (min(scores, key=lambda score: score.seconds) for scores in (our_scores, their_scores))
    benchmark.extra_info.update(ours=ours._asdict(), library=theirs._asdict())
    assert theirs.robust >= 10, "the workload must keep enough images to cost something"
    gate(
        extra_robust=ours.robust - theirs.robust,
        pass_ratio=ours.passes / theirs.passes,
        time_ratio=ours.seconds / theirs.seconds,
    )
