"""Names the records of an experiment that are damaged or lost. The same `run` command makes each of them again."""

from bench.store.cell_folder import Span
from bench.store.manifest import Manifest
from bench.store.plan import Cell, ModelPlan, RowPlan
from bench.store.status import unfinished_cells
from bench.store.store import Store, StoreHeader, describe_unreadable, missing_or_damaged


def find(store: Store, manifest: Manifest, thorough: bool = False) -> list[str]:
    """A message for each file that an experiment's table needs and that is damaged or lost, to show the user.

    Args:
        store: The results folder.
        manifest: The experiment.
        thorough: Whether to check the adversarial examples too, and to count an unfinished run's gaps as lost.
    """
    problems = []
    if store.load("store", StoreHeader) is None:  # store.json, which names the format and the last experiment
        problems.append(describe_unreadable(store.path("store")))
    # With several seeds, `manifest` may have been made from another seed's, and its own file never read.
    if manifest.siblings and store.manifest(manifest.id) is None:
        problems.append(describe_unreadable(store.path(store.manifest_name(manifest.id))))
    for model_index, plan in enumerate(store.plans(manifest)):
        if plan is None:
            path = store.path(store.plan_name(manifest, model_index))
            label = manifest.experiment.models[model_index].label
            problems.append(f"{path}, the plan of {label}, is {missing_or_damaged(path)}")
            continue
        problems += _damaged_blocks(store, plan, manifest.models[model_index].n, with_examples=thorough)
        problems += _lost_blocks(store, manifest, model_index, plan, must_be_complete=thorough or plan.finished)
    return list(dict.fromkeys(problems))  # each once, as defences can share a file


def _damaged_blocks(store: Store, plan: ModelPlan, n: int, with_examples: bool) -> list[str]:
    """A message for each damaged file of one model's results on the first n images.

    Files on later images belong to a larger run. `with_examples` also checks the stored adversarial examples.
    """
    keys = dict.fromkeys(cell.key for row in plan.rows for cell in row.all_cells())
    problems = []
    for key in keys:
        for (start, _), problem in store.cell(key).damage(with_examples).items():
            if start < n:
                problems.append(problem)
    return problems


def _lost_blocks(
    store: Store, manifest: Manifest, model_index: int, plan: ModelPlan, must_be_complete: bool
) -> list[str]:
    """A message for each file of one model's results that should be stored, and isn't.

    If the results `must_be_complete`, that is any that is neither stored nor recorded as failed. Otherwise the run may
    just not have reached it, so it counts as lost only if a later attack stage was built on it.
    """
    problems = []
    for job in manifest.jobs():
        if job.model_index != model_index:
            continue
        name = manifest.row_name(model_index, job.defense_index)
        failures = store.failures(manifest, job)
        # If the run stopped before it listed a defence's attacks, the loop below has no files to look for.
        is_planned = all(row.is_planned for row in plan.rows if row.defense == job.defense_index)
        if must_be_complete and not failures and not is_planned:
            problems.append(f"{name} has no results: the run stopped before it was planned")
        for row, cell in unfinished_cells(store, plan, job, failures):
            folder = store.cell(cell.key)
            for span in folder.gaps(job.start, job.stop):
                if must_be_complete or _later_stage_has_results(store, row, cell, span):
                    problems.append(f"{folder.file(span)}, the {cell.stage} results of {name}, is missing")
    return problems


def _later_stage_has_results(store: Store, row: RowPlan, cell: Cell, span: Span) -> bool:
    """Whether an attack on the defence `row` that starts from the results of `cell` has any for the images in `span`.

    `cell` is an earlier stage, such as AutoAttack's first attack. If so, it once had results for those images too, so
    their file was lost and isn't just yet to come.
    """
    readers = [later for later in row.cells() if cell.key in row.inputs_of(later)]
    return any(store.cell(reader.key).covering(*span) for reader in readers)
