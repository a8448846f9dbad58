"""Checks an experiment again: that each of its records is whole, and that each stored prediction holds."""

from contextlib import nullcontext

import torch

from bench.checking.bundle import Unpacked
from bench.errors import PLUGIN_ERRORS, InputError, one_line
from bench.experiment import imports
from bench.machine import crashes, devices
from bench.models.defended import Defended
from bench.reuse import evidence
from bench.reuse.evidence import Findings
from bench.reuse.restorer import Restorer
from bench.running.loaded_experiment import load_experiment
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.plan import RowPlan
from bench.store.store import Store, missing_or_damaged
from bench.views import damage


def verify_all(store: Store, manifests: list[Manifest], device: torch.device) -> Findings:
    """In a bundle, with the files and images that it holds in place of the author's."""
    findings, seen, bundle = Findings(), set[str](), Unpacked.at(store)
    findings.problems += bundle.damage() if bundle else []
    for manifest in manifests:
        packed = bundle if bundle and manifest.id in bundle.contents.experiments else None
        with packed.redirected(manifest) if packed else nullcontext(), imports.frozen():
            if packed:
                manifest = packed.relocated(manifest)
            data = packed.data(manifest) if packed else None
            restorer = load_experiment(store, manifest, device, devices.cores(), data).restorer
            try:
                _add_findings(store, manifest, restorer, findings, seen, packed.contents.caches if packed else [])
            except InputError as error:
                if len({each.command_id for each in manifests}) == 1:
                    raise
                findings.problems.append(f"experiment {manifest.command_id} can't be checked: {error}")
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def verify(store: Store, manifest: Manifest, restorer: Restorer) -> Findings:
    findings = Findings()
    _add_findings(store, manifest, restorer, findings, set(), [])
    return findings


def _add_findings(
    store: Store, manifest: Manifest, restorer: Restorer, findings: Findings, seen: set[str], left_out: list[str]
) -> None:
    findings.problems += damage.find(store, manifest, thorough=True)
    with devices.arithmetic(), devices.seeded(manifest.experiment.seed):
        for model, plan in enumerate(store.plans(manifest)):
            if plan is None:
                continue
            unreadable = Cache(store).unreadable([file for file in plan.files if file not in left_out])
            findings.problems += [f"{path} is {missing_or_damaged(path)}" for path in unreadable]
            for row in plan.rows:
                where = manifest.row_name(model, row.defense)
                where += f", seed {manifest.experiment.seed}" if manifest.siblings else ""
                if not row.columns or store.state_file(row.fit_key) in unreadable:
                    continue
                try:
                    with crashes.step(f"verifying {where}"):
                        defended = restorer.restore(model, plan, row)
                        problems = _check_row(store, defended, row, manifest.models[model].n, findings, seen)
                except InputError:
                    raise
                except PLUGIN_ERRORS as error:
                    problems = [f": {error if isinstance(error, DamagedError) else one_line(error)}"]
                findings.problems += [where + problem for problem in problems]


def _check_row(store: Store, defended: Defended, row: RowPlan, n: int, findings: Findings, seen: set[str]) -> list[str]:
    """`seen` holds the cells that other rows have had checked."""
    problems = []
    for cell in row.all_cells():
        if cell is not row.hints and cell.key not in seen:
            seen.add(cell.key)
            for problem in evidence.problems_in(store, defended, row, cell, n, findings):
                problems.append(f" / {cell.stage} at {row.threat.eps}: {problem}")
    return problems
