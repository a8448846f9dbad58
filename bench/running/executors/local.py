"""Runs jobs on this machine, in one process per GPU or share of the cores."""

import math
import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from itertools import chain

import torch

from bench.errors import say
from bench.experiment import imports
from bench.experiment.config import Resources
from bench.machine import crashes, cuda
from bench.measuring.accuracy import forecast
from bench.models.runtime import Runtime
from bench.running.budget import Budget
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


@dataclass(frozen=True, eq=False)
class Assignment:
    manifest: Manifest
    job: Job
    plan: ModelPlan
    cheap_only: bool = False

    @property
    def id(self) -> tuple[str, Job]:
        return self.manifest.id, self.job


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


class Pool:
    """Worker processes for all of a command's seeds. They keep their models from one call of `run` to the next."""

    def __init__(self, store: Store, manifest: Manifest, runtime: Runtime, workers: int, budget: Budget) -> None:
        names, cores = gpus(manifest.resources, runtime) or ["cpu"], max(1, runtime.cores // workers)
        files = tuple(imports.files_run().items())
        self.slots = [
            Worker(store.root, manifest.id, names[slot % len(names)], cores, files) for slot in range(workers)
        ]
        self._store, self._budget, self._others = store, budget, set(multiprocessing.active_children())
        # An executor for each worker: one death breaks a whole executor, and shouldn't cost the others their work.
        self._idle = [(worker, _new_process()) for worker in self.slots]
        self._busy: dict[Future[None], tuple[Worker, ProcessPoolExecutor, Assignment]] = {}
        self._queue = deque[Assignment]()
        self._deaths, self._faults = Counter[object](), Counter[object]()

    def run(
        self, work: Sequence[Assignment], refresh: Callable[[], None], later: Sequence[Assignment] = ()
    ) -> list[Assignment]:
        """Returns what is left, if the budget is spent or the GPUs admit no other process.

        A worker that would be idle starts on `later`, and may still be at it when this returns.
        """
        wanted, ahead = {each.id for each in work}, deque(later)
        self._queue.extend(work)
        while True:
            self._hand_out(ahead)
            if not self._busy or (wanted.isdisjoint(self._running) and not self._queue):
                left, self._queue = list(self._queue), deque()
                return left
            self._collect()
            refresh()

    def finish(self) -> None:
        """Waits for what is in flight."""
        while self._busy:
            self._collect()

    def close(self) -> None:
        for child in set(multiprocessing.active_children()) - self._others:
            child.kill()

    @property
    def _running(self) -> set[tuple[str, Job]]:
        return {each.id for _, _, each in self._busy.values()}

    def _hand_out(self, ahead: deque[Assignment]) -> None:
        while self._idle and not self._budget.is_spent:
            worker, process = self._idle[-1]
            # Quick rows finish first. One worker starts from the other end, so that no long job is left for last.
            waiting, running = reversed(self._queue) if worker is self.slots[0] else self._queue, self._running
            each = next((each for each in chain(waiting, ahead) if each.id not in running), None)
            if each is None:
                return
            arguments = each.job, each.plan, each.cheap_only, self._budget.deadline, each.manifest.experiment.seed
            try:
                self._busy[process.submit(worker.run, *arguments)] = worker, process, each
            except BrokenProcessPool:
                self._idle[-1] = worker, _new_process()
                continue
            self._idle.pop()
            (self._queue if each in self._queue else ahead).remove(each)

    def _collect(self) -> None:
        for future in wait(self._busy, timeout=0.5, return_when=FIRST_COMPLETED).done:
            worker, process, each = self._busy.pop(future)
            try:
                future.result()
                self._budget.has_progressed = True
            except cuda.BusyError:
                say(f"{worker.device} admits no further process, so there is one worker fewer.")
                process.shutdown()
                self._queue.appendleft(each)
                continue
            except crashes.DeviceLostError as error:
                process.shutdown()
                process = _new_process()
                self._after_fault(each, *error.args)
            except BrokenProcessPool:
                process = _new_process()
                self._after_death(each)
            self._idle.append((worker, process))

    def _after_fault(self, each: Assignment, cause: str, cell: str = WHOLE_JOB) -> None:
        say(f"A worker's GPU failed ({cause}); starting another.")
        self._faults[each.id, cell] += 1
        if self._faults[each.id, cell] == crashes.MAX_FAULTS:
            self._store.add_failure(each.manifest, each.job, cell, cause)
        if cell != WHOLE_JOB or self._faults[each.id, cell] < crashes.MAX_FAULTS:
            self._queue.append(each)

    def _after_death(self, each: Assignment) -> None:
        say("A worker died; starting another.")
        self._deaths[each.id] += 1
        if self._deaths[each.id] < MAX_DEATHS:
            self._queue.append(each)
        else:
            self._store.add_failure(each.manifest, each.job, WHOLE_JOB, f"its worker died {MAX_DEATHS} times")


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
