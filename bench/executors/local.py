"""Runs jobs on this machine: in this process, or in one process per GPU or share of the cores."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

import torch

from bench.errors import say
from bench.executors.worker import Worker
from bench.jobs import run_job
from bench.plan import Job, Manifest
from bench.session import Session
from bench.status import Progress

MAX_DEATHS = 3
# Less work than this isn't worth starting processes for.
MIN_POOL_SECONDS = 15


def count_workers(session: Session, progress: Progress) -> int:
    if session.provided:
        return 1  # what exists only in this process's memory can't be sent
    default = len(_gpus(session)) or session.cores
    if sum(progress.seconds_left.values()) < MIN_POOL_SECONDS:
        default = 1
    return max(1, min(session.resources.workers or default, len(progress.unfinished)))


def parallelism(session: Session, workers: int) -> int:
    """Latency is measured on a whole device, so only further devices make the work shorter than its estimate."""
    return min(workers, len(_gpus(session))) or 1


def execute(session: Session, manifest: Manifest, jobs: list[Job], workers: int, refresh: Callable[[], None]) -> None:
    if workers == 1:
        for job in jobs:
            run_job(session, manifest, job, refresh)
        return
    names, cores = _gpus(session) or ["cpu"], max(1, session.cores // workers)
    slots = [Worker(session.store.root, manifest.id, names[slot % len(names)], cores) for slot in range(workers)]
    session.release()
    others = set(multiprocessing.active_children())
    try:
        _run_pool(session, manifest, deque(jobs), slots, refresh)
    finally:
        for child in set(multiprocessing.active_children()) - others:
            child.kill()


def _gpus(session: Session) -> list[str]:
    if session.device.type != "cuda":
        return []
    one = ":" in session.resources.device
    return [str(session.device)] if one else [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _run_pool(
    session: Session, manifest: Manifest, queue: deque[Job], slots: list[Worker], refresh: Callable[[], None]
) -> None:
    # A pool for each worker: one death breaks a whole pool, and shouldn't cost the others their work.
    idle = [(worker, _new_process()) for worker in slots]
    busy: dict[Future[None], tuple[Worker, ProcessPoolExecutor, Job]] = {}
    deaths: Counter[Job] = Counter()
    while queue or busy:
        while queue and idle:
            (worker, process), job = idle.pop(), queue.popleft()
            try:
                busy[process.submit(worker.run, job)] = worker, process, job
            except BrokenProcessPool:
                queue.appendleft(job)
                idle.append((worker, _new_process()))
        for future in wait(busy, timeout=0.5, return_when=FIRST_COMPLETED).done:
            worker, process, job = busy.pop(future)
            try:
                future.result()
            except BrokenProcessPool:
                say("A worker died; starting another.")
                process = _new_process()
                deaths[job] += 1
                if deaths[job] < MAX_DEATHS:
                    queue.append(job)
                else:
                    session.store.save_failures(manifest, job, {"*": f"its worker died {MAX_DEATHS} times"})
            idle.append((worker, process))
        refresh()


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
