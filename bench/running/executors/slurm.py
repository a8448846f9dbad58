"""Runs jobs as Slurm arrays, through submitit. Progress is judged by the store: not every cluster has `sacct`."""

import getpass
import math
import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TypeGuard

import bench
from bench.errors import InputError, one_line, say
from bench.experiment import imports
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.executors.slurm_task import Task
from bench.running.executors.worker import Worker
from bench.store.cache import Cache
from bench.store.manifest import BLOCK, Job, Manifest
from bench.store.plan import WHOLE_JOB, ModelPlan
from bench.store.record import Record
from bench.store.store import Store
from bench.views import status

POLL_SECONDS = 2
MAX_FRUITLESS_ROUNDS = 3
MAX_REQUEUES = 1000


class Submission(Record):
    job_ids: list[str] = []


def require_cluster(results: Path) -> None:
    if find_spec("submitit") is None:
        raise InputError('--executor slurm needs the `slurm` extra: pip install ".[slurm]" in the checkout.')
    if not all(shutil.which(command) for command in ("sbatch", "squeue")):
        raise InputError("--executor slurm needs sbatch and squeue on the PATH. Run it on the cluster's login node.")
    if set(str(results)) & set("%\\\n"):
        raise InputError(f"Slurm reads % and \\ in a log's path as patterns. Choose an --out other than {results}.")


def execute(
    store: Store,
    manifest: Manifest,
    dry_planner: Callable[[int], Planner] | None,
    redo: Redo,
    detach: bool,
    refresh: Callable[[], None],
    deadline: float = math.inf,
) -> None:
    """Submits what is unfinished, and again whatever a lost or cancelled job leaves.

    With `dry_planner`, the stored plans are checked first. After `deadline`, nothing more begins.
    """
    fruitless, fewest = 0, float("inf")
    for plan in filter(None, store.plans(manifest)):
        store.discard_damaged(plan)
    while True:
        with store.lock(f"slurm-{manifest.id}"):
            if not queued(store, manifest):
                progress = status.survey(store, manifest)
                left = sum(1 + progress.seconds_left[job] for job in progress.unfinished)
                fruitless, fewest = 0 if left < fewest else fruitless + 1, min(left, fewest)
                if fruitless == MAX_FRUITLESS_ROUNDS:
                    for job in progress.unfinished:
                        store.save_failures(
                            manifest, job, {WHOLE_JOB: f"its Slurm jobs ended early; see {_logs(store)}"}
                        )
                    return
                if dry_planner:
                    _forget_doubtful_plans(store, manifest, dry_planner, redo)
                    fewest = float("inf")
                retime = dry_planner is not None and manifest.resources.timing
                if time.time() > deadline or not _submit(store, manifest, redo, retime, deadline):
                    return
                dry_planner, redo = None, Redo()  # both are for the first round
        if detach:
            return
        while queued(store, manifest):
            if time.time() > deadline:
                subprocess.run(["scancel", "--state=PENDING", *_ours(manifest)], capture_output=True, check=False)
            refresh()
            time.sleep(POLL_SECONDS)


def queued(store: Store, manifest: Manifest) -> bool:
    """Whether any of this experiment's Slurm jobs is pending or running. An unanswered question counts as yes."""
    submission = store.load(f"experiments/{manifest.id}/slurm", Submission)
    if submission is None:
        return False
    command = ["squeue", "--noheader", "--format=%F", *_ours(manifest)]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return answer.returncode != 0 or not set(submission.job_ids).isdisjoint(answer.stdout.split())


def _forget_doubtful_plans(store: Store, manifest: Manifest, dry_planner: Callable[[int], Planner], redo: Redo) -> None:
    """A stored plan stands only if this node, which fits nothing, finds the same. Else the cluster makes it again."""
    is_redone = bool(redo.defenses or redo.attacks)
    for model, plan in enumerate(store.plans(manifest)):
        if is_redone or not _is_prepared(plan) or not _still_holds(store, plan, dry_planner(model)):
            store.save_plan(manifest, model, ModelPlan.blank(manifest.experiment))


def _is_prepared(plan: ModelPlan | None) -> TypeGuard[ModelPlan]:
    return plan is not None and all(row.is_planned for row in plan.rows)


def _still_holds(store: Store, plan: ModelPlan, planner: Planner) -> bool:
    if any(row.error for row in plan.rows):
        return False
    return not Cache(store).unreadable(plan.files) and all(
        planner.is_confirmed(now) and [cell.key for cell in now.cells()] == [cell.key for cell in then.cells()]
        for now, then in zip(planner.recall().rows, plan.rows, strict=True)
    )


def _needs_timing(plan: ModelPlan, redo: Redo) -> bool:
    return redo.timing or any(row.timing is None or row.timing.noisy for row in plan.rows if row.columns)


def _submit(store: Store, manifest: Manifest, redo: Redo, retime: bool, deadline: float) -> bool:
    resources, jobs = manifest.resources, status.survey(store, manifest).unfinished
    unprepared = [
        model
        for model, plan in enumerate(store.plans(manifest))
        if (retime and _needs_timing(plan, redo) if _is_prepared(plan) else any(job.model == model for job in jobs))
    ]
    # By name, so that a node whose CUDA fails doesn't go on with one core.
    device = "cuda" if resources.slurm_gpus and resources.device.strip().lower() == "auto" else resources.device
    worker = Worker(store.root, manifest.id, device, files=tuple(imports.files_run().items()))
    once = replace(redo, generation=uuid.uuid4().hex)
    arrays = [[Task(worker, model, redo=once) for model in unprepared]]
    arrays += [
        [
            Task(worker, jobs=part, cheap_only=cheap, deadline=deadline)
            for part in _dealt(each, resources.slurm.array_size)
        ]
        for each, cheap in _in_order(manifest, jobs)
    ]
    ids: list[str] = []
    for tasks in filter(None, arrays):
        ids.append(_submit_array(store, manifest, tasks, after=ids[0] if ids and unprepared else None))
        store.save(f"experiments/{manifest.id}/slurm", Submission(job_ids=ids))
    if ids:
        say(f"Submitted Slurm job {' and '.join(ids)}: {len(unprepared)} model(s) to prepare, {len(jobs)} block(s).")
    return bool(ids)


def _in_order(manifest: Manifest, jobs: list[Job]) -> list[tuple[list[Job], bool]]:
    """The jobs of each array, and whether it runs only their cheap columns. Slurm starts arrays in this order."""
    if all(facts.n <= BLOCK for facts in manifest.models):
        return [(jobs, False)]
    first = [job for job in jobs if job.start == 0]
    return [(first, True), (first, False), (jobs[len(first) :], False)]


def _dealt(jobs: list[Job], elements: int) -> list[tuple[Job, ...]]:
    """In consecutive runs, so that the order holds on a cluster that starts few elements at a time."""
    count = min(elements, len(jobs))
    return [tuple(jobs[len(jobs) * each // count : len(jobs) * (each + 1) // count]) for each in range(count)]


def _submit_array(store: Store, manifest: Manifest, tasks: list[Task], after: str | None) -> str:
    import submitit

    options = manifest.resources.slurm
    executor = submitit.SlurmExecutor(_logs(store), max_num_timeout=MAX_REQUEUES)
    # Without the working folder first on the path, and with this copy of the package even from a plain checkout.
    root = shlex.quote(str(Path(bench.__file__).parent.parent))
    setup = ["export PYTHONSAFEPATH=1"]
    if "site-packages" not in root:
        setup.append(f"export PYTHONPATH={root}${{PYTHONPATH:+:$PYTHONPATH}}")
    executor.update_parameters(
        job_name=_job_name(manifest),
        time=options.minutes,
        partition=options.partition,
        account=options.account,
        gpus_per_node=manifest.resources.slurm_gpus or None,
        cpus_per_task=options.cpus,
        mem=f"{options.memory_gb}G" if options.memory_gb else None,
        array_parallelism=options.array_size,
        dependency=f"afterany:{after}" if after else None,
        signal_delay_s=30,
        setup=setup,
        additional_parameters={"requeue": True},
    )
    try:
        return str(executor.submit_array(tasks)[0].job_id).partition("_")[0]
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the job ({one_line(error)}). Check the --slurm-* options.") from None


def _ours(manifest: Manifest) -> list[str]:
    return [f"--user={getpass.getuser()}", f"--name={_job_name(manifest)}"]


def _job_name(manifest: Manifest) -> str:
    return f"defense-bench-{manifest.id[:8]}"


def _logs(store: Store) -> Path:
    return store.root / "slurm"
