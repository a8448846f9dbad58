"""What a report is made from."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from reports.key import RowKey
from reports.records import Checks, Poisoned, Timing

Mask = NDArray[np.bool_]
BASELINE = "none"
AUDIT = "audit"
STORED = "stored"
"""Two columns that a row has only where they broke an image that the named attacks left."""
CURVE = "curve"
SEVERITIES = (1, 2, 3, 4, 5)
NO_PREDICTION = -1
REFUSED = -2
"""In place of a class: the logits weren't finite, or a detector refused the image."""
DRAWS = 9
BLOCK = 500
"""Images are attacked in fixed ranges of this many, each with its own seed."""
Approach = Literal["gradients", "adapted-gradients", "queries", "transfer"]
"""What an attack relies on: the defence's own gradients, averaged or surrogate ones, its outputs, or another model."""


class Example(NamedTuple):
    attack: str
    image_index: int
    label: int
    prediction: int
    image: NDArray[np.float32]
    delta: NDArray[np.float32]
    outcome: str = ""
    """`lost` where the baseline keeps this image. `won` where the row does: the example is then the baseline's."""


class Figure(NamedTuple):
    """A column of a further kind of result. It has no value until its cells are stored."""

    title: str
    format: str
    value: float | None
    per_image: NDArray[Any] | None = None
    suffix: str = ""
    """Shown after the value, or in its place."""
    note: str = ""
    remark: str = ""
    """Lines for under the table: one about the column, and one about this row."""
    out_of: int = 0
    """If `per_image` counts successes out of this many, the figure gets a verdict against the baseline's."""
    doubt: str | None = None
    """Why a gain in it would be unverified."""


@dataclass
class Audit:
    """What the audit has done to a row."""

    enabled: bool
    attacked: Mask
    """The images that have faced every piece."""
    taken: dict[str, Mask] = field(default_factory=dict)
    """By each piece's title, the images that it broke."""
    checks: Checks | None = None
    errors: dict[str, str] = field(default_factory=dict)
    """By title, the pieces that raised, as they attacked or as they were tested."""
    inapplicable: set[str] = field(default_factory=set)
    """The pieces that found nothing to work with in this defence."""
    tested: int = 0
    fell_when_tested: int = 0
    """How many images the `checks` had, and how many of those their longer runs broke."""
    attacked_longer: Mask | None = None
    """The images that have faced the longer runs. None while those have broken none, and so needn't go on."""


@dataclass
class Row:
    """One model under one defence at one eps."""

    id: str
    dataset: str
    model: str
    defense: str
    norm: str
    eps: str
    radius: float
    n: int
    classes: int
    seed: int = 0
    precision: str = "float32"
    from_zoo: bool = False
    params: dict[str, JsonValue] = field(default_factory=dict)
    fitted: dict[str, JsonValue] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    """Those seen while running; more follow from the results."""
    labels: NDArray[np.int64] | None = None
    predictions: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For "clean" and each attack that finished on all n images."""
    stages: dict[str, dict[str, Mask]] = field(default_factory=dict)
    """For each attack, the images still correct after each of its stages."""
    pending: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    passes: dict[str, dict[str, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    passes_per_prediction: dict[str, float] | None = None
    timing: Timing | None = None
    versions: dict[str, str] = field(default_factory=dict)
    spectrum: tuple[NDArray[np.float64], Mask] | None = None
    examples: list[Example] = field(default_factory=list)
    approaches: dict[str, dict[str, Approach | None]] | None = None
    """What each stage declared, laid out like `stages`. Without it, the stages' names decide."""
    audit: Audit | None = None
    standard_precision: bool = False
    """Whether `precision` is what the unmodified library uses on that device."""
    votes: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For a randomised defence, laid out like `predictions`: how many of the `DRAWS` were right."""
    skipped: str | None = None
    """Why the defence doesn't apply to this model. Such a row is in the notes, and in no table."""
    title: str | None = None
    model_title: str | None = None
    """The labels that the user gave."""
    split: str = "test"
    baseline: str = BASELINE
    """The `defense` of the row that its verdict compares with."""
    setting: tuple[tuple[str, str], ...] = ()
    """What else must be equal for two rows to be compared, as pairs of a name and a value."""
    other_values: frozenset[str] = frozenset()
    """This defence with each set of parameters that the folder has tried on these images."""
    fitted_on: int | None = None
    """How many training images, where that was limited."""
    identity: RowKey | None = None
    figures: dict[str, Figure] = field(default_factory=dict)
    invalid: dict[str, int] = field(default_factory=dict)
    """The attacks whose examples all broke the threat model, with their number."""
    ties: int | None = None
    """On how many clean images the largest logits are equal. None where that wasn't recorded."""
    planned_n: int | None = None
    """Where `n` is only the images that are finished so far."""
    refused: int | None = None
    """How many clean images. None for a defence that can't."""
    control_for: str | None = None
    """The `defense` of the detector whose refusals it matches."""
    attacker: dict[str, int] = field(default_factory=dict)
    """`tries` and `poison`, where the run has them."""
    poisoned: Poisoned | None = None
    ignored: dict[str, int] = field(default_factory=dict)
    """By attack, how many of its examples broke the threat model."""
    radii: NDArray[np.float64] | None = None
    """Each image's smallest breaking eps: 0 where it is wrong when clean, and infinite where nothing broke it."""
    certified: Mask | None = None
    class_names: dict[int, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    """Keys that further kinds of result add to its JSON record."""

    @property
    def key(self) -> RowKey:
        """A row that was made by hand has only its names to go by."""
        group = self.dataset, self.split, self.n, self.model, str(self.setting), self.norm, self.radius, self.eps, ""
        return self.identity or RowKey(*group, self.defense, "", self.seed)

    @property
    def group(self) -> tuple[str, str, str, str]:
        """As a table names it."""
        return self.dataset, self.model, self.norm, self.eps

    @property
    def comparable(self) -> tuple[object, ...]:
        """Equal for rows that may be paired image by image."""
        return self.key.group

    @property
    def correct(self) -> dict[str, Mask]:
        masks: dict[str, Mask] = {name: predictions == self.labels for name, predictions in self.predictions.items()}
        # With an attack missing, a worst case would overstate robustness.
        missing = {*self.pending, *self.failed} - {"timing", AUDIT, *self.figures}
        if "clean" in masks and len(masks) > 1 and not missing:
            masks["worst"] = np.logical_and.reduce(list(masks.values()))
        return masks

    @property
    def kept_by_named_attacks(self) -> Mask:
        masks = [mask for name, mask in self.correct.items() if name not in (AUDIT, STORED, "worst")]
        kept: Mask = np.logical_and.reduce(masks)
        return kept

    def lacks(self, column: str, cause: str | None) -> None:
        """It has failed, or without a cause is yet to run."""
        if cause:
            self.failed[column] = cause
        elif column not in self.pending:
            self.pending.append(column)

    @property
    def unaudited(self) -> Mask:
        """The images that it keeps, and that the audit hasn't attacked."""
        kept = self.correct["worst"]
        return kept & ~self.audit.attacked if self.audit else kept

    @property
    def due_longer_runs(self) -> Mask:
        kept = self.correct["worst"]
        audit = self.audit
        return kept & ~audit.attacked_longer if audit and audit.attacked_longer is not None else np.zeros_like(kept)
