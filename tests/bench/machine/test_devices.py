import os
import sys
import threading
from pathlib import Path

import psutil
import torch

from bench.machine import devices
from tests import helpers


def test_timing_waits_until_nothing_else_of_ours_uses_the_device():
    events, cpu = [], torch.device("cpu")
    script = "import sys, torch, pathlib; from bench.machine import devices\n"
    script += "with devices.using(torch.device('cpu'), pathlib.Path.cwd()): print(flush=True); input()"
    worker = psutil.Popen(
        [sys.executable, "-c", script], stdin=-1, stdout=-1, env=os.environ | {"PYTHONPATH": helpers.ROOT}
    )
    worker.stdout.readline()

    def clock():
        with devices.using(cpu, Path.cwd(), alone=True):
            events.append("timed")

    with devices.using(cpu, Path.cwd()):
        events.append("shared")
    thread = threading.Thread(target=clock)
    thread.start()
    thread.join(0.5)
    events.append("worker ends")
    worker.communicate(b"\n")
    thread.join()
    assert events == ["shared", "worker ends", "timed"]
