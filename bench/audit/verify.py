"""Checks an experiment again: that each of its records is whole, and that each stored prediction holds."""

from bench.errors import PLUGIN_ERRORS, InputError, one_line
from bench.machine import crashes, devices
from bench.planning import evidence
from bench.planning.evidence import Findings
from bench.planning.restorer import Restorer
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.notebook import Notebook
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store, missing_or_damaged
from bench.views import damage


def verify(store: Store, manifest: Manifest, restorer: Restorer) -> Findings:
    findings, seen = Findings(problems=damage.find(store, manifest, thorough=True)), set[str]()
    with devices.arithmetic(), devices.seeded(manifest.experiment.seed):
        for model, plan in enumerate(store.plans(manifest)):
            if plan is None:
                continue
            unreadable = Notebook(store).unreadable(plan.files)
            findings.problems += [f"{path} is {missing_or_damaged(path)}" for path in unreadable]
            for row in plan.rows:
                where = manifest.row_name(model, row.defense)
                if not row.columns or store.state_file(row.fit_key) in unreadable:
                    continue
                try:
                    with crashes.step(f"verifying {where}"):
                        problems = _check_row(store, manifest, model, plan, row, restorer, findings, seen)
                except InputError:
                    raise
                except PLUGIN_ERRORS as error:
                    problems = [f": {error if isinstance(error, DamagedError) else one_line(error)}"]
                findings.problems += [where + problem for problem in problems]
    return findings


def _check_row(
    store: Store,
    manifest: Manifest,
    model: int,
    plan: ModelPlan,
    row: RowPlan,
    restorer: Restorer,
    findings: Findings,
    seen: set[str],
) -> list[str]:
    """`seen` holds the cells that other rows have had checked."""
    defended, problems = restorer.restore(model, plan, row), []
    for cell in (*row.cells(), *row.borrowed_cells()):
        if cell is not row.hints and cell.key not in seen:
            seen.add(cell.key)
            for problem in evidence.problems_in(store, defended, row, cell, manifest.models[model].n, findings):
                problems.append(f" / {cell.stage} at {row.threat.eps}: {problem}")
    return problems
