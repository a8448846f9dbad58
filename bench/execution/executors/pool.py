"""Worker processes on this machine, one for each GPU or share of the cores."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from bench.errors import say
from bench.execution.budget import Budget
from bench.execution.executors.worker import Worker
from bench.execution.run import Run
from bench.machine import crashes, cuda
from bench.machine.crashes import SupervisedProcess
from bench.store.manifest import Job, Manifest
from bench.store.plan import WHOLE_JOB, ModelPlan
from bench.store.status import unfinished_cells
from bench.store.store import Store


@dataclass(frozen=True, eq=False)
class Assignment:
    """A job of one seed's experiment, with the plan to run it by."""

    manifest: Manifest
    job: Job
    plan: ModelPlan
    cheap_only: bool = False

    @property
    def id(self) -> tuple[str, Job]:
        """What tells this job from all others, even under another seed, so that two workers never get it at once."""
        return self.manifest.id, self.job

    def has_work(self, store: Store) -> bool:
        """Whether the job still has a step (cell) that is neither stored nor failed, and so is worth a worker.

        With `cheap_only`, the expensive attacks and the audit's adaptive ones don't count: a first table comes before
        them.
        """
        failures = store.failures(self.manifest, self.job)
        return bool(unfinished_cells(store, self.plan, self.job, failures, cheap_only=self.cheap_only))


def gpu_names(run: Run) -> list[str]:
    """The GPUs that a run's workers are spread over: the one that `--device` names, or all. Empty on a CPU."""
    if run.runtime.device.type != "cuda":
        return []
    if ":" in run.manifest.resources.device:  # such as "cuda:1"
        return [str(run.runtime.device)]
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


class Pool:
    """The workers of a command, for all its seeds. They keep their models from one job to the next."""

    def __init__(self, run: Run, size: int, budget: Budget) -> None:
        """Sets up `size` idle worker processes, which are spread over the GPUs and share the cores equally.

        `_workers` has each process's settings, `_busy` the job that it is at, and `_queue` the jobs that wait.
        """
        self._store = run.store
        self._budget = budget
        devices = gpu_names(run) or ["cpu"]
        cores = max(1, run.runtime.cores // size)
        self._workers = {
            SupervisedProcess(): Worker.for_run(run, devices[index % len(devices)], cores) for index in range(size)
        }
        self._idle = list(self._workers)
        self._busy: dict[SupervisedProcess, Assignment] = {}
        self._queue = deque[Assignment]()

    def run(
        self, work: Sequence[Assignment], refresh: Callable[[], None], later: Sequence[Assignment] = ()
    ) -> list[Assignment]:
        """Has the worker processes do `work`, and waits for it.

        Returns the jobs that were never started, because `--budget` ran out or no worker could get a GPU.

        Args:
            work: The jobs to wait for, the quickest first.
            refresh: Called often, to show progress.
            later: Jobs for a worker that would otherwise be idle. It may still be at one when this returns.
        """
        awaited = {assignment.id for assignment in work}
        spare = deque(later)
        self._queue.extend(work)
        self._hand_out(spare)
        # Wait while any job of `work` is queued or running, but not for those of `later`.
        while self._busy and (self._queue or not awaited.isdisjoint(self._running_ids())):
            self._collect()
            refresh()
            self._hand_out(spare)
        left = list(self._queue)
        self._queue.clear()
        return left

    def finish(self) -> None:
        """Waits for the running jobs and starts no more, so that a run that is out of time loses no work."""
        while self._busy:
            self._collect()

    def close(self) -> None:
        """Kills the worker processes, even in mid-job, so that none outlives the command."""
        for process in self._workers:
            process.kill()

    def _running_ids(self) -> set[tuple[str, Job]]:
        """The ids of the jobs that workers are at now, which must be waited for and not handed out again."""
        return {assignment.id for assignment in self._busy.values()}

    def _hand_out(self, spare: deque[Assignment]) -> None:
        """Gives each idle worker a job from the queue, until `--budget` runs out.

        `spare` has jobs that nobody waits for yet, which keep a worker busy when the queue has none for it.
        """
        while self._idle and not self._budget.is_spent:
            process = self._idle[-1]
            # The queue has the quickest jobs first. One worker takes from its end, so no long job is left for last.
            takes_longest = process is next(iter(self._workers))
            waiting = [*(reversed(self._queue) if takes_longest else self._queue), *spare]
            running = self._running_ids()
            assignment = next((each for each in waiting if each.id not in running), None)
            if assignment is None:
                return
            (self._queue if assignment in self._queue else spare).remove(assignment)
            self._start(self._idle.pop(), assignment)

    def _start(self, process: SupervisedProcess, assignment: Assignment) -> None:
        """Sends a job to an idle worker process and marks that as busy, without waiting for the result."""
        job = assignment.job
        call = partial(
            self._workers[process].run_job,
            job,
            assignment.plan,
            seed=assignment.manifest.experiment.seed,
            cheap_only=assignment.cheap_only,
            deadline=self._budget.deadline,
        )
        # If the process dies outside any attack, the error blames this `name`.
        process.submit(
            call, name=f"starting a worker on {assignment.manifest.row_name(job.model_index, job.defense_index)}"
        )
        self._busy[process] = assignment

    def _collect(self) -> None:
        """Waits a moment for jobs to end, and makes their workers idle again.

        A job that kills its process outside any attack is recorded as failed as a whole. One whose GPU admits no
        further process goes back in the queue, and its worker is dropped. Any other error is raised here.
        """
        for process in crashes.wait_for_any(list(self._busy)):
            assignment = self._busy.pop(process)
            try:
                process.raise_error()
                self._budget.has_progressed = True
            except crashes.CrashError as error:
                self._store.add_failure(assignment.manifest, assignment.job, WHOLE_JOB, str(error))
            except cuda.BusyError:
                say(f"{self._workers[process].device} admits no further process, so there is one worker fewer.")
                process.kill()
                self._queue.appendleft(assignment)
                continue
            self._idle.append(process)
