"""The results folder: the one source of truth for tables, plots and MLflow.

store.json                          the format, and which experiment began last
experiments/ID/manifest.json        an experiment's settings, under one seed
experiments/ID/model-N.json         the plan of each of its models
experiments/ID/failures/JOB.json    why a job's cells failed
cells/KEY/                          per-image results, shared by all experiments
fitted/, notes/, probes/            cached fits, timings and probes
locks/
"""

import contextlib
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from bench.errors import InputError
from bench.machine.files import PARTIAL_FILES, lock_beside, write_atomically
from bench.store.cell_folder import CellFolder
from bench.store.checksum import FORMAT
from bench.store.manifest import Job, Manifest, blocks
from bench.store.plan import Failures, ModelPlan, RowPlan
from bench.store.record import Record

RECORD_FOLDERS = ("experiments", "cells", "fitted", "notes", "probes")
"""The subfolders that hold results and cached work."""

BUNDLE_INDEX = "bundle"
"""The name of the record that `export` adds to a results folder, and that makes it a bundle."""

RecordT = TypeVar("RecordT", bound=Record)


class StoreHeader(Record):
    """The content of store.json."""

    format: int
    latest: str | None = None
    """The id of the experiment that began last."""


class Store:
    """The results folder at `root`, which need not exist yet. No result depends on its path, so it can be moved.

    Raises InputError if `root` is a file, or has a newer format than this program reads.
    """

    def __init__(self, root: Path) -> None:
        """Points at the results folder `root`, which need not exist yet.

        Raises InputError if it is a file, or has a newer format than this program can read.
        """
        self.root = root.expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{root} is a file. --out names a folder.")
        # The checksum is ignored here: a later format may check its records in another way.
        with contextlib.suppress(OSError, ValidationError):
            header = StoreHeader.model_validate_json(self.path("store").read_bytes())
            if header.format > FORMAT:
                raise InputError(
                    f"{root} has store format {header.format}; this version reads up to {FORMAT}. Upgrade."
                )

    # Files

    @property
    def read_only(self) -> bool:
        """Whether the results folder exists and this user may not write to it, so that not even a lock can be taken."""
        return self.root.exists() and not os.access(self.root, os.W_OK)

    @property
    def is_bundle(self) -> bool:
        """Whether the folder is an unpacked zip from `export`, and so may be a stranger's."""
        return self.path(BUNDLE_INDEX).exists()

    def path(self, name: str) -> Path:
        """The JSON file of the record `name`, which is a path in the results folder without its suffix."""
        return self.root / f"{name}.json"

    def load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        """Reads the record `name` as a `kind`. None if it is missing or damaged, as every record can be made again."""
        try:
            return kind.from_bytes(self.path(name).read_bytes(), self.root)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def save(self, name: str, record: Record) -> None:
        """Writes `record` as the JSON file `name`, atomically, so that no reader sees half of it."""
        write_atomically(self.path(name), record.to_bytes())

    def lock(self, name: str) -> FileLock:
        """The lock called `name`, which all processes that use this results folder share. It isn't yet acquired."""
        return lock_beside(self.root / "locks" / name)

    def cell(self, key: str) -> CellFolder:
        """The folder of per-image results that one stage of an attack, or another measurement, has under its `key`."""
        return CellFolder(self.root / "cells" / key)

    def state_file(self, key: str) -> Path:
        """The path of the file that holds a defence's fitted tensors under the hash `key`."""
        return self.root / "fitted" / f"{key}.safetensors"

    # Experiments

    def begin(self, manifest: Manifest) -> None:
        """Records that an experiment starts or resumes, before any of its work.

        It becomes the one that `report` shows by default, and whatever failed in it last time gets another try.
        """
        self._require_own_header()
        try:
            self.save(self.manifest_name(manifest.id), manifest)
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InputError(f"Can't write to {self.root}: {error.strerror}. Choose another --out.") from None
        # From here on each model has a plan file, even if blank, so a missing one is damage.
        for model_index, plan in enumerate(self.plans(manifest)):
            if plan is None:
                self.save_plan(manifest, model_index, ModelPlan.blank(manifest.experiment))
            elif plan.finished:  # work may be added now, and its missing results mustn't count as lost
                self.save_plan(manifest, model_index, plan.model_copy(update={"finished": False}))
        self.save("store", StoreHeader(format=FORMAT, latest=manifest.id))
        shutil.rmtree(self.root / "experiments" / manifest.id / "failures", ignore_errors=True)
        self._remove_abandoned_files()

    def _require_own_header(self) -> None:
        """Raises InputError if a folder with no results has a store.json, which must then be its user's."""
        has_results = any(self.root.glob("experiments/*/manifest.json")) or any(self.root.glob("cells/*/*.parquet"))
        if self.path("store").exists() and not has_results and self.load("store", StoreHeader) is None:
            raise InputError(f"{self.path('store')} isn't ours, and would be overwritten. Choose another --out.")

    def _remove_abandoned_files(self, min_age_seconds: float = 3600) -> None:
        """Deletes the half-written files that killed processes left. A recent one may be another run's, and stays."""
        for partial_file in self.root.rglob(PARTIAL_FILES):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - partial_file.stat().st_mtime > min_age_seconds:
                    partial_file.unlink()

    def manifest_name(self, experiment_id: str) -> str:
        """The name, for `load` and `save`, of the record of an experiment's settings and hashes (its manifest)."""
        return f"experiments/{experiment_id}/manifest"

    def manifest(self, experiment_id: str) -> Manifest | None:
        """Reads the stored settings and hashes of the experiment with this id. None if they are missing or damaged."""
        return self.load(self.manifest_name(experiment_id), Manifest)

    def readable_manifests(self) -> list[Manifest]:
        """The stored settings of each experiment in the folder, oldest first, skipping any that are damaged.

        Unlike `manifests`, this accepts a folder with none, as a first run must.
        """
        manifests = [self.manifest(folder.name) for folder in self.root.glob("experiments/*")]
        return sorted(filter(None, manifests), key=lambda manifest: manifest.started)

    def manifests(self) -> list[Manifest]:
        """The stored settings of each undamaged experiment in the folder, oldest first, for commands that read results.

        Raises InputError if there is none, which tells the user whether the folder is empty or damaged.
        """
        if manifests := self.readable_manifests():
            return manifests
        if unreadable := self.unreadable_experiments():
            raise self._lost_manifest_error(unreadable[0])
        raise InputError(f"No results in {self.root}. Use `run` first, or name the folder with --out.")

    def unreadable_experiments(self) -> list[str]:
        """The ids of the experiments that have files here but no readable manifest, so that the user can be told."""
        experiment_ids = {file.parent.name for file in self.root.glob("experiments/*/*.json")}
        return sorted(experiment_id for experiment_id in experiment_ids if self.manifest(experiment_id) is None)

    def latest(self) -> Manifest:
        """The experiment that began last. Raises InputError if that can't be read, rather than give an older one."""
        header = self.load("store", StoreHeader)
        if header and header.latest:
            if manifest := self.manifest(header.latest):
                return manifest
            raise self._lost_manifest_error(header.latest)
        # With no header to say which was last, it may have been any that is unreadable.
        if unreadable := self.unreadable_experiments():
            raise self._lost_manifest_error(unreadable[0])
        return self.manifests()[-1]

    def _lost_manifest_error(self, experiment_id: str) -> InputError:
        """The error to raise for an experiment whose stored settings (its manifest) are missing or damaged."""
        path = self.path(self.manifest_name(experiment_id))
        return InputError(f"{describe_unreadable(path)}.\nThe same `run` command makes it again.")

    def all_seeds_of(self, manifest: Manifest) -> list[Manifest]:
        """The settings of each seed's experiment in the `run` command that `manifest` is from, to report them together.

        `siblings` has all that command's seeds, and is empty if there is just one.
        """
        if not manifest.siblings:
            return [manifest]
        return [manifest.for_seed(seed) for seed in manifest.siblings]

    def commands(self) -> list[list[Manifest]]:
        """The folder's experiments, grouped by the `run` command that made them, oldest first.

        Each seed is stored as an experiment of its own, but users list and select whole commands.
        """
        one_per_command = {manifest.command_id: manifest for manifest in self.manifests()}
        return [self.all_seeds_of(manifest) for manifest in one_per_command.values()]

    def chosen_commands(self, experiment: str | None = None, everything: bool = False) -> list[list[Manifest]]:
        """The `run` commands that the user selects, each as its seeds' experiments. By default, the last one.

        Args:
            experiment: `--experiment`: an id, or the start of one. Raises InputError unless it fits one command.
            everything: `--all`: every command in the folder.
        """
        if everything and experiment is not None:
            raise InputError("--all and --experiment contradict each other. Give one.")
        if everything:
            return self.commands()
        if experiment is None:
            return [self.all_seeds_of(self.latest())]
        prefix = experiment.strip().lower()
        matching = [seeds for seeds in self.commands() if any(manifest.id.startswith(prefix) for manifest in seeds)]
        if len(matching) != 1:
            problem = "Several experiments begin" if matching else "No experiment begins"
            raise InputError(f"{problem} with {experiment!r} in {self.root}. `list experiments` shows their ids.")
        return matching

    def is_superseded(self, experiment_id: str) -> bool:
        """Whether the experiment with this id has results in a format that can be reported, but not resumed.

        A new run of the same command then takes another id, so that it doesn't overwrite them.
        """
        manifest = self.manifest(experiment_id)
        if manifest is None:
            return False
        return any(row.superseded for plan in self.plans(manifest) if plan for row in plan.rows)

    # Plans

    def plan_name(self, manifest: Manifest, model_index: int) -> str:
        """The name, for `load` and `save`, of the record that lists the attacks on one of an experiment's models."""
        return f"experiments/{manifest.id}/model-{model_index}"

    def plan(self, manifest: Manifest, model_index: int) -> ModelPlan | None:
        """Reads a model's plan, which lists each defence's attacks and the keys of their results.

        None if it is missing or damaged.
        """
        return self.load(self.plan_name(manifest, model_index), ModelPlan)

    def plans(self, manifest: Manifest) -> list[ModelPlan | None]:
        """Reads the plan of each of an experiment's models, which lists its attacks and the keys of their results.

        One that is missing or damaged is None.
        """
        return [self.plan(manifest, model_index) for model_index in range(len(manifest.models))]

    def save_plan(self, manifest: Manifest, model_index: int, plan: ModelPlan) -> None:
        """Stores a model's plan of attacks in place of any earlier one, for workers and reports to read."""
        self.save(self.plan_name(manifest, model_index), plan)

    def planned_rows(self) -> Iterator[tuple[Manifest, int, RowPlan]]:
        """What every run in the folder planned for each defence and eps, newest first, to find results to reuse.

        Each comes with its run's settings and its model's index. A defence that failed to fit or was left out has no
        predictions planned (`columns`), and is skipped.
        """
        for manifest in reversed(self.readable_manifests()):
            for model_index, plan in enumerate(self.plans(manifest)):
                rows = plan.rows if plan else []
                yield from ((manifest, model_index, row) for row in rows if row.columns)

    def missing_images(self, row: RowPlan, n: int) -> Counter[str]:
        """How much work is left for one defence at one eps, to forecast its time.

        For each of its attack stages and other steps, by key: how many of the first n images have no stored result.
        """
        missing = Counter[str]()
        # Go 500 images at a time, as adaptive attacks are planned for only some of those blocks.
        for block in blocks(n):
            for cell in row.cells(block):
                gaps = self.cell(cell.key).gaps(*block)
                missing[cell.key] += sum(stop - start for start, stop in gaps)
        return missing

    def discard_damaged(self, plan: ModelPlan) -> int:
        """Deletes the damaged result files that a model's plan uses, so that they are computed again.

        Returns how many.
        """
        keys = {cell.key for row in plan.rows for cell in row.all_cells()}
        return sum(self.cell(key).discard_damaged() for key in keys)

    # Jobs

    def failures(self, manifest: Manifest, job: Job) -> dict[str, str]:
        """The error messages of a job's failed attack stages, which this run reports and doesn't try again.

        Each is under its stage's key, or under `WHOLE_JOB` if the job failed as a whole. Empty if nothing failed.
        """
        record = self.load(self.failures_name(manifest, job), Failures)
        return record.messages if record else {}

    def failures_of_row(self, manifest: Manifest, model_index: int, defense_index: int) -> dict[str, str]:
        """The error messages of one model under one defence, over all its images, for the report to show.

        Each is under the key of the attack stage that failed. They are stored by job, one for each 500 images.
        """
        messages: dict[str, str] = {}
        for job in manifest.jobs():
            if job.model_index == model_index and job.defense_index == defense_index:
                messages |= self.failures(manifest, job)
        return messages

    def save_failures(self, manifest: Manifest, job: Job, messages: dict[str, str]) -> None:
        """Stores a job's error `messages`, by the key of the attack stage that failed, in place of any earlier ones.

        Other processes then skip those stages, and the report says why they have no results.
        """
        self.save(self.failures_name(manifest, job), Failures(messages=messages))

    def add_failure(self, manifest: Manifest, job: Job, key: str, cause: str) -> None:
        """Records that the attack stage with this `key` failed in `job`, so that this run won't try it again."""
        self.save_failures(manifest, job, self.failures(manifest, job) | {key: cause})

    def failures_name(self, manifest: Manifest, job: Job) -> str:
        """The name of the file for the errors of one job, which attacks one defended model on up to 500 images."""
        return f"experiments/{manifest.id}/failures/{job.name}"

    def job_lock(self, manifest: Manifest, job: Job) -> FileLock:
        """The lock that a process holds while it works on `job`, so that no other does the same work."""
        return self.lock(f"job-{manifest.id}-{job.name}")

    def is_running(self, manifest: Manifest, job: Job) -> bool:
        """Whether some process is working on `job` now, which shows in that it holds the job's lock."""
        if self.read_only:  # the lock can't be tried
            return False
        lock = self.job_lock(manifest, job)
        if not Path(lock.lock_file).exists():  # trying the lock would create its file
            return False
        try:
            with lock.acquire(blocking=False):
                return False
        except Timeout:
            return True


def missing_or_damaged(path: Path) -> str:
    """The word for a file that couldn't be read: "damaged" if it exists, else "missing"."""
    return "damaged" if path.exists() else "missing"


def describe_unreadable(path: Path) -> str:
    """Tells the user, without a full stop, that a file that couldn't be read is missing or damaged."""
    return f"{path} is {missing_or_damaged(path)}"
