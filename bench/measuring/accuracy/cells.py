"""Turns the attacks chosen for each row into cells, each with the key under which its results are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.experiment.attack_plugin import Stage
from bench.experiment.identity.keys import key_of
from bench.experiment.plugins import Plugins
from bench.machine import cuda
from bench.measuring.accuracy.choice import Candidate, choose
from bench.measuring.kind import Planning
from bench.store.plan import CLEAN, Cell, RowPlan

# For an image that resists. One run of APGD takes 203, and the next stage of AutoAttack nine times as many.
MAX_CHEAP_PASSES = 500

Rekey = Callable[[RowPlan, Cell, Stage | None, str | None], str]
"""Given a row, a cell, its stage and its hints' key: the key to keep the cell under."""
InTf32 = Callable[[str, str], bool]
"""Given a cell's keys in float32 and with TF32 convolutions: whether to use the second."""


def add_to(planning: Planning) -> None:
    in_tf32, named_only = partial(_searches_in_tf32, planning), planning.manifest.experiment.audit == "off"
    assign(planning.plan.rows, planning.plugins, planning.generation, planning.rekey, in_tf32, named_only)


def assign(
    rows: list[RowPlan],
    plugins: Plugins,
    generation: Callable[[Stage], str],
    rekey: Rekey,
    in_tf32: InTf32 = lambda *_: False,
    named_only: bool = False,
) -> None:
    """Fills in the cells of those of one model's rows that are fitted and probed."""
    ready = [row for row in rows if row.defended]
    for row in ready:
        peers = [peer for peer in ready if peer.threat == row.threat]
        baseline = next((peer for peer in peers if peer.is_baseline), None)
        if baseline is None:
            continue
        candidates = [_candidate(peer, plugins) for peer in peers]
        columns = choose(_candidate(row, plugins), candidates, plugins.attacks, plugins.remedies)
        if named_only:
            columns = _named_only(row, columns, plugins)
        builder = _Builder(row, baseline, plugins.hints, generation, rekey, in_tf32)
        smaller = [other for other in ready if other.leads_up_to(row)]
        clean = builder.clean()
        row.columns = {CLEAN: [clean]}
        for label, stages in columns.items():
            inherited = [other.columns[label][-1].key for other in smaller if label in other.columns]
            # What a thorough attack broke at a smaller eps needs no second search.
            thorough = any(stage.declared.escalates_to for stage in stages)
            row.columns[label] = builder.chain(stages, inherited[-1] if thorough and inherited else clean.key)
            row.inherited[label] = inherited[-1:]
        if any(cell.uses_hints for cell in row.cells()):
            row.hints = builder.hints()


def cell_of(stage: Stage, key: str, after: str | None, identity: str) -> Cell:
    declared = stage.declared
    return Cell(
        key=key,
        attack=stage.source,
        stage=stage.name,
        after=after,
        approach=declared.approach,
        min_classes=declared.min_classes,
        title=declared.title,
        code=stage.code,
        identity=identity,
        dear=sum(declared.cost) > MAX_CHEAP_PASSES,
    )


def identity_of(stage: Stage, generation: str) -> str:
    return key_of(stage.identity, generation) if generation else stage.identity


def _searches_in_tf32(planning: Planning, float32_key: str, tf32_key: str) -> bool:
    """Under `auto`, what is stored in either form is taken up. Otherwise the device decides."""
    store, device = planning.cache.store, planning.classifiers[planning.plan.baseline.defended].runtime.device
    if planning.manifest.experiment.precision != "auto" or store.cell(float32_key).spans():
        return False
    return bool(store.cell(tf32_key).spans()) or cuda.has_tf32(device)


def _named_only(row: RowPlan, columns: dict[str, tuple[Stage, ...]], plugins: Plugins) -> dict[str, tuple[Stage, ...]]:
    """Flags a row that thereby lacks an attack for its own weakness."""
    named = {attack.label: columns[attack.label] for attack in plugins.attacks}
    run = {stage.identity for stages in named.values() for stage in stages}
    is_weak = row.traits.hides_gradients or row.traits.rejects
    if is_weak and any(stage.identity not in run for each in columns.values() for stage in each):
        row.traits = row.traits.model_copy(update={"flags": [*row.traits.flags, "named-attacks-only"]})
    return named


def _candidate(row: RowPlan, plugins: Plugins) -> Candidate:
    is_sent_again = bool(row.conditions and row.conditions.tries)
    return Candidate(row.traits, row.is_baseline, plugins.defenses[row.defense].declared.surrogate, is_sent_again)


@dataclass(frozen=True)
class _Builder:
    _row: RowPlan
    _baseline: RowPlan
    _hints: Stage
    _generation: Callable[[Stage], str]
    _rekey: Rekey
    _in_tf32: InTf32

    def clean(self) -> Cell:
        assert self._row.conditions is not None
        cell = Cell(key=self._row.conditions.clean_key(self._row.defended), attack=CLEAN, stage=CLEAN)
        cell.key = self._rekey(self._row, cell, None, None)
        return cell

    def hints(self) -> Cell:
        return self._cell(self._baseline, self._hints, None, None)

    def chain(self, stages: Sequence[Stage], after: str) -> list[Cell]:
        cells = []
        for stage in stages:
            wish = stage.declared.uses_hints
            uses_hints = wish == "always" or (wish == "defended" and not self._row.is_baseline)
            cells.append(self._cell(self._row, stage, after, self.hints().key if uses_hints else None))
            after = cells[-1].key
        return cells

    def _cell(self, row: RowPlan, stage: Stage, after: str | None, hints: str | None) -> Cell:
        assert row.conditions is not None
        generation = self._generation(stage)
        identity = identity_of(stage, generation)
        cell = cell_of(stage, row.conditions.attack_key(row.defended, identity, after, hints), after, identity)
        cell.uses_hints = hints is not None
        if not generation:
            cell.key = self._rekey(row, cell, stage, hints)
        tf32_key = key_of(cell.key, "tf32 convolutions")
        if self._in_tf32(cell.key, tf32_key):
            cell.key, cell.tf32_convolutions = tf32_key, True
        return cell
