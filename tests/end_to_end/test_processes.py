"""Real processes: kills, workers, and runs that share a folder."""

import random
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests import fresh_process, helpers
from tests.helpers import PLUGINS, cli, finish, run, samples, start, wait_for, written

WORK = ["--defenses", f"rfi,antiadv,{PLUGINS}:Noise@sigma=0.01", "--eps", 0.04, "--device", "cpu"]


@pytest.mark.first
def test_twenty_kills_change_no_verdict_and_leave_one_finished_run_per_row(toy):
    # 24 pauses, each longer than a kill can come late: however fast the machine, 16 kills leave work to do.
    slow = f"{PLUGINS}:Slow@seconds=0.21,{PLUGINS}:Slow@seconds=0.22"
    flags = [*toy, *WORK, "--attacks", f"apgd-ce,transfer,{slow}", "--workers", 1, "--no-audit"]
    moments = random.Random(0)
    # Importing the libraries afresh for each kill would take most of the time.
    processes = fresh_process.prepared("mlflow.store.tracking.sqlalchemy_store")

    def artifacts():
        return max((folder.stat().st_mtime_ns for folder in Path("results").glob("mlflow-artifacts/*/*")), default=0)

    # Each kill comes a random while after a sign of work, so that none is spent on start-up.
    signs = [lambda before: set(Path("results").glob(".mlflow-*.db")) - before[0]] * 2
    signs += [lambda before: len(written()) > before[1]] * 16
    signs += [lambda before: artifacts() > before[2]] * 2
    for kill, sign in enumerate(signs):
        before = set(Path("results").glob(".mlflow-*.db")), len(written()), artifacts()
        kept = {file: time for file, time in written().items() if "examples" not in file.name}
        process = processes.Process(target=cli, args=("run", *flags))
        process.start()
        wait_for(lambda: sign(before) or not process.is_alive(), pause=0.005)  # noqa: B023
        time.sleep(moments.uniform(0, 0.2 if kill < 18 else 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, kill
        assert written().items() >= kept.items()
        assert Path("results/mlflow.db").exists() == (kill >= 2)
    assert finish(start("run", *flags)).status == 0
    run(*flags, out="unbroken")
    assert samples().equals(samples("unbroken"))
    assert [run.info.status for run in helpers.mlflow_runs()[1]] == ["FINISHED"] * 4


def test_two_workers_give_one_workers_verdicts_though_one_dies(toy):
    flags = [*toy, *WORK, "--n", 520, "--attacks", f"apgd-ce,transfer,{PLUGINS}:Fatal", "--no-tracking"]
    Path("lives").write_text("1")
    result = finish(start("run", *flags, "--workers", 2))
    assert result.status == 0, result.err
    assert "The process died" in result.err
    run(*flags, out="alone")
    assert samples().equals(samples("alone"))


def test_a_job_that_always_kills_its_worker_fails_alone(toy):
    Path("lives").write_text("99")
    result = finish(start("run", *toy, "--n", 600, "--attacks", f"{PLUGINS}:Fatal", "--no-tracking", "--workers", 2))
    assert result.status == 1
    assert "it killed the process" in result.out
    assert "1 done, 0 running, 1 failed" in cli("status").out


def test_a_plugin_that_ends_its_process_fails_its_own_row_and_stdout_stays_clean(toy, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    ways = ["segfault@when=fit", "segfault@when=attack", "hard@when=call", "exit@when=fit", "exit@when=attack"]
    defenses = ",".join([*(f"{PLUGINS}:Crash@how={way}" for way in ways), f"{PLUGINS}:Loud", "rfi"])
    flags = [*toy, "--n", 40, "--attacks", "pgd", "--defenses", defenses, "--no-tracking", "--workers", 1]
    result = finish(start("run", *flags))
    assert result.status == 1, result
    assert "Traceback" not in result.err, result
    assert result.out.startswith("Accuracy")
    assert "chatter" in result.err
    assert "chatter" not in result.out
    base, *crashed, loud, rfi = helpers.records()
    assert all("worst" in row["correct"] for row in (base, loud, rfi))
    for row, cause in zip(crashed, ["SIGSEGV", "SIGSEGV", "exit status 0", "SystemExit", "SystemExit"], strict=True):
        assert cause in row["failed"]["pgd"]
        assert "worst" not in row["correct"]


def test_status_sees_running_work_and_ctrl_c_or_a_kill_leaves_no_worker(toy):
    flags = [*toy, "--attacks", f"{PLUGINS}:Held", "--no-tracking", "--workers", 2]
    Path("hold").touch()
    for stop, exit_status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        # A shell starts background jobs, CI's among them, with Ctrl-C ignored.
        process = start("run", *flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_for(lambda: len(list(Path().glob("held-*"))) == 2)
        status = cli("status").out
        assert "2 running, 0 failed" in status
        assert "Time remaining" in status
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
        result = finish(process)
        assert result.status == exit_status
        assert "Traceback" not in result.err
        wait_for(lambda: all(not w.is_running() or w.status() == psutil.STATUS_ZOMBIE for w in workers))  # noqa: B023
        assert re.search("0 running, 0 failed, [23] left", cli("status").out)
        for marker in Path().glob("held-*"):
            marker.unlink()
    Path("hold").unlink()
    assert run(*flags, "--workers", 1)["none"]["pending"] == []


def test_two_runs_share_a_folder(toy):
    flags = [*toy, "--n", 600, "--attacks", "apgd-ce,transfer", "--device", "cpu", "--defenses"]
    processes = [start("run", *flags, defenses) for defenses in ("rfi", "rfi,tte")]
    results = [finish(process) for process in processes]
    assert [result.status for result in results] == [0, 0], results
    assert ["tte" in result.out for result in results] == [False, True]
    assert len(helpers.mlflow_runs()[1]) == 3
    before = written()
    run(*flags, "rfi,tte")
    run(*flags, "rfi,tte", out="alone")
    assert written() == before
    assert samples().equals(samples("alone"))
