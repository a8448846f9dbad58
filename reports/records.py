"""The `json` format, from which every table, plot and MLflow run is made. docs/commands.md explains each key."""

from typing import NotRequired, TypedDict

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
