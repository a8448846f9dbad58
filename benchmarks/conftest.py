import os

import pytest

from bench.machine import contention, devices
from benchmarks.contest import Contest
from benchmarks.gate import Gate
from benchmarks.gpu import trained_flags

GATE = pytest.StashKey[Gate]()


def pytest_addoption(parser):
    parser.addoption("--update-baseline", action="store_true", help="store this run's figures, if all of it passes")


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"  # so that the baseline's ratios hold on any number of cores
    config.stash[GATE] = Gate(devices.pick("auto").type)


def pytest_sessionfinish(session, exitstatus):
    if session.config.getoption("--update-baseline"):
        session.config.stash[GATE].save_if_passed(exitstatus)


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[GATE].summary():
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def contest(tmp_path_factory):
    devices.keep_freed_memory()  # for every benchmark alike, whichever runs first
    flags = trained_flags("small", tmp_path_factory.mktemp("workload"), devices.pick("auto"), batches=300)
    return Contest(flags | {"n": 60}, contention.undisturbed_clock)


@pytest.fixture
def gate(request, benchmark):
    def check(measure_time_ratio=None, **figures):
        name = request.node.name
        allow_new = request.config.getoption("--update-baseline")
        regressions = request.config.stash[GATE].regressions(name, figures, allow_new, measure_time_ratio)
        benchmark.extra_info.update(request.config.stash[GATE].measured[name])
        assert not regressions

    return check
