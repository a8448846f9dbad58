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
    """Adds the options that choose what the regression benchmarks compare with: new counts, or another commit."""
    parser.addoption("--update-baseline", action="store_true", help="store this run's counts, if all of it passes")
    parser.addoption("--reference", metavar="COMMIT", help="hold times to this commit, not to baseline.json's")


def pytest_configure(config):
    """Before any benchmark runs, loads the counts that they must match, and starts the list of figures to print."""
    os.environ["OMP_NUM_THREADS"] = "1"  # so that the counts are the same on any number of cores
    config.stash[BASELINE] = Baseline()
    config.stash[FIGURES] = []


def pytest_sessionfinish(session, exitstatus):
    """Under --update-baseline, records this run's counts as those that later runs must match, if all tests passed."""
    if session.config.getoption("--update-baseline"):
        session.config.stash[BASELINE].save_if_passed(exitstatus)


def pytest_terminal_summary(terminalreporter, config):
    """Prints the counts and times that the benchmarks measured, which pytest wouldn't show for tests that pass."""
    for line in config.stash[FIGURES]:
        terminalreporter.write_line(line)


@pytest.fixture(scope="session")
def contest(tmp_path_factory):
    """The object through which benchmarks run and time attacks, all on one small network that is trained here once.

    Its clock leaves out the time lost to other processes, so a busy machine doesn't distort the timings.
    """
    devices.keep_freed_memory()  # a faster malloc, for every benchmark alike, whichever runs first
    # Trains the network on 300 batches of digits, and gives the `run` options that name the saved model and data.
    flags = workload.write(tmp_path_factory.mktemp("workload"), "small", devices.pick("auto"), batches=300)
    return Contest(flags, contention.undisturbed_clock)


@pytest.fixture(scope="session")
def reference_commit(pytestconfig):
    """The earlier commit whose speed the working tree must match: that of --reference, or else baseline.json's."""
    return pytestconfig.getoption("--reference") or pytestconfig.stash[BASELINE].reference_commit


@pytest.fixture
def show(request):
    """A function by which a test adds a line of its measurements to pytest's summary, to be seen even if it passes."""
    return lambda text: request.config.stash[FIGURES].append(f"{request.node.name}: {text}")


@pytest.fixture
def hold_to_baseline(request, show):
    """A function that fails the test if one of its counts, such as model passes, is worse than baseline.json allows."""

    def check(**counts):
        """Notes the test's `counts` for the summary, and fails it if any is too much worse than baseline.json's."""
        show(", ".join(f"{kind} {count:g}" for kind, count in counts.items()))
        allow_new = request.config.getoption("--update-baseline")  # only then may a test have no recorded counts
        assert request.config.stash[BASELINE].regressions(request.node.name, counts, allow_new) == []

    return check
