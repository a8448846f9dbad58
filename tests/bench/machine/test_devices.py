import threading
from pathlib import Path

import torch

from bench.machine import devices
from tests import fresh_process


def use_the_cpu(working, done):
    """Holds the CPU's lock as a worker does, from setting `working` until `done` is set."""
    with devices.device_lock(torch.device("cpu"), Path.cwd()):
        working.set()
        done.wait()


def test_timing_waits_until_nothing_else_of_ours_uses_the_device():
    events = []
    cpu = torch.device("cpu")
    processes = fresh_process.prepared()
    working = processes.Event()
    done = processes.Event()
    worker = processes.Process(target=use_the_cpu, args=(working, done), daemon=True)
    worker.start()
    working.wait(60)

    def time_alone():
        with devices.device_lock(cpu, Path.cwd(), alone=True):
            events.append("timed")

    with devices.device_lock(cpu, Path.cwd()):
        events.append("shared")
    thread = threading.Thread(target=time_alone)
    thread.start()
    thread.join(0.5)
    events.append("worker ends")
    done.set()
    worker.join()
    thread.join()
    assert events == ["shared", "worker ends", "timed"]
