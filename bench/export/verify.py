"""Checks an experiment again: that each of its records is whole, and that each stored prediction holds."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from attacks.faults import one_line
from bench.config import imports
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import replay
from bench.evaluation.replay import Tally
from bench.execution import restore
from bench.execution.run import Run
from bench.export.bundle import Unpacked
from bench.machine import crashes, devices
from bench.models.defended import DefendedModel
from bench.store import damage
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.plan import RowPlan
from bench.store.store import Store, missing_or_damaged


@contextmanager
def opened(store: Store, manifest: Manifest, device: torch.device) -> Iterator[Run]:
    """In a bundle, with the files and images that it holds in place of the author's."""
    bundle = Unpacked.at(store)
    packed = bundle if bundle and manifest.id in bundle.contents.experiments else None
    with packed.redirected(manifest) if packed else nullcontext(), imports.frozen():
        manifest = packed.relocated(manifest) if packed else manifest
        # A bundle's images have no folders to name the classes.
        specs = [
            spec.model_copy(update={"classes": tuple(plan.class_names.values())}) if packed and plan else spec
            for spec, plan in zip(manifest.experiment.models, store.plans(manifest), strict=True)
        ]
        manifest = manifest.model_copy(
            update={"experiment": manifest.experiment.model_copy(update={"models": tuple(specs)})}
        )
        yield Run.open(store, manifest, device, devices.cores(), packed.data(manifest) if packed else None)


def verify_all(store: Store, manifests: list[Manifest], device: torch.device) -> Tally:
    findings = Tally()
    seen = set[str]()
    bundle = Unpacked.at(store)
    findings.problems += bundle.damage() if bundle else []
    for manifest in manifests:
        with opened(store, manifest, device) as loaded:
            left_out = bundle.contents.caches if bundle and manifest.id in bundle.contents.experiments else []
            try:
                _add_findings(loaded, findings, seen, left_out)
            except InputError as error:
                if len({each.command_id for each in manifests}) == 1:
                    raise
                findings.problems.append(f"experiment {manifest.command_id} can't be checked: {error}")
    findings.problems = list(dict.fromkeys(findings.problems))
    return findings


def _add_findings(run: Run, findings: Tally, seen: set[str], left_out: list[str]) -> None:
    store = run.store
    manifest = run.manifest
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
                if not row.columns or store.state_file(row.state_key) in unreadable:
                    continue
                try:
                    with crashes.step(f"verifying {where}"):
                        defended = restore.defended_model(run, model, plan, row)
                        problems = _check_row(store, defended, row, manifest.models[model].n, findings, seen)
                except InputError:
                    raise
                except PLUGIN_ERRORS as error:
                    problems = [f": {error if isinstance(error, DamagedError) else one_line(error)}"]
                findings.problems += [where + problem for problem in problems]


def _check_row(
    store: Store, defended: DefendedModel, row: RowPlan, n: int, findings: Tally, seen: set[str]
) -> list[str]:
    """`seen` holds the cells that other rows have had checked."""
    problems = []
    for cell in row.all_cells():
        if not row.runs_undefended(cell) and cell.key not in seen:
            seen.add(cell.key)
            for problem in replay.problems_in(store, defended, row, cell, n, findings):
                problems.append(f" / {cell.stage} at {row.threat.eps}: {problem}")
    return problems
