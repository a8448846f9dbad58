"""What is done, running, failed and left, judged from the store alone."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bench.store.cell_folder import Span, gaps_between
from bench.store.manifest import Job, Manifest
from bench.store.plan import WHOLE_JOB, Cell, ModelPlan, RowPlan
from bench.store.store import Store

STATES = ("done", "running", "failed", "left")


class _Listing(dict[str, list[Span]]):
    """Lists each cell's folder once."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def __missing__(self, key: str) -> list[Span]:
        return self.setdefault(key, self.store.cell(key).spans())

    def missing_images(self, cell: Cell, job: Job) -> int:
        return sum(stop - start for start, stop in gaps_between(self[cell.key], job.start, job.stop))


def unfinished_cells(
    store: Store,
    plan: ModelPlan,
    job: Job,
    failures: dict[str, str],
    listing: _Listing | None = None,
    cheap_only: bool = False,
) -> list[tuple[RowPlan, Cell]]:
    """In the order to run them, without those that failed or that rest on one that did."""
    listing = _Listing(store) if listing is None else listing
    if WHOLE_JOB in failures:
        return []
    blocked = set(failures)
    todo = []
    for row in (row for row in plan.rows if row.defense == job.defense):
        for cell in row.cells(job.span):
            if not blocked.isdisjoint(row.inputs_of(cell)) or (cheap_only and (cell.expensive or row.round_of(cell))):
                blocked.add(cell.key)
            if cell.key not in blocked and listing.missing_images(cell, job):
                todo.append((row, cell))
    return todo


def finished_images(
    store: Store, seeds: Sequence[Manifest], plans: Sequence[Sequence[ModelPlan | None]], cheap_only: bool = False
) -> int:
    """How many of the first images every row has finished or failed on, with the audit of their blocks."""
    finished = max(facts.n for facts in seeds[0].models)
    listing = _Listing(store)
    for manifest, own in zip(seeds, plans, strict=True):
        early = [(plan or ModelPlan.blank(manifest.experiment)).without_final_audit() for plan in own]
        for job in sorted(manifest.jobs(), key=lambda job: job.start):
            if job.start < finished and _is_unfinished(
                store, early[job.model], job, store.failures(manifest, job), listing, cheap_only
            ):
                finished = job.start
    return finished


def _is_unfinished(
    store: Store, plan: ModelPlan, job: Job, failures: dict[str, str], listing: _Listing, cheap_only: bool
) -> bool:
    unplanned = not failures and any(not row.is_planned for row in plan.rows if row.defense == job.defense)
    return unplanned or bool(unfinished_cells(store, plan, job, failures, listing, cheap_only))


@dataclass
class Progress:
    states: dict[Job, str] = field(default_factory=dict)
    seconds_left: dict[Job, float] = field(default_factory=dict)
    seconds_in_all: float = 0
    """Both by the forecast, for one core or GPU."""

    @property
    def unfinished(self) -> list[Job]:
        """Breadth first. Within a block a model's jobs stay together, the quickest first."""
        jobs = [job for job, state in self.states.items() if state in ("left", "running")]
        return sorted(jobs, key=lambda job: (job.start, job.model, self.seconds_left[job]))

    def only(self, jobs: Iterable[Job]) -> "Progress":
        chosen = list(jobs)
        return Progress({job: self.states[job] for job in chosen}, {job: self.seconds_left[job] for job in chosen})

    def counts(self, model: int | None = None, defense: int | None = None) -> Counter[str]:
        chosen = (
            state for job, state in self.states.items() if model in (None, job.model) and defense in (None, job.defense)
        )
        return Counter(chosen)


def survey(store: Store, manifest: Manifest, plans: Sequence[ModelPlan | None] | None = None) -> Progress:
    plans = store.plans(manifest) if plans is None else plans
    blank = ModelPlan.blank(manifest.experiment)
    progress = Progress()
    listing = _Listing(store)
    counted: set[tuple[str, int]] = set()
    for job in manifest.jobs():
        plan = plans[job.model] or blank
        failures = store.failures(manifest, job)
        rows = [row for row in plan.rows if row.defense == job.defense]
        todo = unfinished_cells(store, plan, job, failures, listing)
        cells = {cell.key: cell for row in rows for cell in row.cells(job.span) if (cell.key, job.start) not in counted}
        counted |= {(key, job.start) for key in cells}
        progress.seconds_in_all += sum(cell.expected_seconds for cell in cells.values()) * (job.stop - job.start)
        progress.seconds_left[job] = sum(
            cell.expected_seconds * listing.missing_images(cell, job) for _, cell in todo if cell.key in cells
        )
        unplanned = any(not row.is_planned for row in rows)
        if todo or (unplanned and not failures):
            progress.states[job] = "running" if store.is_running(manifest, job) else "left"
        else:
            progress.states[job] = "failed" if failures or any(row.error for row in rows) else "done"
    return progress


def pace(store: Store, manifest: Manifest) -> float:
    """Measured seconds per estimated second, over the blocks that are finished."""
    cells = {cell.key: cell for plan in store.plans(manifest) if plan for row in plan.rows for cell in row.cells()}
    measured = expected = 0.0
    for key, cell in cells.items():
        folder = store.cell(key)
        for span in folder.spans()[:2] if cell.expected_seconds else []:
            block = folder.read_if_whole(*span)
            measured += block.costs.get("seconds", 0) if block else 0
            expected += cell.expected_seconds * (span[1] - span[0])
    return measured / expected if measured and expected else 1.0


def time_remaining(store: Store, manifest: Manifest, progress: Progress, workers: int) -> float:
    return sum(progress.seconds_left.values()) * pace(store, manifest) / workers


def duration(seconds: float) -> str:
    if seconds < 200:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:,.1f} days"
