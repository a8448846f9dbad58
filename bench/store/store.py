"""The results folder: the one source of truth for tables, plots and MLflow."""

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
from bench.machine.files import PARTIAL, lock_beside, write_atomically
from bench.store.cell_folder import CellFolder
from bench.store.checksum import FORMAT
from bench.store.manifest import Job, Manifest, blocks
from bench.store.plan import Failures, ModelPlan, RowPlan
from bench.store.record import Record

R = TypeVar("R", bound=Record)


class Header(Record):
    format: int
    latest: str | None = None
    """The experiment that began last."""


class Store:
    """Holds no path to itself, so the folder can be moved."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{root} is a file. --out names a folder.")
        # Read loosely: a later format may check its records in another way.
        with contextlib.suppress(OSError, ValidationError):
            found = Header.model_validate_json(self.path("store").read_bytes()).format
            if found > FORMAT:
                raise InputError(f"{root} has store format {found}; this version reads up to {FORMAT}. Upgrade.")

    @property
    def read_only(self) -> bool:
        return self.root.exists() and not os.access(self.root, os.W_OK)

    def path(self, name: str) -> Path:
        return self.root / f"{name}.json"

    def load(self, name: str, kind: type[R]) -> R | None:
        """None where the record is missing or damaged: every one of them can be made again."""
        try:
            return kind.from_bytes(self.path(name).read_bytes(), self.root)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def save(self, name: str, record: Record) -> None:
        write_atomically(self.path(name), record.to_bytes())

    def lock(self, name: str) -> FileLock:
        return lock_beside(self.root / "locks" / name)

    def cell(self, key: str) -> CellFolder:
        return CellFolder(self.root / "cells" / key)

    def state_file(self, key: str) -> Path:
        return self.root / "fitted" / f"{key}.safetensors"

    def begin(self, manifest: Manifest) -> None:
        """Makes this the folder's last experiment, and gives its failed cells another try."""
        try:
            self.save(f"experiments/{manifest.id}/manifest", manifest)
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InputError(f"Can't write to {self.root}: {error.strerror}. Choose another --out.") from None
        # From here on each model has a plan, so a missing one is damage.
        for model, plan in enumerate(self.plans(manifest)):
            if plan is None or plan.finished:
                unfinished = (plan or ModelPlan.blank(manifest.experiment)).model_copy(update={"finished": False})
                self.save_plan(manifest, model, unfinished)
        self.save("store", Header(format=FORMAT, latest=manifest.id))
        shutil.rmtree(self.root / "experiments" / manifest.id / "failures", ignore_errors=True)
        for scratch in self.root.rglob(f".*{PARTIAL}"):
            # A newer one may belong to another run that is writing it now.
            with contextlib.suppress(FileNotFoundError):
                if time.time() - scratch.stat().st_mtime > 3600:
                    scratch.unlink()

    def manifests(self) -> list[Manifest]:
        """Those that are whole, oldest first."""
        manifests = self.whole_manifests()
        if not manifests and (unreadable := self.unreadable_experiments()):
            raise self._lost_manifest(unreadable[0])
        if not manifests:
            raise InputError(f"No results in {self.root}. Use `run` first, or name the folder with --out.")
        return manifests

    def whole_manifests(self) -> list[Manifest]:
        found = [self.manifest(folder.name) for folder in self.root.glob("experiments/*")]
        return sorted(filter(None, found), key=lambda manifest: manifest.started)

    def latest(self) -> Manifest:
        """The experiment that began last. Where that one can't be read, no older one takes its place."""
        header = self.load("store", Header)
        if header and header.latest:
            if manifest := self.manifest(header.latest):
                return manifest
            raise self._lost_manifest(header.latest)
        if unreadable := self.unreadable_experiments():
            raise self._lost_manifest(unreadable[0])
        return self.manifests()[-1]

    def with_other_seeds(self, manifest: Manifest) -> list[Manifest]:
        """The experiments of its command, one for each seed."""
        return [manifest.for_seed(seed) for seed in manifest.siblings] or [manifest]

    def commands(self) -> list[list[Manifest]]:
        """The experiments of each command that was run here, oldest first."""
        return [self.with_other_seeds(each) for each in {each.command_id: each for each in self.manifests()}.values()]

    def chosen(self, experiment: str | None = None, everything: bool = False) -> list[list[Manifest]]:
        """The commands that `--experiment` or `--all` selects. By default, the last."""
        if everything and experiment is not None:
            raise InputError("--all and --experiment contradict each other. Give one.")
        if everything:
            return self.commands()
        if experiment is None:
            return [self.with_other_seeds(self.latest())]
        start = experiment.strip().lower()
        found = [seeds for seeds in self.commands() if any(each.id.startswith(start) for each in seeds)]
        if len(found) != 1:
            problem = "Several experiments begin" if found else "No experiment begins"
            raise InputError(f"{problem} with {experiment!r} in {self.root}. `list experiments` shows their ids.")
        return found

    def unreadable_experiments(self) -> list[str]:
        folders = {file.parent.name for file in self.root.glob("experiments/*/*.json")}
        return sorted(name for name in folders if self.manifest(name) is None)

    def manifest(self, experiment_id: str) -> Manifest | None:
        return self.load(f"experiments/{experiment_id}/manifest", Manifest)

    def planned_rows(self) -> Iterator[tuple[Manifest, int, RowPlan]]:
        """Every row in the folder that has cells, newest first, with its manifest and its model's index."""
        for manifest in reversed(self.whole_manifests()):
            for model_index, plan in enumerate(self.plans(manifest)):
                rows = plan.rows if plan else []
                yield from ((manifest, model_index, row) for row in rows if row.columns)

    def is_superseded(self, experiment_id: str) -> bool:
        """Whether the folder has an experiment with this id, some of whose results are only for reading."""
        manifest = self.manifest(experiment_id)
        plans = self.plans(manifest) if manifest else []
        return any(row.superseded for plan in plans if plan for row in plan.rows)

    def plan_name(self, manifest: Manifest, model: int) -> str:
        return f"experiments/{manifest.id}/model-{model}"

    def plan(self, manifest: Manifest, model: int) -> ModelPlan | None:
        return self.load(self.plan_name(manifest, model), ModelPlan)

    def plans(self, manifest: Manifest) -> list[ModelPlan | None]:
        return [self.plan(manifest, model) for model in range(len(manifest.models))]

    def save_plan(self, manifest: Manifest, model: int, plan: ModelPlan) -> None:
        self.save(self.plan_name(manifest, model), plan)

    def failures(self, manifest: Manifest, job: Job) -> dict[str, str]:
        return (self.load(f"experiments/{manifest.id}/failures/{job.name}", Failures) or Failures()).messages

    def failures_of_row(self, manifest: Manifest, model: int, defense: int) -> dict[str, str]:
        """Those of all its blocks together."""
        jobs = [job for job in manifest.jobs() if (job.model, job.defense) == (model, defense)]
        return {key: message for job in jobs for key, message in self.failures(manifest, job).items()}

    def save_failures(self, manifest: Manifest, job: Job, messages: dict[str, str]) -> None:
        self.save(f"experiments/{manifest.id}/failures/{job.name}", Failures(messages=messages))

    def add_failure(self, manifest: Manifest, job: Job, key: str, cause: str) -> None:
        self.save_failures(manifest, job, self.failures(manifest, job) | {key: cause})

    def job_lock(self, manifest: Manifest, job: Job) -> FileLock:
        return self.lock(f"job-{manifest.id}-{job.name}")

    def is_running(self, manifest: Manifest, job: Job) -> bool:
        if self.read_only:
            return False
        lock = self.job_lock(manifest, job)
        try:
            if Path(lock.lock_file).exists():
                with lock.acquire(blocking=False):
                    pass
        except Timeout:
            return True
        return False

    def missing_images(self, row: RowPlan, n: int) -> Counter[str]:
        """By the key of each of its cells."""
        missing = Counter[str]()
        for block in blocks(n):
            for cell in row.cells(block):
                missing[cell.key] += sum(stop - start for start, stop in self.cell(cell.key).gaps(*block))
        return missing

    def discard_damaged(self, plan: ModelPlan) -> int:
        keys = {cell.key for row in plan.rows for cell in row.all_cells()}
        return sum(self.cell(key).discard_damaged() for key in keys)

    def _lost_manifest(self, experiment_id: str) -> InputError:
        path = self.path(f"experiments/{experiment_id}/manifest")
        return InputError(f"{path} is {missing_or_damaged(path)}.\nThe same `run` command makes it again.")


def missing_or_damaged(path: Path) -> str:
    return "damaged" if path.exists() else "missing"
