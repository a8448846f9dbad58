"""What each of a model's rows consists of."""

from bisect import bisect_left

from pydantic import JsonValue

from bench.experiment.config import Experiment, ThreatSpec
from bench.experiment.identity.ingredients import Conditions, Ingredients
from bench.store.cell_folder import Span
from bench.store.notes import Pace, Timing, Traits
from bench.store.record import Record
from reports.rows import Approach

CLEAN = "clean"


class Cell(Record):
    """One stage of one attack on one defended model: the unit that is stored and shared."""

    key: str
    attack: str
    """The attack's source."""
    stage: str
    after: str | None = None
    """Only the images that this cell left standing are attacked."""
    uses_hints: bool = False
    expected_seconds: float = 0
    """Per image, on one core or GPU."""
    approach: Approach | None = None
    min_classes: int = 2
    title: str = ""
    code: str = ""
    identity: str = ""
    """What its stage declared, and that stage's hashes."""
    tf32_convolutions: bool = False
    """Whether it searches as PyTorch does by default on a recent GPU."""
    kind: str = "accuracy"
    """The kind of result that runs it."""
    dear: bool = False
    """Whether it waits until every row has its cheap columns on the first block."""
    up_to: float = 0
    """For one that serves every eps up to this. It runs with the row that has the largest."""
    needs: list[str] = []
    """The keys of the row's other cells whose results it reads."""
    guide: "Cell | None" = None
    """A cell of the undefended model whose results it reads. Whichever job comes first runs it."""


class AuditRound(Record):
    """The audit's pieces on some images, each piece on those that the last one left."""

    images: list[int]
    n: int
    cells: list[Cell]
    is_checks: bool = False
    """Whether it tests the attacks. Its images don't count as audited."""
    is_longer: bool = False
    """Whether it is the longer runs, for images that the tests had no room for."""
    is_from_0_2: bool = True
    """That release didn't write this field."""
    active: bool = True
    """False for one that a run with another n, or this run without the audit, takes as far as it is stored."""
    of_block: bool = False
    """Whether it was planned from one block's results alone. `n` is then where that block ends."""

    def touches(self, span: Span | None) -> bool:
        """Its cells have results only for the blocks that hold some of its images."""
        return span is None or bisect_left(self.images, span[0]) < bisect_left(self.images, span[1])

    @property
    def is_final(self) -> bool:
        """Whether this run planned it once every block was finished."""
        return self.active and not self.of_block


class RowPlan(Record):
    defense: int
    threat: ThreatSpec
    params: dict[str, JsonValue] = {}
    fitted: dict[str, JsonValue] = {}
    fit_key: str = ""
    """The key of its state in `fitted/`."""
    fit_seconds: float = 0
    defended: str = ""
    """Identifies the classifier: its ingredients and behaviour. Empty until it is fitted and probed."""
    error: str | None = None
    traits: Traits = Traits()
    timing: Timing | None = None
    columns: dict[str, list[Cell]] = {}
    """The clean cell first, then each attack's stages in order."""
    inherited: dict[str, list[str]] = {}
    """For each attack, its last cell at the next smaller eps, whose examples count here too, as do those that it
    inherits."""
    hints: Cell | None = None
    ingredients: Ingredients | None = None
    conditions: Conditions | None = None
    fits_in_place: bool | None = None
    stored: list[Cell] = []
    """The stages of other runs' attacks on this classifier. They count as far as they are stored."""
    audit: list[AuditRound] = []
    skipped: str | None = None
    """Why a survey leaves this defence out."""
    pace: Pace | None = None
    recipe: str = ""
    """Identifies the classifier but for the seed: rows that share it are seeds of one defence."""
    further: dict[str, Cell] = {}
    """By name, the cell of each further kind of result."""

    @property
    def is_planned(self) -> bool:
        return bool(self.columns or self.error or self.skipped)

    @property
    def is_baseline(self) -> bool:
        return self.defense == 0

    @property
    def sweep(self) -> tuple[int, str, str]:
        """Equal for one classifier at each eps of one norm."""
        return self.defense, self.defended, self.threat.norm

    def leads_up_to(self, other: "RowPlan") -> bool:
        """Whether this is the same classifier at a smaller eps."""
        return self.sweep == other.sweep and self.threat.radius < other.threat.radius

    def cells(self, span: Span | None = None) -> list[Cell]:
        """Those that these images need, in the order to run them.

        The hints come as late as they can: another job may have made them by then.
        """
        ordered: dict[str, Cell] = {}
        for stages in self.columns.values():
            for cell in (cell for cell in stages if cell.up_to <= self.threat.radius):
                for each in filter(None, (self._guide_of(cell), cell)):
                    ordered.setdefault(each.key, each)
        audit = [cell for each in self.audit if each.active and each.touches(span) for cell in each.cells]
        return [*ordered.values(), *self.further.values(), *audit]

    def borrowed_cells(self) -> list[Cell]:
        """Those that count, but that this run doesn't have to complete."""
        return [*self.stored, *(cell for each in self.audit if not each.active for cell in each.cells)]

    def all_cells(self) -> list[Cell]:
        return [*self.cells(), *self.borrowed_cells()]

    def round_of(self, cell: Cell) -> AuditRound | None:
        return next((each for each in self.audit if any(cell.key == other.key for other in each.cells)), None)

    def inputs_of(self, cell: Cell) -> list[str]:
        """The keys of the cells that `cell` starts from."""
        guide = self._guide_of(cell)
        return [*filter(None, [cell.after, guide.key if guide else None]), *cell.needs]

    def runs_undefended(self, cell: Cell) -> bool:
        return cell is self.hints or any(cell is each.guide for stages in self.columns.values() for each in stages)

    def attack_cells(self) -> list[Cell]:
        """Every cell whose mistakes count against this row, but for those of a smaller eps."""
        named = [cell for name, stages in self.columns.items() if name != CLEAN for cell in stages]
        return [*named, *self.stored, *(cell for each in self.audit for cell in each.cells)]

    def _guide_of(self, cell: Cell) -> Cell | None:
        return self.hints if cell.uses_hints else cell.guide


class ModelPlan(Record):
    rows: list[RowPlan]
    versions: dict[str, str]
    files: list[str] = []
    """The notes and fits that it rests on, relative to the results folder."""
    finished: bool = False
    """Once it is, a block that is neither there nor failed has been lost."""
    last_results: list[RowPlan] = []
    """For each row that now fails before it has cells: the row as the same command last planned it."""
    class_names: dict[int, str] = {}

    @classmethod
    def blank(cls, experiment: Experiment) -> "ModelPlan":
        """Every row, with nothing yet known about it."""
        defenses = range(len(experiment.defenses))
        return cls(rows=[RowPlan(defense=i, threat=t) for t in experiment.threats for i in defenses], versions={})

    def before_failures(self) -> "ModelPlan":
        earlier = {(row.defense, row.threat): row for row in self.last_results}
        return self.model_copy(update={"rows": [earlier.get((row.defense, row.threat), row) for row in self.rows]})

    def without_final_audit(self) -> "ModelPlan":
        rows = [
            row.model_copy(update={"audit": [each for each in row.audit if not each.is_final]}) for row in self.rows
        ]
        return self.model_copy(update={"rows": rows})

    @property
    def baseline(self) -> RowPlan:
        return self.rows[0]


class Failures(Record):
    messages: dict[str, str] = {}
    """By cell key, or under `WHOLE_JOB`."""


WHOLE_JOB = "*"
