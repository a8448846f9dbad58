"""Names the records of an experiment that are damaged or lost. The same `run` command makes each of them again."""

from bench.store.cell_folder import Span
from bench.store.manifest import Manifest
from bench.store.plan import Cell, ModelPlan, RowPlan
from bench.store.status import unfinished_cells
from bench.store.store import Header, Store, missing_or_damaged


def find(store: Store, manifest: Manifest, thorough: bool = False) -> list[str]:
    """What a table would lack. `thorough` also reads the evidence, and doesn't excuse a run that is unfinished."""
    found = []
    if store.load("store", Header) is None:
        found.append(f"{store.path('store')} is {missing_or_damaged(store.path('store'))}")
    if manifest.siblings and store.manifest(manifest.id) is None:  # it was made from another seed's
        path = store.path(f"experiments/{manifest.id}/manifest")
        found.append(f"{path} is {missing_or_damaged(path)}")
    for model, plan in enumerate(store.plans(manifest)):
        if plan is None:
            path = store.path(store.plan_name(manifest, model))
            found.append(
                f"{path}, the plan of {manifest.experiment.models[model].label}, is {missing_or_damaged(path)}"
            )
            continue
        for key in dict.fromkeys(cell.key for row in plan.rows for cell in row.all_cells()):
            damaged = store.cell(key).damage(with_examples=thorough)
            found += [problem for span, problem in damaged.items() if span[0] < manifest.models[model].n]
        found += _lost_blocks(store, manifest, model, plan, everything=thorough or plan.finished)
    return list(dict.fromkeys(found))


def _lost_blocks(store: Store, manifest: Manifest, model: int, plan: ModelPlan, everything: bool) -> list[str]:
    found = []
    for job in manifest.jobs():
        if job.model != model:
            continue
        name = manifest.row_name(model, job.defense)
        failures = store.failures(manifest, job)
        rows = [row for row in plan.rows if row.defense == job.defense]
        if everything and not failures and any(not row.is_planned for row in rows):
            found.append(f"{name} has no results: the run stopped before it was planned")
        for row, cell in unfinished_cells(store, plan, job, failures):
            for span in store.cell(cell.key).gaps(job.start, job.stop):
                if everything or _was_used(store, row, cell, span):
                    file = store.cell(cell.key).file(span)
                    found.append(f"{file}, the {cell.stage} results of {name}, is missing")
    return found


def _was_used(store: Store, row: RowPlan, cell: Cell, span: Span) -> bool:
    """Whether a later stage has results for these images, which shows that this one had them too."""
    return any(cell.key in row.inputs_of(later) and store.cell(later.key).covering(*span) for later in row.cells())
