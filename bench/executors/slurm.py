"""Runs jobs as Slurm arrays, through submitit. Progress is judged by the store: not every cluster has `sacct`."""

import getpass
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import bench
from bench import fitting, status
from bench.errors import InputError, one_line, say
from bench.executors.worker import Worker
from bench.plan import Job, Manifest, ModelPlan, Record
from bench.prepare import recall
from bench.session import Session
from bench.store import Store

POLL_SECONDS = 2
MAX_FRUITLESS_ROUNDS = 3
MAX_REQUEUES = 1000


class Submission(Record):
    job_ids: list[str] = []


@dataclass(frozen=True)
class Task:
    """One element of an array. Running it again repeats nothing that it finished."""

    worker: Worker
    model: int | None = None
    jobs: tuple[Job, ...] = ()

    def __call__(self) -> None:
        if self.model is not None:
            self.worker.prepare(self.model)
        for job in self.jobs:
            self.worker.run(job)

    def checkpoint(self) -> Any:
        """submitit calls this at pre-emption or the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def require_cluster(results: Path) -> None:
    if find_spec("submitit") is None:
        raise InputError('--executor slurm needs the `slurm` extra: pip install ".[slurm]" in the checkout.')
    if not all(shutil.which(command) for command in ("sbatch", "squeue")):
        raise InputError("--executor slurm needs sbatch and squeue on the PATH. Run it on the cluster's login node.")
    if set(str(results)) & set("%\\\n"):
        raise InputError(f"Slurm reads % and \\ in a log's path as patterns. Choose an --out other than {results}.")


def execute(session: Session, manifest: Manifest, detach: bool, refresh: Callable[[], None]) -> None:
    """Submits what is unfinished, and again whatever a lost or cancelled job leaves."""
    store, fruitless, fewest = session.store, 0, float("inf")
    for plan in filter(None, store.plans(manifest)):
        store.discard_damaged(plan)
    retry = True
    while True:
        with store.lock(f"slurm-{manifest.id}"):
            if not queued(store, manifest):
                progress = status.survey(store, manifest)
                left = sum(1 + progress.seconds_left[job] for job in progress.unfinished)
                fruitless, fewest = 0 if left < fewest else fruitless + 1, min(left, fewest)
                if fruitless == MAX_FRUITLESS_ROUNDS:
                    for job in progress.unfinished:
                        store.save_failures(manifest, job, {"*": f"its Slurm jobs ended early; see {_logs(store)}"})
                    return
                if not _submit(session, manifest, retry):
                    return
        retry = False
        if detach:
            return
        while queued(store, manifest):
            refresh()
            time.sleep(POLL_SECONDS)


def queued(store: Store, manifest: Manifest) -> bool:
    """Whether any of this experiment's Slurm jobs is pending or running. An unanswered question counts as yes."""
    submission = store.load(f"experiments/{manifest.id}/slurm", Submission)
    if submission is None:
        return False
    command = ["squeue", "--noheader", "--format=%F", f"--user={getpass.getuser()}", f"--name={_job_name(manifest)}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.returncode != 0 or not set(submission.job_ids).isdisjoint(answer.stdout.split())


def _submit(session: Session, manifest: Manifest, retry: bool) -> bool:
    store, size = session.store, session.resources.slurm.array_size
    plans = store.plans(manifest)
    unprepared = [
        model for model, plan in enumerate(plans) if plan is None or (retry and _needs_fitting(session, plan))
    ]
    for model in unprepared:
        plans[model] = recall(session, manifest.models[model], model)
    jobs = status.survey(store, manifest, plans).unfinished
    worker = Worker(store.root, manifest.id, session.resources.device)
    ids: list[str] = []
    for tasks in (
        [Task(worker, model) for model in unprepared],
        [Task(worker, jobs=tuple(jobs[element::size])) for element in range(min(size, len(jobs)))],
    ):
        if tasks:
            ids.append(_submit_array(session, manifest, tasks, after=ids[-1] if ids else None))
            store.save(f"experiments/{manifest.id}/slurm", Submission(job_ids=ids))
    if ids:
        say(f"Submitted Slurm job {' and '.join(ids)}: {len(unprepared)} model(s) to prepare, {len(jobs)} block(s).")
    return bool(ids)


def _needs_fitting(session: Session, plan: ModelPlan) -> bool:
    return any(
        row.error or not fitting.load(session.store.state_file(row.fit_key), session.device) for row in plan.rows
    )


def _submit_array(session: Session, manifest: Manifest, tasks: list[Task], after: str | None) -> str:
    import submitit

    options = session.resources.slurm
    executor = submitit.SlurmExecutor(_logs(session.store), max_num_timeout=MAX_REQUEUES)
    # Without the working folder first on the path, and with this copy of the package even from a plain checkout.
    root = shlex.quote(str(Path(bench.__file__).parent.parent))
    setup = ["export PYTHONSAFEPATH=1"]
    if "site-packages" not in root:
        setup.append(f"export PYTHONPATH={root}${{PYTHONPATH:+:$PYTHONPATH}}")
    settings = {
        "job_name": _job_name(manifest),
        "time": options.minutes,
        "partition": options.partition,
        "account": options.account,
        "gpus_per_node": options.gpus or None,
        "cpus_per_task": options.cpus,
        "mem": f"{options.memory_gb}G" if options.memory_gb else None,
        "array_parallelism": options.array_size,
        "dependency": f"afterany:{after}" if after else None,
        "signal_delay_s": 30,
        "setup": setup,
        "additional_parameters": {"requeue": True},
    }
    executor.update_parameters(**{key: value for key, value in settings.items() if value is not None})
    try:
        return str(executor.submit_array(tasks)[0].job_id).partition("_")[0]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the job ({one_line(error)}). Check the --slurm-* options.") from None


def _job_name(manifest: Manifest) -> str:
    return f"defense-bench-{manifest.id[:8]}"


def _logs(store: Store) -> Path:
    return store.root / "slurm"
