import functools
import gc
import math
import os
import shutil
from dataclasses import replace

import pytest
import torch
import typer.main
from hypothesis import settings

from attacks.search import schedule
from bench.evaluation.timing import stopwatch
from bench.execution.planning import forecast
from bench.export.mlflow import database
from bench.machine import contention
from benchmarks.emulated_gpu import emulated_gpu
from tests import helpers
from tests.file_server import serving

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Nearly every test in these makes several whole runs, as those in end_to_end do.
WHOLE_RUNS = {
    f"test_{name}.py"
    for name in ("export", "forgery", "safety", "breadth_first", "isolation", "resuming", "slow_defenses", "many_runs")
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "end_to_end" or item.path.name in WHOLE_RUNS:
            item.add_marker("slow")
    items.sort(key=lambda item: item.get_closest_marker("first") is None)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of PyTorch and MLflow


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["DEFENSE_BENCH_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID"):
        os.environ.pop(f"MLFLOW_{name}", None)
    torch.set_num_threads(1)
    typer.main.get_command = functools.cache(typer.main.get_command)  # or each call of `cli` builds every command again


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # Tests run side by side, so every timing would count as disturbed. test_timing.py puts these back.
    monkeypatch.setattr(stopwatch, "MAX_REPEATS", 3)
    monkeypatch.setattr(stopwatch, "MAX_WAITING", math.inf)
    monkeypatch.setattr(stopwatch, "MAX_SPREAD", math.inf)
    monkeypatch.setattr(contention, "MIN_CORE_SHARE", 0)
    monkeypatch.setattr(contention, "SPIN_SECONDS", 0)
    monkeypatch.setattr(forecast, "MAX_TRIAL_SECONDS", 0)
    # Idle threads spin, which starves the tests that run beside this one.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COLUMNS", "2000")  # so that no sentence of a report is wrapped


@pytest.fixture
def toy(tmp_path):
    """Flags for a linear model on its own data."""
    return helpers.toy_flags(tmp_path / "toy")


@pytest.fixture
def no_forecast(monkeypatch):
    """For tests that aren't about it: on a toy model, the forecast's trials cost as much as the attacks."""
    monkeypatch.setattr(forecast, "measure_pace", lambda *_: forecast.pace_from(None))


@pytest.fixture
def short_search(monkeypatch):
    """For `fast`, its adaptive forms and the hints. On a linear model their first step is already exact."""
    monkeypatch.setattr(schedule, "PHASES", tuple(replace(each, steps=2, cuts=()) for each in schedule.PHASES))


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("reports.render.plots.draw_all", lambda *_: [])


@pytest.fixture(scope="session")
def _empty_database(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    database.create(file)
    return file


@pytest.fixture
def mlflow_database(_empty_database, tmp_path):
    """An empty one in `results`, as MLflow takes over a second to build its tables."""
    (tmp_path / "results").mkdir(exist_ok=True)
    shutil.copy(_empty_database, tmp_path / "results")


@pytest.fixture
def file_server(monkeypatch):
    """A local server in place of the model hub, Google Drive and CIFAR's site."""
    with serving() as server:
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda name, file, **_: f"{server.url}/hub/{name}/{file}")
        monkeypatch.setattr("bench.models.loaders.zoo.DRIVE_URL", server.url + "/drive?id={}")
        monkeypatch.setattr("bench.data.cifar.ARCHIVE_SITE", server.url)
        monkeypatch.setattr("bench.machine.downloads.TIMEOUT_SECONDS", 0.5)
        monkeypatch.setattr("bench.machine.downloads.PAUSES_SECONDS", (0, 0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def shared():
    if not helpers.SHARED.is_dir():
        pytest.skip("needs the CIFAR images, models and reference results in ../shared")
    return helpers.SHARED


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    from tests.image_text import save_tiny_clip  # transformers takes seconds to import

    return save_tiny_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def gpu():
    with emulated_gpu(count=2) as emulated:
        yield emulated
