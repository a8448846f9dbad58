"""Runs jobs on this machine, in one process per GPU or share of the cores."""

import math
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import torch

from bench.errors import say
from bench.experiment import imports
from bench.experiment.config import Resources
from bench.machine import crashes, cuda
from bench.measuring.accuracy import forecast
from bench.models.runtime import Runtime
from bench.running.executors.worker import Worker
from bench.store.manifest import Job, Manifest
from bench.store.plan import WHOLE_JOB, ModelPlan
from bench.store.store import Store
from bench.views.status import Progress

MAX_DEATHS = 3
# Less work than this isn't worth starting processes for.
MIN_POOL_SECONDS = 15
WORKER_START_SECONDS = 5
# What each further thread of one worker adds, in cores. An attack's own steps and its small batches use only one.
THREAD_GAIN = 0.3

Work = tuple[Job, ModelPlan]


def count_workers(resources: Resources, runtime: Runtime, progress: Progress, large_images: bool = False) -> int:
    worthwhile = sum(progress.seconds_left.values()) >= MIN_POOL_SECONDS
    default = (len(gpus(resources, runtime)) or runtime.cores) if worthwhile else 1
    if large_images and runtime.device.type == "cpu":
        # Each would take gigabytes, and one keeps several cores busy on such images.
        default = min(default, math.ceil(runtime.cores / runtime.threads))
    return max(1, min(resources.workers or default, len(progress.unfinished)))


def expected_seconds(resources: Resources, runtime: Runtime, progress: Progress, workers: int) -> float:
    """Workers beyond the number of GPUs or cores only take turns."""
    lanes = min(workers, len(gpus(resources, runtime)) or runtime.cores)
    seconds = forecast.makespan(sorted(progress.seconds_left.values(), reverse=True), lanes)
    threads = replace(runtime, cores=max(1, runtime.cores // workers)).threads
    return seconds / (1 + THREAD_GAIN * (threads - 1)) + (WORKER_START_SECONDS if workers > 1 else 0)


def gpus(resources: Resources, runtime: Runtime) -> list[str]:
    if runtime.device.type != "cuda":
        return []
    if ":" in resources.device:
        return [str(runtime.device)]
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def execute(
    store: Store, manifest: Manifest, runtime: Runtime, work: list[Work], workers: int, refresh: Callable[[], None]
) -> list[Work]:
    """Returns the work that is left for this process, if the GPUs admit no other."""
    names, cores = gpus(manifest.resources, runtime) or ["cpu"], max(1, runtime.cores // workers)
    files = tuple(imports.files_run().items())
    slots = [Worker(store.root, manifest.id, names[slot % len(names)], cores, files) for slot in range(workers)]
    others = set(multiprocessing.active_children())
    try:
        return _run_pool(store, manifest, deque(work), slots, refresh)
    finally:
        for child in set(multiprocessing.active_children()) - others:
            child.kill()


def _run_pool(
    store: Store, manifest: Manifest, queue: deque[Work], slots: list[Worker], refresh: Callable[[], None]
) -> list[Work]:
    # A pool for each worker: one death breaks a whole pool, and shouldn't cost the others their work.
    idle = [(worker, _new_process()) for worker in slots]
    busy: dict[Future[None], tuple[Worker, ProcessPoolExecutor, Work]] = {}
    deaths: Counter[Job] = Counter()
    faults: Counter[tuple[Job, str]] = Counter()
    while busy or (queue and idle):
        while queue and idle:
            # Quick rows finish first. One worker starts from the other end, so that no long job is left for last.
            worker, process = idle.pop()
            work = queue.pop() if worker is slots[0] else queue.popleft()
            try:
                busy[process.submit(worker.run, *work)] = worker, process, work
            except BrokenProcessPool:
                queue.appendleft(work)
                idle.append((worker, _new_process()))
        for future in wait(busy, timeout=0.5, return_when=FIRST_COMPLETED).done:
            worker, process, (job, plan) = busy.pop(future)
            try:
                future.result()
            except cuda.BusyError:
                say(f"{worker.device} admits no further process, so there is one worker fewer.")
                process.shutdown()
                queue.appendleft((job, plan))
                continue
            except crashes.DeviceLostError as error:
                cause, cell = (*error.args, WHOLE_JOB)[:2]
                say(f"A worker's GPU failed ({cause}); starting another.")
                process.shutdown()
                process = _new_process()
                faults[job, cell] += 1
                if faults[job, cell] == crashes.MAX_FAULTS:
                    store.save_failures(manifest, job, store.failures(manifest, job) | {cell: cause})
                if cell != WHOLE_JOB or faults[job, cell] < crashes.MAX_FAULTS:
                    queue.append((job, plan))
            except BrokenProcessPool:
                say("A worker died; starting another.")
                process = _new_process()
                deaths[job] += 1
                if deaths[job] < MAX_DEATHS:
                    queue.append((job, plan))
                else:
                    store.save_failures(manifest, job, {WHOLE_JOB: f"its worker died {MAX_DEATHS} times"})
            idle.append((worker, process))
        refresh()
    return list(queue)


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_follow_parent)


def _follow_parent() -> None:
    """A worker ends with its coordinator, even one that was killed, and leaves Ctrl-C to it."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
