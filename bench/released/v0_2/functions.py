"""Released functions that our own code no longer calls, each in terms of today's."""

from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from bench.experiment.plugins import Plugins
from bench.models.runtime import Runtime
from bench.planning import audit_rounds
from bench.running.budget import Budget
from bench.running.executors import local
from bench.store.manifest import Job, Manifest
from bench.store.plan import ModelPlan
from bench.store.record import Record
from bench.store.store import Store
from bench.views import results
from reports.rows import Row

Work = tuple[Job, ModelPlan]


def execute(
    store: Store, manifest: Manifest, runtime: Runtime, work: list[Work], workers: int, refresh: Callable[[], None]
) -> list[Work]:
    with closing(local.Pool(store, manifest, runtime, workers, Budget())) as pool:
        return [
            (each.job, each.plan) for each in pool.run([local.Assignment(manifest, *each) for each in work], refresh)
        ]


def extend(plan: ModelPlan, rows: list[Row], plugins: Plugins, everything: bool, defenses: Collection[int]) -> int:
    return audit_rounds.pursue_gains(list(zip(plan.rows, rows, strict=True)), plugins, everything, defenses)


def vouch_for(plan: ModelPlan, rows: list[Row], plugins: Plugins, wanted: Collection[str]) -> int:
    return audit_rounds.pursue_rows(list(zip(plan.rows, rows, strict=True)), plugins, wanted)


def has_right_checksum(content: bytes) -> bool:
    try:
        Record.from_bytes(content)
    except ValueError:
        return False
    return True


def write_report(store: Store, manifest: Manifest, rows: list[Row], folder: Path) -> Path:
    return results.save_report(results.report_files(store, manifest, rows), folder)
