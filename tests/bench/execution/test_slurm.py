import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.config import suite
from tests import helpers
from tests.helpers import PLUGINS, refusal, run, samples

# Runs beside the cluster, in its network namespace: cancels one element of the array, and pre-empts the other.
DRIVER = """
import subprocess, sys
from pathlib import Path
from tests.helpers import finish, start, wait_for

flags, out = sys.argv[1:], sys.argv[-1]
detached = finish(start("run", *flags, "--detach"))
assert detached.status == 0, detached
waiting = start("run", *flags)
wait_for(lambda: len(list(Path().glob("held-*"))) == 2 or waiting.poll() is not None)
assert "2 running" in finish(start("status", "--out", out)).out, finish(waiting)
elements = subprocess.check_output(["squeue", "-h", "-r", "-t", "running", "-o", "%i"], text=True).split()
subprocess.run(["scancel", elements[0]], check=True)
subprocess.run(["scancel", "--signal=USR2", elements[1]], check=True)
for element, sign in zip(elements, ["State=CANCELLED", "Restarts=1"]):
    wait_for(lambda: sign in subprocess.check_output(["scontrol", "show", "job", element], text=True), pause=1)
Path("hold").unlink()
result = finish(waiting)
assert result.status == 0, result
assert result.err.count("Submitted") == 1, result.err
again = finish(start("run", *flags))
# A cluster that was too busy to time a row is asked to time it again, but to attack nothing.
assert again.status == 0 and ("Submitted" not in again.err or " 0 block(s)" in again.err), again
"""


@pytest.mark.slow
@pytest.mark.first
def test_a_real_slurm_gives_the_same_verdicts_though_jobs_are_cancelled_and_preempted(toy, shared):
    if not shutil.which("slurmctld") or os.geteuid() != 0:
        pytest.skip("needs Slurm's daemons, and root to start them")
    flags = [*toy, "--n", 600, "--defenses", "antiadv", "--attacks", f"apgd-ce,transfer,{PLUGINS}:Held"]
    cluster = ["--executor", "slurm", "--slurm-partition", "test", "--device", "cpu", "--slurm-memory-gb", 2]
    out = 'R&D\'s "résultats" $HOME'
    Path("hold").touch()
    Path("attacks.py").write_text("raise RuntimeError('the wrong one')")
    command = [shared / "tools/with-slurm", sys.executable, "-P", "-c", DRIVER, *flags, *cluster, "--out", out]
    environment = os.environ | {"PYTHONPATH": str(helpers.ROOT)}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    run(*flags)
    assert samples(out).equals(samples())
    assert len(helpers.mlflow_runs(f"sqlite:///{Path(out).absolute()}/mlflow.db")[1]) == 2


@pytest.mark.parametrize(("flags", "gpus"), [({}, 1), ({"device": "CPU"}, 0), ({"slurm": {"gpus": 0}}, 0)])
def test_a_job_on_the_cpu_asks_for_no_gpu(flags, gpus):
    assert suite.resolve("demo", flags)[1].slurm_gpus == gpus


def test_without_slurm_the_executor_is_refused(toy, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch" in refusal("run", *toy, "--executor", "slurm")
