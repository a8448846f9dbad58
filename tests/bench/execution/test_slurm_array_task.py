"""A task of a Slurm array, called here as submitit would call it."""

import json
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from bench.config import suite
from bench.errors import InputError
from bench.execution import validation
from bench.execution.executors import slurm
from bench.execution.executors.worker import Worker
from bench.execution.run import Run
from bench.store.redo import Redo
from bench.store.store import Store
from tests import helpers
from tests.helpers import cli, records

pytestmark = pytest.mark.usefixtures("no_forecast")


@pytest.fixture
def submit(toy, monkeypatch):
    """Begins an experiment, and returns the arrays that it would submit."""

    def submit(redo=Redo(), **flags):
        flags = {"models": toy[1], "data": toy[3], "eps": toy[5], "n": 10, "attacks": "pgd@steps=1"} | flags
        experiment, resources = suite.resolve(None, flags | {"timing": False})
        run = validation.validate(Run.draft(Store(Path("results")), experiment, resources, torch.device("cpu")))
        run.store.begin(run.manifest)
        arrays = []
        monkeypatch.setattr(slurm, "_submit_array", lambda run, tasks, after: arrays.append(tasks) or "1")
        slurm.submit_unfinished(run, redo)
        return arrays

    return submit


def requeued(task, monkeypatch, seconds):
    """What submitit requeues, where the task has run for that long and stored nothing."""
    with monkeypatch.context() as patch:
        for step in ("plan_model", "run_job", "audit_block"):
            patch.setattr(Worker, step, lambda *_, **__: None)
        task()
        patch.setattr(time, "time", partial(float, time.time() + seconds))
        return getattr(task.checkpoint(), "function", None)


def test_arrays_come_breadth_first(submit):
    _, *job_arrays = submit(n=1200, defenses="antiadv", slurm={"array_size": 2})
    arrays = [[(task.cheap_only, job.start) for task in array for job in task.jobs] for array in job_arrays]
    assert arrays == [[(True, 0)] * 2, [(False, 0)] * 2, [(False, 500)] * 2 + [(False, 1000)] * 2]


@pytest.mark.parametrize(("array", "cause"), [(0, "fitting"), (1, "one stage")])
def test_what_outlasts_the_time_limit_three_times_fails_and_says_what_to_raise(submit, monkeypatch, array, cause):
    arrays = submit(device="cpu")
    if array:
        arrays[0][0]()
    task = arrays[array][0]
    for seconds in [4 * 3600, 60, 60, 60, 4 * 3600]:  # pre-emption doesn't count
        task = requeued(task, monkeypatch, seconds)
        assert not records()[0]["failed"]
    assert (requeued(task, monkeypatch, 4 * 3600) is None) == (array == 0)
    message = records()[0]["failed"]["clean"]
    assert message.startswith(cause)
    assert "Raise --slurm-minutes, which is 240" in message


def test_a_job_that_stores_something_each_time_is_requeued_for_good(submit, monkeypatch):
    (prepare,), (task,) = submit(device="cpu")
    prepare()
    task.fruitless_tries = 2
    task()
    monkeypatch.setattr(time, "time", partial(float, time.time() + 4 * 3600))
    assert task.checkpoint().function.fruitless_tries == 0


def test_a_requeued_job_does_not_redo_again(submit):
    (prepare,), (task,) = submit(Redo(defenses=frozenset({"none"})), device="cpu")
    prepare()
    task()
    stored = helpers.attacked()
    prepare()
    task()
    assert helpers.attacked() == stored


def test_a_node_whose_cuda_fails_says_so_and_computes_nothing(submit, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    (prepare,), _ = submit()
    with pytest.raises(InputError):
        prepare()
    assert "can't use its GPU" in records()[0]["failed"]["clean"]
    assert cli("status").status == 1
    assert helpers.written() == {}


@pytest.mark.slow
@pytest.mark.usefixtures("short_search")
def test_whoever_finishes_a_block_audits_it_as_a_local_run_would(submit, toy):
    defense = f"{helpers.PLUGINS}:Blinkers"
    model = f"{helpers.MODELS}:fragile"
    (prepare,), _, first, rest = submit(device="cpu", n=520, models=model, defenses=defense, attacks="fast")
    for task in [prepare, *first]:
        task()
    early = json.loads(cli("report", "--so-far", "--format", "json").out)[1]
    assert early["n"] == 500
    assert early["verdict"] == "better"
    for task in rest:
        task()
    flags = [*toy, "--models", model, "--n", 520, "--defenses", defense, "--attacks", "fast", "--no-timing"]
    helpers.run(*flags, out="local")
    assert helpers.attacked().keys() <= helpers.attacked("local").keys()
    helpers.run(*flags)
    assert helpers.samples().equals(helpers.samples("local"))
