import shutil
import statistics
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn

from bench.machine import devices
from benchmarks import timing, timing_driver


def stopwatch_reading(*seconds):
    """A stopwatch that gives these times in order."""
    return iter(seconds).__next__


def test_neither_a_drift_nor_one_stall_moves_the_median_ratio():
    slowness = stopwatch_reading(1, 1, 2, 2, 3, 50, 4, 4, 5, 5)
    ratios = timing.time_ratios(lambda: 2 * slowness(), slowness, max_turns=5)
    assert statistics.median(ratios) == 2


def test_the_two_sides_take_turns_at_going_first():
    calls = []

    def stopwatch_named(name):
        def measure():
            calls.append(name)
            return 1

        return measure

    timing.time_ratios(stopwatch_named("current"), stopwatch_named("reference"), min_turns=2)
    assert calls == ["reference", "current", "current", "reference"]


@pytest.mark.parametrize(
    ("current_seconds", "passes"),
    [
        pytest.param([1, 1], True, id="unchanged"),
        pytest.param([3, 1, 1], True, id="disturbed once"),
        pytest.param([1.3] * 7, True, id="within the margin"),
        pytest.param([1.8] * 7, False, id="slowed"),
        pytest.param([1, 1.8, 1.8, 1, 1.8, 1.8, 1.8], False, id="slowed, and the reference disturbed"),
    ],
)
def test_a_doubtful_ratio_gets_more_turns_and_fails_only_if_it_stays_high(current_seconds, passes):
    ratios = timing.time_ratios(stopwatch_reading(*current_seconds), lambda: 1)
    assert ratios == current_seconds
    assert (statistics.median(ratios) <= timing.MAX_TIME_RATIO) == passes


def test_the_harness_clock_counts_time_asleep_which_cpu_time_would_miss():
    assert devices.undisturbed_seconds(lambda: time.sleep(0.02), torch.device("cpu")) > 0.015


@pytest.mark.skipif(not timing_driver.SCHEDULER_COUNTERS.exists(), reason="needs Linux's scheduler counters")
def test_the_gates_clock_counts_time_asleep_which_cpu_time_would_miss():
    started = timing_driver.busy_clock()
    time.sleep(0.02)
    assert timing_driver.busy_clock() - started > 0.015


@pytest.fixture
def repository():
    """A git repository with one commit, whose file has been edited since."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = Path("repository")
    folder.mkdir()
    (folder / "code.py").write_text("committed")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "First"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    (folder / "code.py").write_text("edited")
    return folder


def test_the_reference_has_the_commits_files_and_not_the_working_trees(repository):
    timing.export_commit("HEAD", Path("reference"), repository)
    assert Path("reference/code.py").read_text() == "committed"


def test_a_commit_that_the_history_lacks_is_an_error_that_names_the_cure(repository):
    with pytest.raises(timing.MissingCommitError, match=r"No time was checked.*--unshallow"):
        timing.export_commit("645b612", Path("reference"), repository)


def test_a_machine_without_git_is_an_error(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(timing.MissingCommitError):
        timing.export_commit("HEAD", Path("reference"))


@pytest.fixture
def workload_file():
    pair = (torch.rand(4, 1, 2, 2), torch.tensor([0, 1, 0, 1]))
    network = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    torch.save({"network": network, "test": pair, "train": pair, "eps": 0.1}, "workload.pt")
    return Path("workload.pt")


@pytest.mark.slow
def test_a_timing_process_reports_an_error_and_goes_on(workload_file):
    with closing(timing.TimingProcess(timing.WORKING_TREE, workload_file, "cpu")) as process:
        with pytest.raises(RuntimeError, match="Missing"):
            process.seconds("time_fit", defense_class="defenses.rfi:Missing")
        assert process.seconds("time_fit", defense_class="defenses.rfi:Rfi") > 0


@pytest.mark.slow
def test_a_timing_process_never_times_the_installed_package_in_place_of_its_trees(workload_file, tmp_path):
    process = timing.TimingProcess(tmp_path, workload_file, "cpu")
    with closing(process), pytest.raises(RuntimeError, match="has ended"):
        process.seconds("time_fit", defense_class="defenses.rfi:Rfi")
