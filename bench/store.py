"""The results folder: the one source of truth for tables, plots and MLflow."""

import shutil
import time
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from pydantic import ValidationError

from bench.blocks import CellFolder
from bench.errors import InputError
from bench.files import PARTIAL, lock_beside, write_atomically
from bench.plan import Failures, Job, Manifest, ModelPlan, Record

FORMAT = 1
R = TypeVar("R", bound=Record)


class Header(Record):
    format: int


class Store:
    """Holds no path to itself, so the folder can be moved."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{root} is a file. --out names a folder.")
        header = self.load("store", Header)
        if header and header.format > FORMAT:
            raise InputError(f"{root} has store format {header.format}; this version reads up to {FORMAT}. Upgrade.")

    def load(self, name: str, kind: type[R]) -> R | None:
        """None where the record is missing or damaged: every one of them can be made again."""
        try:
            return kind.model_validate_json((self.root / f"{name}.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None

    def save(self, name: str, record: Record) -> None:
        write_atomically(self.root / f"{name}.json", record.model_dump_json(indent=1).encode())

    def lock(self, name: str) -> FileLock:
        return lock_beside(self.root / "locks" / name)

    def cell(self, key: str) -> CellFolder:
        return CellFolder(self.root / "cells" / key)

    def state_file(self, key: str) -> Path:
        return self.root / "fitted" / f"{key}.safetensors"

    def begin(self, manifest: Manifest) -> None:
        """Makes this the folder's last experiment, and gives its failed cells another try."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self.save("store", Header(format=FORMAT))
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InputError(f"Can't write to {self.root}: {error.strerror}. Choose another --out.") from None
        self.save(f"experiments/{manifest.id}/manifest", manifest)
        shutil.rmtree(self.root / "experiments" / manifest.id / "failures", ignore_errors=True)
        for scratch in self.root.rglob(f".*{PARTIAL}"):
            # A newer one may belong to another run that is writing it now.
            if scratch.exists() and time.time() - scratch.stat().st_mtime > 3600:
                scratch.unlink(missing_ok=True)

    def manifests(self) -> list[Manifest]:
        """Oldest first."""
        found = [self.manifest(folder.name) for folder in self.root.glob("experiments/*")]
        manifests = sorted((manifest for manifest in found if manifest), key=lambda manifest: manifest.started)
        if not manifests:
            raise InputError(f"No results in {self.root}. Use `run` first, or name the folder with --out.")
        return manifests

    def manifest(self, experiment_id: str) -> Manifest | None:
        return self.load(f"experiments/{experiment_id}/manifest", Manifest)

    def plan(self, manifest: Manifest, model: int) -> ModelPlan | None:
        return self.load(f"experiments/{manifest.id}/model-{model}", ModelPlan)

    def plans(self, manifest: Manifest) -> list[ModelPlan | None]:
        return [self.plan(manifest, model) for model in range(len(manifest.models))]

    def save_plan(self, manifest: Manifest, model: int, plan: ModelPlan) -> None:
        self.save(f"experiments/{manifest.id}/model-{model}", plan)

    def failures(self, manifest: Manifest, job: Job) -> dict[str, str]:
        return (self.load(f"experiments/{manifest.id}/failures/{job.name}", Failures) or Failures()).messages

    def save_failures(self, manifest: Manifest, job: Job, messages: dict[str, str]) -> None:
        self.save(f"experiments/{manifest.id}/failures/{job.name}", Failures(messages=messages))

    def job_lock(self, manifest: Manifest, job: Job) -> FileLock:
        return self.lock(f"job-{manifest.id}-{job.name}")

    def is_running(self, manifest: Manifest, job: Job) -> bool:
        lock = self.job_lock(manifest, job)
        try:
            if Path(lock.lock_file).exists():
                with lock.acquire(blocking=False):
                    pass
        except Timeout:
            return True
        return False

    def discard_damaged(self, plan: ModelPlan) -> int:
        return sum(self.cell(key).discard_damaged() for key in {cell.key for row in plan.rows for cell in row.cells()})
