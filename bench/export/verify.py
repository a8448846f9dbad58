"""Checks experiments again: that each of their records is undamaged, and that each stored prediction holds."""

from dataclasses import dataclass, field

import torch

from attacks.faults import one_line
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import replay
from bench.evaluation.replay import Tally
from bench.execution import restore
from bench.execution.run import Run
from bench.export.bundle import Bundle
from bench.export.reopening import reopened
from bench.machine import crashes, devices
from bench.store import damage
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan, RowPlan
from bench.store.store import Store, describe_unreadable


def verify_all(store: Store, manifests: list[Manifest], device: torch.device) -> Tally:
    """Checks that these experiments' files are undamaged, and that each stored adversarial example is valid and works.

    Returns how many examples were checked, and every problem. An experiment that can't be loaded raises InputError if
    only one `run` command was asked for. Among several, it is one more problem.

    Args:
        store: A results folder, or an unpacked zip from `export` (a bundle).
        manifests: The stored settings of each experiment to check.
        device: Where to run their models.
    """
    verifier = _Verifier()
    tally = verifier.tally
    bundle = Bundle.at(store)
    if bundle:
        tally.problems += bundle.damage()
    is_one_command = len({manifest.command_id for manifest in manifests}) == 1
    for manifest in manifests:
        # `export` leaves out cached training features on purpose, so their absence is no damage.
        not_packed = bundle.index.caches if bundle and bundle.holds(manifest) else []
        with reopened(store, manifest, device, bundle) as run:
            try:
                verifier.check_experiment(run, not_packed)
            except InputError as error:
                if is_one_command:
                    raise
                tally.problems.append(f"experiment {manifest.command_id} can't be checked: {error}")
    tally.problems = list(dict.fromkeys(tally.problems))  # experiments that share a file report it once
    return tally


@dataclass
class _Verifier:
    """Checks one experiment after another, and gathers what it finds in `tally`."""

    tally: Tally = field(default_factory=Tally)
    checked_cells: set[str] = field(default_factory=set)
    """The keys of the cells so far. Rows and experiments share cells, and each is checked once."""

    def check_experiment(self, run: Run, not_packed: list[str]) -> None:
        """Verifies one experiment: notes as problems its damaged files, and predictions that its models don't repeat.

        `not_packed` are the cached files that the `export` command leaves out of its zip, whose absence is no damage.
        """
        store = run.store
        self.tally.problems += damage.find(store, run.manifest, thorough=True)
        with devices.arithmetic(), devices.seeded(run.experiment.seed):  # the run's own float32 settings and seed
            for model_index, plan in enumerate(store.plans(run.manifest)):
                if plan is None:  # a plan is the stored list of a model's defences and attacks, and may be unreadable
                    continue
                # `plan.files` are the fitted defences and other cached records that this model's results rest on.
                unreadable = Cache(store).unreadable([file for file in plan.files if file not in not_packed])
                self.tally.problems += map(describe_unreadable, unreadable)
                for row in plan.rows:
                    # A row is one defence at one eps. It has no `columns` (attacks) if it never ran, and can't be
                    # rebuilt if the file of its fitted state is damaged.
                    if row.columns and store.state_file(row.state_key) not in unreadable:
                        problems = self._check_row(run, model_index, plan, row)
                        self.tally.problems += problems

    def _check_row(self, run: Run, model_index: int, plan: ModelPlan, row: RowPlan) -> list[str]:
        """Verifies one defence at one eps: rebuilds the defended model, and runs the stored examples through it.

        Returns a message for each stored result that doesn't hold. If the model raises an error, or its stored fit
        can't be read, that is the only message.
        """
        row_name = run.manifest.row_name(model_index, row.defense)
        if run.manifest.siblings:  # the command had several seeds
            row_name += f", seed {run.experiment.seed}"
        n = run.manifest.models[model_index].n
        problems = []
        try:
            with crashes.step(f"verifying {row_name}"):  # if this kills the process, it raises after the restart
                defended = restore.defended_model(run, model_index, plan, row)
                for cell in row.all_cells():
                    # A cell is one attack stage's results. One that ran on the undefended model, to make examples for
                    # this defence's attacks, can't be checked on this model. One that rows share is checked only once.
                    if row.runs_undefended(cell) or cell.key in self.checked_cells:
                        continue
                    self.checked_cells.add(cell.key)
                    for problem in replay.problems_in(run.store, defended, row, cell, n, self.tally):
                        problems.append(f"{row_name} / {cell.stage} at {row.threat.eps}: {problem}")
        except InputError:  # the experiment can't be loaded at all, which the caller reports
            raise
        except DamagedError as error:
            return [f"{row_name}: {error}"]
        except PLUGIN_ERRORS as error:  # whatever the user's model or defence may raise
            return [f"{row_name}: {one_line(error)}"]
        return problems
