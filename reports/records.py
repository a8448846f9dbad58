"""The `json` format, from which every table, plot and MLflow run is made. docs/commands.md explains each key."""

from typing import Any, NotRequired, TypedDict

from pydantic import JsonValue


class Latency(TypedDict):
    batch: int
    median_ms: float
    iqr_ms: float
    overhead: float
    repeats: int


class Timing(TypedDict):
    single: Latency
    batched: Latency
    peak_memory_mb: float
    hardware: str
    noisy: NotRequired[bool]


class Comparison(TypedDict):
    change: float
    interval: list[float]
    won: int
    lost: int
    p: float
    p_adjusted: float


class Joint(TypedDict):
    """The comparison over all of a row's seeds. `won` and `lost` are means."""

    seeds: list[int]
    change: float
    interval: list[float]
    won: float
    lost: float


class Test(TypedDict):
    passed: bool | None
    """None where it can't be built for this defence."""
    result: str


class Checks(TypedDict, total=False):
    """The tests of the gradient attack that came furthest. Empty where none goes through the defence."""

    attack: str
    tests: dict[str, Test]
    goes_on: bool
    """Whether the longer runs were repeated until they broke nothing. Earlier releases made one."""


class Account(TypedDict):
    """A defence's gain over the baseline, in images, from the claim to the verdict."""

    claimed: int
    taken: dict[str, int]
    taken_from_baseline: int
    remaining: int
    audited: int
    checks: Checks | None
    errors: dict[str, str]
    pieces: NotRequired[dict[str, str]]
    """By title: "ran", "didn't apply" or "failed"."""
    reason: str | None
    """Why the gain is unverified."""
    text: str


class Draws(TypedDict):
    """A randomised defence's correct images: on average, by the majority of the draws, and in all of them."""

    mean: float
    majority: int
    worst: int


class Poisoned(TypedDict):
    """Of the `n` untouched images: those that are right beside the poison, beside clean images, and beside noise."""

    correct: int
    n: int
    clean: int
    noise: int
    batch: int | None
    """None for a row whose images can't affect each other."""


class Control(TypedDict):
    """A detector's worst case against that of the `confidence` row that refuses as many clean images."""

    defense: str
    verdict: str
    comparison: Comparison


class FigureComparison(TypedDict):
    """Over all of a row's seeds, with the image as the unit."""

    verdict: str
    change: float
    interval: list[float]
    p_adjusted: float


class Figure(TypedDict):
    title: str
    format: str
    value: float | None
    suffix: NotRequired[str]
    note: NotRequired[str]
    remark: NotRequired[str]
    comparison: NotRequired[FigureComparison]


class Curve(TypedDict):
    median: float | None
    """None where over half of the images resist the largest eps."""
    area: float
    """Under the share of images kept, from 0 to `up_to`. It is the mean radius, with each cut off there."""
    up_to: str
    eps: list[float]
    correct: list[int]
    audited: dict[str, list[int]]
    """At each eps that the audit ran at: how many of the images kept it attacked, and how many are kept."""


class ClassCounts(TypedDict):
    label: int
    name: str
    n: int
    correct: dict[str, int]


class Record(TypedDict):
    """One table row."""

    dataset: str
    model: str
    defense: str
    params: dict[str, JsonValue]
    fitted: dict[str, JsonValue]
    norm: str
    eps: str
    n: int
    correct: dict[str, int]
    passes: dict[str, dict[str, int]]
    seconds: dict[str, float]
    latency_ms: float | None
    overhead: float | None
    flags: list[str]
    verdict: str | None
    comparison: Comparison | None
    intervals: dict[str, list[float]]
    stages: dict[str, dict[str, int]]
    published: dict[str, float] | None
    timing: Timing | None
    passes_per_prediction: dict[str, float] | None
    failed: dict[str, str]
    pending: list[str]
    radius: float
    seed: int
    precision: str
    versions: dict[str, str]
    id: str
    audit: Account | None
    draws: dict[str, Draws] | None
    label: str
    model_label: str
    split: str
    baseline: str
    joint: Joint | None
    comparisons: int
    """How many the p-values of its group are corrected for."""
    setting: str
    """What tells its group from another in the same table that has the same model, eps and n."""
    train_n: int | None
    key: NotRequired[dict[str, Any]]
    """The fields of its `RowKey`."""
    variant: NotRequired[str]
    """What tells it from another row of its group that has the same defence."""
    invalid: NotRequired[dict[str, int]]
    ties: NotRequired[int | None]
    figures: NotRequired[dict[str, Figure]]
    planned_n: NotRequired[int | None]
    """Where `n` is only the images that are finished so far."""
    refused: NotRequired[int | None]
    control: NotRequired[Control | None]
    tries: NotRequired[int | None]
    poison: NotRequired[int | None]
    poisoned: NotRequired[Poisoned | None]
    ignored: NotRequired[dict[str, int]]
    curve: NotRequired[Curve | None]
    certified: NotRequired[int | None]
    certified_confidence: NotRequired[float | None]
    corrupted: NotRequired[dict[str, dict[str, int]] | None]
    per_class: NotRequired[list[ClassCounts]]
    worst_class: NotRequired[ClassCounts | None]
    attacks: NotRequired[str]
    """The named ones, as a heading gives them."""
    seconds_in_all: NotRequired[float]
    """Of its fit, attacks and audit, with a stage that two attacks share counted once."""
