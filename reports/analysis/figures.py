"""Each figure of a record, once, with its name in a spreadsheet and in MLflow. Accuracies and changes are percent."""

from collections.abc import Iterator
from typing import NamedTuple

from reports.records import Record


class Flat(NamedTuple):
    value: float | str | None
    field: str = ""
    metric: str = ""
    is_detail: bool = False
    """It comes after the main columns."""


def of(record: Record) -> list[Flat]:
    return [each for part in (_accuracy, _timing, _further, _verdict) for each in part(record)]


def attempted(record: Record) -> list[str]:
    """The accuracy columns that a row has, or was meant to have."""
    names = *record["correct"], *record["failed"], *record["pending"], *record.get("invalid", ())
    return [name for name in names if name != "timing" and name not in record.get("figures", ())]


def verdicts(record: Record) -> dict[str, str]:
    """Those of its further figures."""
    return {
        name: each["comparison"]["verdict"] for name, each in record.get("figures", {}).items() if "comparison" in each
    }


def by_corruption(record: Record) -> dict[str, float]:
    """The mean over the severities."""
    corrupted = record.get("corrupted") or {}
    return {name: 100 * sum(counts.values()) / len(counts) / record["n"] for name, counts in corrupted.items()}


def _accuracy(record: Record) -> Iterator[Flat]:
    for name, count in record["correct"].items():
        yield Flat(100 * count / record["n"], name, f"accuracy/{name}")
    yield from (Flat("failed", name) for name in record["failed"])
    for name, count in record.get("invalid", {}).items():
        yield from (Flat("invalid", name), Flat(count, f"{name}_invalid", f"invalid/{name}", True))
    if "tied-logits" in record["flags"]:
        yield Flat(record.get("ties"), "ties", is_detail=True)
    for name, (low, high) in record["intervals"].items():
        yield from (Flat(100 * low, f"{name}_low", is_detail=True), Flat(100 * high, f"{name}_high", is_detail=True))
    for name, figure in (record["published"] or {}).items():
        yield Flat(figure, f"published_{name}", f"published/{name}", True)
    for name, seconds in record["seconds"].items():
        yield Flat(seconds, f"{name}_seconds", f"seconds/{name}", True)
    for name, draws in (record["draws"] or {}).items():
        yield Flat(100 * draws["mean"] / record["n"], f"{name}_mean_draw", f"draws/{name} mean", True)
        yield Flat(100 * draws["worst"] / record["n"], f"{name}_worst_draw", f"draws/{name} worst", True)
    yield from (Flat(sum(counts.values()), metric=f"passes/{name}") for name, counts in record["passes"].items())


def _timing(record: Record) -> Iterator[Flat]:
    yield Flat(record["latency_ms"], "latency_ms", "cost/latency_ms")
    yield Flat(record["overhead"], "overhead", "cost/overhead")
    if timing := record["timing"]:
        yield Flat(timing["batched"]["iqr_ms"], metric="cost/latency_iqr_ms")
        yield Flat(timing["peak_memory_mb"], metric="cost/peak_memory_mb")
        yield from (
            Flat(timing["single"][name], metric=f"cost/batch1_{name}") for name in ("median_ms", "iqr_ms", "overhead")
        )
    for name, count in (record["passes_per_prediction"] or {}).items():
        yield Flat(count, metric=f"cost/{name}_passes")


def _further(record: Record) -> Iterator[Flat]:
    if poisoned := record.get("poisoned"):
        for name, count in {"clean": poisoned["clean"], "noise": poisoned["noise"]}.items():
            yield Flat(
                100 * count / poisoned["n"], f"untouched_beside_{name}", f"figures/untouched beside {name}", True
            )
    for name, figure in record.get("figures", {}).items():
        if figure["value"] is not None:
            yield Flat(figure["value"], name, f"figures/{name}")
        if comparison := figure.get("comparison"):
            yield Flat(comparison["verdict"], f"{name}_verdict")
            yield Flat(100 * comparison["change"], f"{name}_change", f"change/{name}", True)
    if curve := record.get("curve"):
        yield Flat(curve["area"], "curve_area", "figures/curve_area", True)
    if confidence := record.get("certified_confidence"):
        yield Flat(confidence, "certified_confidence", is_detail=True)
    for name, percent in by_corruption(record).items():
        yield Flat(percent, f"corrupted_{name}", f"corrupted/{name}", True)


def _verdict(record: Record) -> Iterator[Flat]:
    if control := record.get("control"):
        yield Flat(control["verdict"], "against_confidence", is_detail=True)
        yield Flat(100 * control["comparison"]["change"], "change_from_confidence", "change/from confidence", True)
    yield Flat(record["verdict"], "verdict")
    if comparison := record["comparison"]:
        yield Flat(100 * comparison["change"], "change", "change/points")
        yield Flat(100 * comparison["interval"][0], "change_low", "change/low")
        yield Flat(100 * comparison["interval"][1], "change_high", "change/high")
        yield from (Flat(comparison[name], name, f"change/{name}") for name in ("won", "lost", "p_adjusted"))
    yield Flat(" ".join(record["flags"]), "flags")
    if audit := record["audit"]:
        yield Flat(audit["text"], "audit_account", is_detail=True)
        yield from (Flat(audit[name], metric=f"audit/{name}") for name in ("claimed", "remaining"))
        yield from (Flat(count, metric=f"audit/fell to {title}") for title, count in audit["taken"].items())
