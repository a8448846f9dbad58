"""`tox -e bench`. Each figure is a count, or a ratio to a peer that is measured in the same test."""

from functools import cache, partial

import pytest
import torch

from bench.fitting.fitter import run_fit
from bench.fitting.shared_work import SharedWork
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.store.cache import Cache
from benchmarks import timing
from defenses import sodef


@pytest.fixture(autouse=True)
def _shorter_sodef(monkeypatch):
    """A third of its steps, so that a change in their number still shows."""
    monkeypatch.setattr(sodef, "MIN_EPOCH_IMAGES", {name: n // 3 for name, n in sodef.MIN_EPOCH_IMAGES.items()})


@pytest.fixture(scope="module")
def first_library_run(contest):
    """Its counts are the same every time."""
    return cache(contest.library)


def fit(run):
    work = SharedWork(Cache(run.store), run.loader[0], run.runtime, "")
    with devices.arithmetic():
        return run_fit(run.plugins.defenses[-1], work, run.experiment.threats[0])


def timed(device, function, *arguments):
    return partial(devices.undisturbed_seconds, partial(function, *arguments), device)


@pytest.mark.benchmark(group="inference")
@pytest.mark.parametrize("name", timing.PASSES)
def test_inference(benchmark, gate, contest, name):
    run = contest.draft(defenses=name)
    model_and_data = run.loader[0]
    fitted = fit(run)
    defended = DefendedModel(run.runtime, model_and_data, fitted.defense, fitted.fitted.state)
    model = defended.module()
    (images, labels) = model_and_data.batch(slice(250))
    with torch.no_grad(), devices.arithmetic(), devices.seeded(0):
        correct = int((model(images).argmax(1) == labels).sum())
        passes = (defended.passes.forward + defended.passes.backward) / len(images)
        ours = timed(model_and_data.device, model, images)
        peer = timed(model_and_data.device, timing.bare_prediction, name, model_and_data.network, images)
        benchmark.pedantic(ours, rounds=2)
        turns = max(3, round(41 / passes))
        gate(correct=correct, passes=passes, measure_time_ratio=partial(timing.time_ratio, ours, peer, turns))


@pytest.mark.benchmark(group="fit")
@pytest.mark.parametrize(("name", "turns"), [("rfi", 5), ("sodef", 1)])
def test_fit(benchmark, gate, contest, name, turns):
    """RFI's peer is one pass of the model over the training split."""
    model_and_data = contest.draft().loader[0]

    @torch.no_grad()
    def one_pass():
        for images in model_and_data.train.images().split(250):
            model_and_data.network(images.to(model_and_data.device)).cpu()

    def fresh_run():
        run = contest.draft(defenses=name)
        # They load on first use, which is no part of the fit.
        _ = run.plugins.defenses, run.loader[0].head, run.loader[0].train.images()
        return run

    def ours():
        return timed(model_and_data.device, fit, fresh_run())()

    peer = timed(
        model_and_data.device, one_pass if name == "rfi" else partial(timing.small_training, model_and_data.device)
    )
    with devices.arithmetic():
        benchmark.pedantic(fit, (fresh_run(),))
        gate(measure_time_ratio=partial(timing.time_ratio, ours, peer, turns))


@pytest.mark.benchmark(group="attacks")
@pytest.mark.parametrize(
    ("name", "peer", "timed_beside", "turns"),
    [
        pytest.param("apgd-ce", "apgd-ce", "apgd-ce", 3, id="apgd-ce"),
        pytest.param("apgd-dlr", "apgd-dlr", "apgd-dlr", 3, id="apgd-dlr"),
        pytest.param("pgd", "apgd-ce", "apgd-ce", 3, id="pgd"),
        pytest.param("autoattack", "autoattack", "autoattack", 1, id="autoattack"),
        # AutoAttack takes too long to run in turns with these.
        pytest.param("transfer", "autoattack", "apgd-ce", 3, id="transfer"),
        pytest.param("fast", "autoattack", "apgd-ce", 3, id="fast"),
    ],
)
def test_attack(benchmark, gate, contest, first_library_run, name, peer, timed_beside, turns):
    theirs = first_library_run(peer)
    ours = benchmark.pedantic(contest.ours, (name,))
    benchmark.extra_info.update(ours=ours._asdict(), library=theirs._asdict())
    assert theirs.robust >= 10, "the workload must keep enough images to cost something"
    # Where one turn takes minutes, the runs that gave the counts serve as the first measurement.
    known = {"time_ratio": ours.seconds / theirs.seconds} if turns == 1 else {}
    gate(
        extra_robust=ours.robust - theirs.robust,
        pass_ratio=ours.passes / theirs.passes,
        **known,
        measure_time_ratio=lambda: timing.time_ratio(
            lambda: contest.ours(name).seconds, lambda: contest.library(timed_beside).seconds, turns
        ),
    )
