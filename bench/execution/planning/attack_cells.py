"""Turns the attacks that are chosen for each row into cells, each with the key that its results are stored under."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from bench.config.attack_plugin import Stage
from bench.config.hashing.keys import key_of
from bench.execution.planning.attack_choice import RowFacts, choose
from bench.execution.run import Run
from bench.machine import cuda
from bench.store import attack_files, redo
from bench.store.cache import Cache
from bench.store.plan import CLEAN, Cell, RowPlan


def cell_of(stage: Stage, key: str, after: str | None, identity: str, max_cheap_passes: int = 500) -> Cell:
    """The cell in which an attack's `stage` runs.

    Args:
        stage: The stage, whose declarations are copied.
        key: The key to store its results under.
        after: The key of the cell whose robust images it attacks.
        identity: The stage's hash, with whatever else tells its results apart.
        max_cheap_passes: The most that a cheap stage spends on a robust image. One run of APGD takes 203 passes, and
            the next stage of AutoAttack nine times as many.
    """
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
        expensive=sum(declared.cost) > max_cheap_passes,
    )


@dataclass(frozen=True)
class AttackCells:
    """Makes the clean cell and the attacks' cells for the rows of one model."""

    run: Run
    model_index: int
    cache: Cache

    def add_to(self, rows: list[RowPlan]) -> None:
        """Fills in the `columns` of each of the model's rows that is fitted and probed. Smaller eps come first."""
        ready = [row for row in rows if row.classifier]
        for row in ready:
            peers = [peer for peer in ready if peer.threat == row.threat]
            baseline = next((peer for peer in peers if peer.is_baseline), None)
            if baseline is None:
                continue
            smaller_eps = [other for other in ready if other.leads_up_to(row)]
            row.columns = {CLEAN: [Cell(key=row.key.clean_cell(), attack=CLEAN, stage=CLEAN)]}
            for label, stages in self._choose_columns(row, peers).items():
                inherited = [other.columns[label][-1].key for other in smaller_eps if label in other.columns][-1:]
                # What a thorough attack broke at a smaller eps needs no second search.
                is_thorough = any(stage.declared.escalates_to for stage in stages)
                after = inherited[0] if is_thorough and inherited else row.clean_cell.key
                row.columns[label] = self._chain(row, baseline, stages, after)
                row.inherited[label] = inherited
            if any(cell.uses_transfer_examples for cell in row.cells()):
                row.transfer_examples = self._transfer_examples(baseline)

    def _choose_columns(self, row: RowPlan, peers: list[RowPlan]) -> dict[str, tuple[Stage, ...]]:
        """The stages of each of a row's attacks. `--no-audit` keeps only the named ones, and flags what that misses."""
        plugins = self.run.plugins
        columns = choose(
            self._facts(row), [self._facts(peer) for peer in peers], plugins.attacks, plugins.attacks_by_weakness
        )
        if self.run.experiment.audit != "off":
            return columns
        named = {attack.label: columns[attack.label] for attack in plugins.attacks}
        wanted = {stage.identity for stages in columns.values() for stage in stages}
        kept = {stage.identity for stages in named.values() for stage in stages}
        if wanted != kept and (row.traits.hides_gradients or row.traits.rejects):
            row.traits = row.traits.model_copy(update={"flags": [*row.traits.flags, "named-attacks-only"]})
        return named

    def _facts(self, row: RowPlan) -> RowFacts:
        has_surrogate = self.run.plugins.defenses[row.defense].declared.surrogate
        return RowFacts(row.traits, row.is_baseline, has_surrogate, is_sent_again=bool(row.key.tries))

    def _chain(self, row: RowPlan, baseline: RowPlan, stages: Sequence[Stage], after: str) -> list[Cell]:
        """A cell for each stage, on the images that the one before left robust. The first follows the cell `after`."""
        cells = []
        for stage in stages:
            wish = stage.declared.uses_hints
            uses_transfer_examples = wish == "always" or (wish == "defended" and not row.is_baseline)
            start_points = self._transfer_examples(baseline).key if uses_transfer_examples else None
            cell = self._cell(row, stage, after, start_points)
            cells.append(cell)
            after = cell.key
        return cells

    def _transfer_examples(self, baseline: RowPlan) -> Cell:
        """The cell that makes points of high loss on the undefended model. All rows at that eps share it."""
        return self._cell(baseline, self.run.plugins.transfer_attack, after=None, start_points=None)

    def _cell(self, row: RowPlan, stage: Stage, after: str | None, start_points: str | None) -> Cell:
        """The cell of one stage on one row. `after` and `start_points` are as for `CacheKey.attack_cell`."""
        identity = self._identity(stage)
        cell = cell_of(stage, row.key.attack_cell(identity, after, start_points), after, identity)
        cell.uses_transfer_examples = start_points is not None
        tf32_key = key_of(cell.key, "tf32 convolutions")
        if self._searches_in_tf32(cell.key, tf32_key):
            cell.key = tf32_key
            cell.tf32_convolutions = True
        return cell

    def _identity(self, stage: Stage) -> str:
        """A hash of a stage, which also changes with `--redo`, its source model and the files that it reads."""
        generation = redo.generation(self.cache, self.run.manifest.models[self.model_index].weights, stage.identity)
        if source := stage.declared.source_model:
            generation += self.run.loader[self.model_index].source(source).fingerprint
        identity = key_of(stage.identity, generation) if generation else stage.identity
        # Each content that its files have had has an identity of its own, so undoing a change finds the results again.
        versions = itertools.count()
        while attack_files.have_changed(self.run.store, identity, self.run.experiment.folder):
            identity = key_of(stage.identity, f"{generation} files {next(versions)}")
        return identity

    def _searches_in_tf32(self, float32_key: str, tf32_key: str) -> bool:
        """Whether a cell's search uses TF32 convolutions, given the keys that it would have without and with them.

        Only `--precision auto` does. It takes up whichever form is stored, and otherwise the device decides.
        """
        store = self.run.store
        if self.run.experiment.precision != "auto" or store.cell(float32_key).spans():
            return False
        return bool(store.cell(tf32_key).spans()) or cuda.has_tf32(self.run.runtime.device)
