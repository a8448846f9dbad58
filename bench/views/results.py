"""Reads an experiment from the store into the rows that reports are made from. No torch."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import safetensors.numpy

from bench.experiment.identity.keys import key_of
from bench.machine.files import write_atomically
from bench.measuring.accuracy import further_attacks
from bench.store.cell_folder import Block, DamagedError
from bench.store.manifest import Manifest
from bench.store.plan import CLEAN, WHOLE_JOB, Cell, ModelPlan, RowPlan
from bench.store.store import Store
from reports.records import Timing
from reports.rows import BASELINE, Example, Row

EXAMPLES_PER_ROW = 2


def load(
    store: Store, manifest: Manifest, with_pictures: bool = False, plans: Sequence[ModelPlan | None] | None = None
) -> list[Row]:
    """What is missing or damaged reads as unfinished. `plans` are the stored ones by default."""
    rows = []
    for model, stored in enumerate(store.plans(manifest) if plans is None else plans):
        plan = stored or ModelPlan.blank(manifest.experiment)
        last: dict[object, _Reader] = {}
        for planned in plan.rows:  # the smallest eps comes first
            sweep = planned.defense, planned.defended, planned.threat.norm
            last[sweep] = reader = _Reader(store, manifest, model, plan, planned, last.get(sweep))
            rows.append(reader.row())
            if with_pictures:
                reader.add_pictures(rows[-1])
    return rows


def report_files(
    store: Store, manifest: Manifest | None, rows: list[Row], columns: Sequence[str] | None = None
) -> dict[str, bytes]:
    """The page, its plots and the tables, by file name. With no manifest, the rows are those of the whole folder."""
    from reports.render import page  # Matplotlib takes a second to import

    if manifest:
        return page.bundle(rows, _provenance(store, manifest), columns)
    lines = {seeds[0].command_id: _provenance(store, seeds[0]) for seeds in store.commands()}
    return page.bundle(
        rows, {name: "; ".join(f"{k}: {v}" for k, v in each.items()) for name, each in lines.items()}, columns
    )


def save_report(files: dict[str, bytes], folder: Path) -> Path:
    """Returns the page's path."""
    from reports.render import page

    for name in page.OPTIONAL_FILES - files.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder / page.PAGE


def write_report(store: Store, manifest: Manifest, rows: list[Row], folder: Path) -> Path:
    return save_report(report_files(store, manifest, rows), folder)


def _provenance(store: Store, manifest: Manifest) -> dict[str, object]:
    experiment = manifest.experiment
    versions = next((plan.versions for plan in store.plans(manifest) if plan), {})
    return {
        "experiment": manifest.command_id,
        **({"command": shlex.join(manifest.command)} if manifest.command else {}),
        "started": str(np.datetime64(int(manifest.started), "s")) + " UTC",
        "attacks": ", ".join(named.label for named in experiment.attacks) or "none",
        "training images for fits": experiment.train_n or "all",
        "seed": ", ".join(map(str, experiment.seeds or [experiment.seed])),
        "search precision": experiment.precision,
        **versions,
        **{
            f"{spec.dataset} / {spec.label}": f"weights {facts.weights[:12]}, {experiment.split} data {facts.data[:12]}"
            for spec, facts in zip(experiment.models, manifest.models, strict=True)
        },
    }


class _Sweep(NamedTuple):
    """What one attack has found on one classifier, at each eps so far."""

    keys: tuple[str, ...] = ()
    """Its last cell at each."""
    found: Block | None = None
    """Each image's mistake at the smallest eps that has one. None where a cell is missing."""

    def then(self, key: str, block: Block | None) -> "_Sweep":
        if block is None or (self.keys and self.found is None):
            return _Sweep((*self.keys, key))
        return _Sweep((*self.keys, key), _first_mistakes(self.found, block) if self.found else block)


def _first_mistakes(first: Block, second: Block) -> Block:
    votes = [each.votes for each in (first, second) if each.votes is not None]
    predictions = np.where(first.predictions == first.labels, second.predictions, first.predictions)
    return Block(first.labels, predictions, votes=np.minimum.reduce(votes) if votes else None)


class _Reader:
    def __init__(
        self, store: Store, manifest: Manifest, model: int, plan: ModelPlan, planned: RowPlan, smaller: "_Reader | None"
    ) -> None:
        """`smaller` has read the same classifier at the next smaller eps."""
        self.store, self.manifest, self.model, self.plan, self.planned = store, manifest, model, plan, planned
        self.facts = manifest.models[model]
        self._blocks: dict[str, Block | None] = {}
        self._sweeps: dict[str, _Sweep] = dict(smaller._sweeps) if smaller else {}
        self._further: further_attacks.Found | None = smaller._further if smaller else None

    def row(self) -> Row:
        experiment, planned = self.manifest.experiment, self.planned
        spec, defense = experiment.models[self.model], experiment.defenses[planned.defense].label
        keys = {name: [cell.key for cell in cells] for name, cells in planned.columns.items()}
        in_tf32 = any(cell.tf32_convolutions for cell in planned.cells())
        row = Row(
            id=key_of(
                spec.label,
                spec.dataset,
                defense,
                planned.threat.eps,
                planned.threat.norm,
                self.facts.n,
                keys,
                {name: self._sweeps[name].keys if name in self._sweeps else () for name in planned.inherited},
                *([] if experiment.baseline == BASELINE else [experiment.baseline]),
                # Where no attack's key holds the seed.
                *([experiment.seed] if experiment.seed and len(keys) < 2 and self.manifest.format > 1 else []),
            ),
            dataset=spec.dataset,
            model=spec.label,
            defense=defense,
            norm=planned.threat.norm,
            eps=planned.threat.eps,
            radius=planned.threat.radius,
            n=self.facts.n,
            classes=self.facts.classes,
            seed=experiment.seed,
            precision="tf32" if in_tf32 else experiment.nominal_precision,
            standard_precision=experiment.precision == "auto",
            from_zoo=self.manifest.has_published_figures(self.model),
            params=planned.params,
            fitted=planned.fitted,
            flags=list(planned.traits.flags),
            timing=cast(Timing, planned.timing.model_dump()) if planned.timing else None,
            versions=self.plan.versions,
            approaches=None if self.manifest.format == 1 else {},
            skipped=planned.skipped,
            title=experiment.defenses[planned.defense].title,
            model_title=spec.title,
            split=experiment.split,
            baseline=experiment.baseline,
            fitted_on=experiment.train_n,
        )
        if planned.skipped:
            return row
        if planned.defended:
            row.seconds["fit"] = planned.fit_seconds
            row.passes_per_prediction = {
                "forward": planned.traits.forward_passes,
                "backward": planned.traits.backward_passes,
            }
        failures = self.store.failures_of_row(self.manifest, self.model, planned.defense)
        for name, cells in planned.columns.items():
            self._add_column(row, name, cells, failures)
        if not planned.columns:
            for name in [CLEAN, *(named.label for named in experiment.attacks)]:
                self._add_missing(row, name, planned.error or failures.get(WHOLE_JOB))
        elif planned.error:
            row.failed["timing"] = planned.error
        if self.manifest.format > 1:
            enabled = experiment.audit != "off"
            self._further = further_attacks.add_to(row, self.store, planned, failures, enabled, self._further)
        return row

    def add_pictures(self, row: Row) -> None:
        with contextlib.suppress(OSError, safetensors.SafetensorError, KeyError, TypeError):
            state = safetensors.numpy.load_file(self.store.state_file(self.planned.fit_key))
            row.spectrum = state["eigenvalues"], state["kept"]
        for name, cells in self.planned.columns.items():
            folder, block = self.store.cell(cells[0].key), self._read(cells[0].key)
            with contextlib.suppress(DamagedError):
                if block and not row.examples and (examples := folder.examples(folder.spans()[0])):
                    row.examples = [
                        Example(name, int(index), int(block.labels[index]), int(block.predictions[index]), image, delta)
                        for index, image, delta in zip(
                            examples.indices, examples.originals, examples.deltas, strict=False
                        )
                        if index < row.n
                    ][:EXAMPLES_PER_ROW]

    def _add_column(self, row: Row, name: str, cells: list[Cell], failures: dict[str, str]) -> None:
        hints = [self.planned.hints.key] if self.planned.hints and any(cell.uses_hints for cell in cells) else []
        own = [cell.key for cell in cells]
        blocks = {key: block for key in own + hints if (block := self._read(key))}
        smaller = self._sweeps.get(name, _Sweep()) if self.planned.inherited.get(name) else _Sweep()
        self._sweeps[name] = smaller.then(own[-1], blocks.get(own[-1]))
        if not blocks.keys() >= set(own) or (smaller.keys and smaller.found is None):
            # What it starts from may itself rest on a cell that failed, at a smaller eps.
            suspects = [*own, *hints, *self._ancestors([*own, *smaller.keys]), WHOLE_JOB] if failures else []
            causes = [failures[key] for key in suspects if key in failures]
            return self._add_missing(row, name, causes[0] if causes else None)
        found = _first_mistakes(blocks[own[-1]], smaller.found) if smaller.found else blocks[own[-1]]
        row.labels, row.predictions[name] = found.labels, found.predictions
        if found.votes is not None:
            row.votes[name] = found.votes
        row.stages[name] = {cell.stage: blocks[cell.key].predictions == row.labels for cell in cells}
        if row.approaches is not None:
            row.approaches[name] = {cell.stage: cell.approach for cell in cells}
        if any(row.classes < cell.min_classes for cell in cells):
            row.flags.append("few-classes")
        spent = [blocks[key].costs for key in own + hints if key in blocks]
        total = {
            cost: sum(costs.get(cost, 0) for costs in spent) for cost in ("seconds", "forward", "backward", "rejected")
        }
        row.seconds[name] = total["seconds"]
        row.passes[name] = {direction: round(total[direction]) for direction in ("forward", "backward")}
        if any(blocks[key].findings.get("still_finding") for key in own):
            row.flags.append("still-finding")
        if total["rejected"]:
            row.flags.append("invalid-examples")

    def _ancestors(self, keys: list[str]) -> list[str]:
        inputs = {cell.key: row.inputs_of(cell) for row in self.plan.rows for cell in row.cells()}
        found = list(keys)
        for key in found:
            found += [earlier for earlier in inputs.get(key, []) if earlier not in found]
        return found

    def _add_missing(self, row: Row, name: str, cause: str | None) -> None:
        if cause:
            row.failed[name] = cause
        else:
            row.pending.append(name)

    def _read(self, key: str) -> Block | None:
        if key not in self._blocks:
            self._blocks[key] = self.store.cell(key).read_if_whole(0, self.facts.n)
        return self._blocks[key]
