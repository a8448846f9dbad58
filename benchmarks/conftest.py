"""The options, fixtures and closing summary of `tox -e bench`."""

import os

import pytest

from bench.machine import contention, devices
from benchmarks import workload
from benchmarks.baseline import Baseline
from benchmarks.contest import Contest

BASELINE = pytest.StashKey[Baseline]()
FIGURES = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
    parser.addoption("--update-baseline", action="store_true", help="store this run's counts, if all of it passes")
    parser.addoption("--reference", metavar="COMMIT", help="hold times to this commit, not to baseline.json's")


def pytest_configure(config):
    os.environ["OMP_NUM_THREADS"] = "1"  # so that the counts are the same on any number of cores
    config.stash[BASELINE] = Baseline()
    config.stash[FIGURES] = []


def pytest_sessionfinish(session, exitstatus):
    if session.config.getoption("--update-baseline"):
        session.config.stash[BASELINE].save_if_passed(exitstatus)


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash[FIGURES]:
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def contest(tmp_path_factory):
    """Runs attacks on the small network, which is trained here once."""
    devices.keep_freed_memory()  # for every benchmark alike, whichever runs first
    flags = workload.write(tmp_path_factory.mktemp("workload"), "small", devices.pick("auto"), batches=300)
    return Contest(flags, contention.undisturbed_clock)


@pytest.fixture(scope="session")
def reference_commit(pytestconfig):
    """The commit that times are held to."""
    return pytestconfig.getoption("--reference") or pytestconfig.stash[BASELINE].reference_commit


@pytest.fixture
def show(request):
    """A function that adds a line of this test's figures to the closing summary."""
    return lambda text: request.config.stash[FIGURES].append(f"{request.node.name}: {text}")


@pytest.fixture
def hold_to_baseline(request, show):
    """A function that takes this test's counts by kind, and fails the test if any is worse than the baseline's."""

    def check(**counts):
        show(", ".join(f"{kind} {count:g}" for kind, count in counts.items()))
        allow_new = request.config.getoption("--update-baseline")
        assert request.config.stash[BASELINE].regressions(request.node.name, counts, allow_new) == []

    return check
