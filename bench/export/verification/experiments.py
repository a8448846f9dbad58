"""Goes through experiments, models and rows, and gives each cell the checks that its kind has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from attacks.faults import one_line
from bench.config import imports
from bench.data.split import Split
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import certificates, corruptions, replay
from bench.evaluation.task import Task
from bench.execution import restore
from bench.execution.run import Run
from bench.export import trust
from bench.export.bundle import Bundle, corrupted_key
from bench.export.reopening import reopened, stored_images, was_given_as_object
from bench.export.verification import documents, spot_attack
from bench.export.verification.outcome import Verification
from bench.export.verification.records import RecordChecker
from bench.machine import crashes, devices
from bench.results import reading
from bench.store import damage, upgrade
from bench.store.cache import Cache
from bench.store.cell_folder import DamagedError
from bench.store.manifest import Manifest
from bench.store.plan import Cell, ModelPlan, RowPlan
from bench.store.store import Store, describe_unreadable
from reports.constants import SEVERITIES

_NEEDS_TRUST = "That takes the bundle's code: read it, and add --trust-code."
_NEEDS_PYTHON = "It was passed in as an object, so verify it from Python: bench.compare(..., out=FOLDER).verify()."


def verify_all(
    store: Store,
    manifests: list[Manifest],
    device: torch.device,
    is_trusted: bool,
    attack: bool = False,
    runs: Sequence[Run] = (),
) -> Verification:
    """Checks these experiments' files, and every figure that rests on them.

    An experiment that can't be loaded raises InputError if only one `run` command was asked for. Among several, it is
    one more problem.

    Args:
        store: A results folder, or an unpacked bundle.
        manifests: The experiments.
        device: Where to run their models.
        is_trusted: Whether a bundle's code may run. Without that, what needs it is listed as unchecked.
        attack: Whether to attack a sample of each row's robust images too.
        runs: Any of the experiments that are still open, with the objects that were passed to `compare`.
    """
    bundle = Bundle.at(store)
    outcome = Verification(problems=bundle.damage() if bundle else [])
    verifier = _Verifier(store, bundle, outcome, attack)
    open_runs = {run.manifest.id: run for run in runs}
    for manifest in manifests:
        is_open = manifest.id in open_runs
        opening = nullcontext(open_runs[manifest.id]) if is_open else reopened(store, manifest, device, is_trusted)
        try:
            with opening as run, imports.frozen(rerun=False) if is_open else nullcontext():
                verifier.check_experiment(manifest, run, has_objects=is_open)
        except InputError as error:
            if len({each.command_id for each in manifests}) == 1 and not outcome.problems:
                raise
            outcome.problems.append(f"experiment {manifest.command_id} can't be checked: {error}")
    if bundle:
        try:
            documents.check(store, bundle, outcome)
        except (ValueError, LookupError) as error:
            outcome.problems.append(f"the bundle's report can't be made again: {one_line(error)}")
    return outcome


@dataclass
class _Verifier:
    """Checks one experiment after another, and gathers what it finds in `outcome`."""

    store: Store
    bundle: Bundle | None
    outcome: Verification
    attack: bool
    done: set[object] = field(default_factory=set)
    """The checks so far. Rows and experiments share cells, and each is checked once for each model that claims it."""

    def check_experiment(self, manifest: Manifest, run: Run, has_objects: bool) -> None:
        """Checks the files and the rows of the experiment `manifest`, whose models and defences `run` loads."""
        self.outcome.problems += damage.find(self.store, manifest, thorough=True)
        not_packed = self.bundle.index.caches if self.bundle else []
        with devices.arithmetic(), devices.seeded(run.experiment.seed):  # the run's own float32 settings and seed
            for model_index, plan in enumerate(self.store.plans(manifest)):
                if plan is None:
                    continue
                unreadable = Cache(self.store).unreadable([file for file in plan.files if file not in not_packed])
                self.outcome.problems += map(describe_unreadable, unreadable)
                test = None if has_objects else stored_images(self.store, manifest, model_index)
                for row in plan.rows:
                    if not row.columns:
                        continue
                    name = manifest.row_name(model_index, row.defense)
                    name += f", seed {run.experiment.seed}" if manifest.siblings else ""
                    obstacle = None if has_objects else _obstacle(run, model_index, row)
                    if test is None and not obstacle:
                        test = run.model_and_data(model_index).test
                    if test is not None:
                        self._check_records(manifest, model_index, row, test, name)
                    if obstacle:
                        self.outcome.skipped.append(f"The predictions of {name}. {obstacle}")
                    elif self.store.state_file(row.state_key) not in unreadable:
                        self._check_model(manifest, run, model_index, plan, row, name)

    def _new_cells(self, manifest: Manifest, model_index: int, row: RowPlan, by_model: bool) -> Iterator[Cell]:
        """The cells of a row that haven't been checked on its images, or `by_model` on its defended model.

        One that ran on the undefended model, to make starting points for this row's attacks, holds no figure of it.
        """
        facts = manifest.models[model_index]
        subject: tuple[object, ...] = (facts.data, facts.n)
        if by_model:
            sources = (manifest.experiment.models[model_index].source, manifest.experiment.defenses[row.defense].source)
            subject += (*sources, row.state_key)
        for cell in row.all_cells():
            radius = cell.up_to or row.threat.radius
            check = (subject, cell.key, cell.after, (row.threat.norm, radius) if cell.after or cell.up_to else None)
            if not row.runs_undefended(cell) and check not in self.done:
                self.done.add(check)
                yield cell

    def _check_records(self, manifest: Manifest, model_index: int, row: RowPlan, test: Split, name: str) -> None:
        """Checks a row's cells against the `test` images, with no model."""
        checker = RecordChecker(self.store, manifest.models[model_index], test, row, self.outcome)
        for cell in self._new_cells(manifest, model_index, row, by_model=False):
            self._note(name, row, cell, checker.problems_in(cell))

    def _check_model(
        self, manifest: Manifest, run: Run, model_index: int, plan: ModelPlan, row: RowPlan, name: str
    ) -> None:
        """Rebuilds a row's defended model, and holds its cells against it. An error in that model is one problem."""
        n = manifest.models[model_index].n
        try:
            with crashes.step(f"verifying {name}"):  # if this kills the process, it raises after the restart
                model = restore.defended_model(run, model_index, plan, row)
                task_for = partial(Task, self.store, run.manifest, run.plugins, row, span=(0, n), model=model)
                for cell in self._new_cells(manifest, model_index, row, by_model=True):
                    with suppress(DamagedError):  # `damage.find` has named the file
                        self._note(name, row, cell, self._replay(manifest, model_index, task_for(cell), name))
                if self.attack and row.has_attacks and row.threat.radius:
                    self._attack(run, model_index, plan, task_for(row.clean_cell), name)
        except InputError:  # the experiment can't be loaded at all, which the caller reports
            raise
        except DamagedError as error:
            self.outcome.problems.append(f"{name}: {error}")
        except PLUGIN_ERRORS as error:  # whatever the user's model or defence may raise
            self.outcome.problems.append(f"{name}: {one_line(error)}")

    def _replay(self, manifest: Manifest, model_index: int, task: Task, name: str) -> Iterator[str]:
        """Yields each stored answer in the task's cell that its model doesn't give again."""
        row = task.row
        _, n = task.span
        checked = self.outcome.checked
        if not replay.can_replay(row):
            self.outcome.limits.append(
                f"The predictions of {name}, as {upgrade.WHY_BOUNDS_ONLY}. `run` judges them afresh."
            )
            return
        if row.traits.randomized:
            self.outcome.limits.append(_limit_of_draws(row, name))
        if task.cell.kind == "certified":
            count, problems = certificates.recheck(task)
            checked["certificates, drawn at random and computed again"] += count
            if count < n:
                self.outcome.limits.append(
                    f"The other certificates of {name}, past the {count:,} that a minute allowed."
                )
            if task.model.declared.certificate_alpha:
                self.outcome.limits.append(f"The certified radii of {name}, more exactly than two runs agree.")
            yield from problems
        elif task.cell.kind == "corrupted":
            if self.bundle and self.bundle.holds(manifest) and not self.bundle.index.corrupted:
                self.outcome.limits.append("The answers for corrupted images, which this bundle lacks.")
                return
            corruption_count = len(manifest.models[model_index].inputs.get("corrupted", {}))
            count = corruptions.sample_size(task.model.model_and_data, max(1, corruption_count))
            yield from corruptions.recheck(task, count, self._corrupted_images(manifest, model_index, task))
            checked["corrupted images, classified again"] += count * len(SEVERITIES)
            if count < n:
                self.outcome.limits.append(f"The answers for corrupted images, past the first {count:,} of each kind.")
        else:
            yield from replay.problems_in(
                self.store, task.model, row, task.cell, n, checked, manifest.experiment.poison
            )

    def _corrupted_images(self, manifest: Manifest, model_index: int, task: Task) -> Callable[[int], Split]:
        """A function from a severity to the images under the task's corruption: the packed ones, or the user's."""
        if self.bundle is None or not self.bundle.holds(manifest):
            return partial(corruptions.load, task.manifest.experiment, task.model.model_and_data, task.cell.stage)
        place = self.bundle.index.corrupted.get(corrupted_key(manifest, model_index), "images/corrupted.npz")
        images = self.bundle.images
        return lambda severity: images(place, corruptions.name_in_sample(task.cell.stage, severity))

    def _attack(self, run: Run, model_index: int, plan: ModelPlan, task: Task, name: str) -> None:
        """Attacks a sample of the images that the task's row calls robust."""
        row = task.row
        span = (0, row.settled_at or run.manifest.models[model_index].n)
        pairs = reading.of_model(self.store, run.manifest, model_index, plan, span=span)
        result = next(result for planned, result in pairs if planned is row)
        if "worst" not in result.correct:
            self.outcome.skipped.append(f"The robust images of {name}, as it has no worst case. Finish its run.")
            return
        undefended = restore.defended_model(run, model_index, plan, plan.baseline)
        problems = spot_attack.problems(task, undefended, result.scores["worst"], self.outcome)
        self.outcome.problems += [f"{name} at {row.threat.eps}: {problem}" for problem in problems]

    def _note(self, name: str, row: RowPlan, cell: Cell, problems: Iterator[str]) -> None:
        """Adds the `problems` of one cell of the row called `name`."""
        self.outcome.problems += [f"{name} / {cell.stage} at {row.threat.eps}: {problem}" for problem in problems]


def _obstacle(run: Run, model_index: int, row: RowPlan) -> str | None:
    """Why a row's defended model can't be loaded, with the cure. None if it can."""
    spec = run.experiment.models[model_index]
    defenses = run.experiment.defenses
    if spec.source == trust.WITHHELD or defenses[row.defense].label == trust.WITHHELD:
        return _NEEDS_TRUST
    return _NEEDS_PYTHON if any(map(was_given_as_object, (spec, *defenses))) else None


def _limit_of_draws(row: RowPlan, name: str) -> str:
    """What a replay can't show of a random defence's row."""
    if row.key.draws:
        return f"How often {name} is right, more exactly than chance allows, as other hardware draws other numbers."
    return f"The answers of {name} that were right, as it is random and no count of its draws is stored."
