"""A model's plan: for each row, the cells of work that it consists of, and the keys of their results."""

import math
from bisect import bisect_left
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import JsonValue

from bench.config.experiment import Experiment, ThreatSpec
from bench.store.cache_key import CacheKey
from bench.store.cell_folder import Span
from bench.store.notes import Pace, TimingNote, Traits
from bench.store.record import MASKED, Record
from reports.constants import Approach

CLEAN = "clean"
WHOLE_JOB = "*"
"""In `Failures`, in place of a cell's key."""

CellKind = Literal["accuracy", "curve", "certified", "corrupted", "poisoned", "rejudged"]
"""Which module of `bench.evaluation` computes a cell."""


class Cell(Record):
    """One stage of one attack on one defended model: the unit that is stored, and shared between runs."""

    key: str
    """The name of its folder in `cells/`."""
    attack: str
    """The attack's source, as the registry loads it."""
    stage: str
    kind: CellKind = "accuracy"

    # What it starts from.
    after: str | None = None
    """The key of an earlier cell. Only the images that are still robust after that one are attacked."""
    needs: list[str] = []
    """The keys of other cells whose examples it reads."""
    uses_transfer_examples: bool = False
    undefended: "Cell | None" = None
    """The undefended model's cell whose examples it starts from. Whichever job comes first runs that."""

    # What its attack declared, and that attack's hashes.
    approach: Approach | None = None
    min_classes: int = 2
    title: str = ""
    code: str = ""
    identity: str = ""

    # How and when it runs.
    tf32_convolutions: bool = False
    """Whether it searches as PyTorch does by default on a recent GPU."""
    up_to: float = 0
    """For a curve's cell: the eps that it searches up to. It runs with the first row whose eps is no smaller."""
    expensive: bool = False
    """Whether it waits until every row has its cheap columns on the first block."""
    expected_seconds: float = 0
    """Per image, on one core or GPU."""


class AuditStep(StrEnum):
    """What a round of the audit does. A row's audit goes through those that are due, in this order."""

    SCREEN = "screen"
    """Runs the adaptive attacks, but for RayS, on the wins of a plain defence whose gain isn't significant."""
    ATTACK = "attack"
    """Runs every adaptive attack on images that are still robust."""
    TEST = "test"
    """Tests on a sample that those attacks work, which includes longer runs. It makes no image count as audited."""
    EXTEND = "extend"
    """Gives the longer runs to the robust images outside that sample, if they broke any inside it."""
    SHARE = "share"
    """Tries the examples that were found on the model's other rows."""


class AuditRound(Record):
    """One step of the audit on some images: a chain of cells, each on the images that the last one left robust."""

    step: AuditStep
    images: list[int]
    """Their indices in the test set, in order."""
    cells: list[Cell]
    scope: Literal["block", "all"]
    """Whether it was planned from the results of one block, or from those of all the images."""
    n: int
    """Where the images end whose results it was planned from."""
    borrowed: bool = False
    """Whether another run planned it, and this run only counts it as far as it is stored."""

    def touches(self, span: Span | None) -> bool:
        """Whether this round of adaptive attacks has any image in the range `span`, and so has work to do there.

        None stands for the whole test set.
        """
        if span is None:
            return True
        start, stop = span
        # `images` is sorted, so these are the counts of its images below each end.
        return bisect_left(self.images, start) < bisect_left(self.images, stop)

    @property
    def is_final(self) -> bool:
        """Whether this is a round of adaptive attacks that this run must finish last, once every block has results.

        Its images were picked from the results on the whole test set. The audit of a single block of 500 images ignores
        such a round, or its choices would depend on where the run was stopped. A `borrowed` round, which an earlier run
        left and this one needn't finish, doesn't change while this one goes on.
        """
        return self.scope == "all" and not self.borrowed


class RowPlan(Record):
    """One defence on one model at one eps."""

    defense: int
    """Its index in the experiment's defences."""
    threat: ThreatSpec
    params: Annotated[dict[str, JsonValue], MASKED] = {}
    skipped: Annotated[str | None, MASKED] = None
    """Why a survey leaves this defence out."""
    error: Annotated[str | None, MASKED] = None
    """Why it could not be fitted, probed or timed."""
    superseded: bool = False
    """Whether its results are only for reading. A new run measures it afresh, and judges its examples again."""

    # The fit.
    fitted: dict[str, JsonValue] = {}
    """The scalars that the fit returned, but for those with a parameter's name, which go into `params`."""
    state_key: str = ""
    """The name of its state's file in `fitted/`."""
    fit_seconds: float = 0
    fits_in_place: bool | None = None
    """Whether `fit` changes the defence itself, so that every process has to call it."""

    # The defended model.
    key: CacheKey = CacheKey()
    traits: Traits = Traits()
    timing: TimingNote | None = None
    pace: Pace | None = None

    # The work.
    columns: dict[str, list[Cell]] = {}
    """The clean cell first, then each attack's stages in order."""
    later_columns: list[str] = []
    """The columns that fill in after a first worst case and verdict, which `fast` gives sooner."""
    inherited: dict[str, list[str]] = {}
    """For each attack, the key of its last cell at the next smaller eps, whose examples count here too."""
    transfer_examples: Cell | None = None
    """The cell that makes points of high loss on the undefended model, for the attacks that start from them."""
    other_cells: dict[str, Cell] = {}
    """By name, the cells that are no column, such as those of certificates and corruptions."""
    borrowed: list[Cell] = []
    """The attacks that other runs made on this classifier. They count as far as they are stored."""
    audit: list[AuditRound] = []
    settled_at: int | None = None
    """Under `--margin`: on how many images its comparison was settled, if that was before the last."""

    @property
    def classifier(self) -> str:
        """The defended model's id, by which runs share its results.

        It hashes the fit and the outputs on a few fixed images, and is empty until planning has both.
        """
        return self.key.classifier

    @property
    def is_planned(self) -> bool:
        """Whether planning has dealt with this defence. Until then it lists no work, but mustn't count as done."""
        # Its clean predictions and attacks are listed (`columns`), or it has failed, or it is left out.
        return bool(self.columns or self.error or self.skipped)

    @property
    def is_baseline(self) -> bool:
        """Whether this is the undefended model, which defences are compared with. It is always defence 0."""
        return self.defense == 0

    @property
    def has_attacks(self) -> bool:
        """Whether any attack is planned besides the clean predictions, so that there is a robust accuracy to report."""
        return len(self.columns) > 1  # one entry for the clean predictions, and one for each attack

    @property
    def clean_cell(self) -> Cell:
        """The plan's entry for the predictions on clean images, which tell attacks which images are worth attacking."""
        return self.columns[CLEAN][0]

    @property
    def sweep(self) -> tuple[int, str, str]:
        """A key that is the same for one defended model at every eps of one norm, as examples can be shared there.

        It holds the model's id (`classifier`) besides the defence's index, as a fit may differ from eps to eps.
        """
        return self.defense, self.classifier, self.threat.norm

    def leads_up_to(self, other: "RowPlan") -> bool:
        """Whether this is the same defended model and norm as `other` at a smaller eps, so its examples count there."""
        return self.sweep == other.sweep and self.threat.radius < other.threat.radius

    def column_cells(self) -> list[Cell]:
        """The steps that get a column in the results table: the clean predictions, then each stage of each attack.

        The adaptive attacks that check a defence's gain over the undefended model aren't among them, nor other runs'.
        """
        return [cell for stages in self.columns.values() for cell in stages]

    def cells(self, span: Span | None = None) -> list[Cell]:
        """All the steps (cells) that this run must compute for this defence on the images in `span`, in running order.

        They are the clean predictions and attack stages, other measurements, and then the adaptive attacks. An attack
        on the undefended model comes just before the first stage that starts from its examples, and no sooner, as
        another job may have run it by then.
        """
        if span and self.settled_at and span[0] >= self.settled_at:
            return []
        by_key: dict[str, Cell] = {}
        for cell in self.column_cells():
            # A search that serves every eps `up_to` some value, as for `--curve`, runs only with the largest of them.
            if cell.up_to > self.threat.radius:
                continue
            if undefended := self._undefended_input(cell):
                by_key.setdefault(undefended.key, undefended)
            by_key.setdefault(cell.key, cell)
        # A `borrowed` round is another run's, which this one needn't finish.
        rounds = [each for each in self.audit if not each.borrowed and each.touches(span)]
        audit_cells = [cell for audit_round in rounds for cell in audit_round.cells]
        return [*by_key.values(), *self.other_cells.values(), *audit_cells]

    def borrowed_cells(self) -> list[Cell]:
        """The attack stages that other runs made on this defended model, with those of their adaptive attacks (audit).

        An image that they broke counts as broken here too, but this run doesn't have to finish them.
        """
        audit_cells = [cell for audit_round in self.audit if audit_round.borrowed for cell in audit_round.cells]
        return [*self.borrowed, *audit_cells]

    def all_cells(self) -> list[Cell]:
        """The steps that this run computes for this defence at this eps, and those that it borrows from other runs.

        These are the results to check for damage, or to export.
        """
        return [*self.cells(), *self.borrowed_cells()]

    def attack_cells(self) -> list[Cell]:
        """Every attack stage whose adversarial examples count against this defence at this eps.

        They are this run's attacks, other runs' (`borrowed`), and the adaptive ones (`audit`). Examples from this run's
        smaller eps count too, but the plans for those eps list their stages.
        """
        named = [cell for name, stages in self.columns.items() if name != CLEAN for cell in stages]
        audit_cells = [cell for audit_round in self.audit for cell in audit_round.cells]
        return [*named, *self.borrowed, *audit_cells]

    def round_of(self, cell: Cell) -> AuditRound | None:
        """The round of adaptive attacks (the audit) that the attack stage `cell` belongs to.

        None for any other stage. Callers use it to tell the audit's work, which runs last and only on chosen images,
        from the rest.
        """
        for audit_round in self.audit:
            if any(cell.key == member.key for member in audit_round.cells):
                return audit_round
        return None

    def inputs_of(self, cell: Cell) -> list[str]:
        """The keys of the stored results that the attack stage `cell` reads, and so can't run without."""
        keys = [cell.after] if cell.after else []  # the stage whose robust images it attacks
        # The attack on the undefended model whose examples it starts from, if any.
        if undefended := self._undefended_input(cell):
            keys.append(undefended.key)
        return [*keys, *cell.needs]  # `needs` are other stages whose examples it reads

    def runs_undefended(self, cell: Cell) -> bool:
        """Whether the step `cell` must run on the undefended model, to make examples for this defence's attacks."""
        # It makes the transfer examples that attacks share, or the starts that one stage names as `undefended`.
        return cell is self.transfer_examples or any(cell is own.undefended for own in self.column_cells())

    def _undefended_input(self, cell: Cell) -> Cell | None:
        """The attack on the undefended model whose examples the stage `cell` starts from, and so must run first.

        That is the one that makes the transfer examples for all attacks, or one that the stage names for itself, as the
        search for `--curve` does. None if it needs none.
        """
        return self.transfer_examples if cell.uses_transfer_examples else cell.undefended


class ModelPlan(Record):
    """All of one model's rows in one experiment."""

    rows: list[RowPlan]
    versions: dict[str, str]
    """Of the libraries that it was planned with."""
    files: list[str] = []
    """The notes and fits that it rests on, relative to the results folder."""
    finished: bool = False
    """Whether the run has ended. After that, a block that is neither stored nor failed has been lost."""
    last_results: list[RowPlan] = []
    """For each row that now fails before it has cells: the row as the same command last planned it."""
    class_names: dict[int, str] = {}

    def cells_against(self, row: RowPlan) -> list[Cell]:
        """Every attack stage whose examples count against `row`: its own, and those at its defence's smaller eps."""
        rows = [other for other in self.rows if other is row or other.leads_up_to(row)]
        return [cell for other in rows for cell in other.attack_cells()]

    def with_whole_batches(self, count: int) -> int:
        """How many images it takes to repeat the predictions for the first `count`, as some need their whole batch."""
        sizes = {row.key.batch_size for row in self.rows if row.key.batch_size}
        # A random defence's draws for an image depend on the size of its batch.
        sizes |= {row.traits.effort.judged_together for row in self.rows if row.traits.randomized}
        return max((math.ceil(count / size) * size for size in sizes), default=count)

    @classmethod
    def blank(cls, experiment: Experiment) -> "ModelPlan":
        """A plan with an empty row for each defence and eps: the planner's start, and a stand-in until it has run."""
        defenses = range(len(experiment.defenses))
        rows = [RowPlan(defense=defense, threat=threat) for threat in experiment.threats for defense in defenses]
        return cls(rows=rows, versions={})

    @property
    def baseline(self) -> RowPlan:
        """The undefended model's row at the first eps.

        It gives that model's id and properties, which no eps changes.
        """
        return self.rows[0]

    def before_failures(self) -> "ModelPlan":
        """A copy of the plan in which each defence that now fails has its entry from the last run where it worked.

        So its stored results can still be reported. A defence that never worked stays as it is.
        """
        earlier = {(row.defense, row.threat): row for row in self.last_results}
        rows = [earlier.get((row.defense, row.threat), row) for row in self.rows]
        return self.model_copy(update={"rows": rows})

    def without_final_audit(self) -> "ModelPlan":
        """A copy of the plan without the adaptive attacks that were chosen at the end, from the results on all images.

        In what is left no block of 500 images depends on another, so each can be finished and read by itself.
        """
        rows = []
        for row in self.rows:
            rounds = [audit_round for audit_round in row.audit if not audit_round.is_final]
            rows.append(row.model_copy(update={"audit": rounds}))
        return self.model_copy(update={"rows": rows})


class Failures(Record):
    """Why some of one job's cells failed."""

    messages: Annotated[dict[str, str], MASKED] = {}
    """By the cell's key, or under `WHOLE_JOB`."""
