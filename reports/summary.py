"""Turns per-image results into one record per table row, each compared with its baseline."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from reports import account, flags, published, statistics
from reports.records import Comparison, Draws
from reports.records import Record as Record
from reports.rows import BASELINE, DRAWS, Row


def summarise(rows: list[Row]) -> list[Record]:
    groups: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in rows:
        if not row.skipped:
            groups[row.group].append(row)
    records = []
    for group in groups.values():
        base = next(row for row in group if row.defense == BASELINE)
        comparisons = _compare(base, [row for row in group if row is not base])
        records += [_record(row, base, comparisons.get(row.defense)) for row in group]
    return records


def _compare(base: Row, defended: list[Row]) -> dict[str, Comparison]:
    """Every defence in the group counts toward the correction, finished or not."""
    reference = base.correct.get("worst")
    comparisons: dict[str, Comparison] = {}
    for row in defended:
        worst = row.correct.get("worst")
        if reference is not None and worst is not None:
            won, lost = int((worst & ~reference).sum()), int((reference & ~worst).sum())
            comparisons[row.defense] = {
                "change": (won - lost) / row.n,
                "interval": list(statistics.paired_interval(won, lost, row.n)),
                "won": won,
                "lost": lost,
                "p": statistics.mcnemar(won, lost),
                "p_adjusted": 1.0,
            }
    p_values = [comparisons[row.defense]["p"] if row.defense in comparisons else 1.0 for row in defended]
    for row, adjusted in zip(defended, statistics.holm(p_values), strict=True):
        if row.defense in comparisons:
            comparisons[row.defense]["p_adjusted"] = adjusted
    return comparisons


def _verdict(row: Row, comparison: Comparison) -> str:
    if comparison["p_adjusted"] > statistics.ALPHA:
        return "no evidence"
    if comparison["change"] < 0:
        return "worse"
    return "unverified" if account.doubt(row) else "better"


def _draws(row: Row) -> dict[str, Draws] | None:
    """Per image, the attack that left the fewest draws right counts."""
    if not row.votes or not row.votes.keys() >= row.predictions.keys():
        return None
    votes = {"clean": row.votes["clean"]} if "clean" in row.votes else {}
    if "worst" in row.correct:
        votes["worst"] = np.minimum.reduce(list(row.votes.values()))
    return {
        name: {
            "mean": float(right.sum() / DRAWS),
            "majority": int(row.correct[name].sum()),
            "worst": int((right == DRAWS).sum()),
        }
        for name, right in votes.items()
    }


def _record(row: Row, base: Row, comparison: Comparison | None) -> Record:
    correct = {name: int(mask.sum()) for name, mask in row.correct.items()}
    figures = published.lookup(row.dataset, row.model, row.defense, row.norm, row.radius) if row.from_zoo else None
    verdict = _verdict(row, comparison) if comparison else None
    return {
        "dataset": row.dataset,
        "model": row.model,
        "defense": row.defense,
        "params": row.params,
        "fitted": row.fitted,
        "norm": row.norm,
        "eps": row.eps,
        "n": row.n,
        "correct": correct,
        "passes": row.passes,
        "seconds": row.seconds,
        "latency_ms": row.timing["batched"]["median_ms"] if row.timing else None,
        "overhead": row.timing["batched"]["overhead"] if row.timing else None,
        "flags": flags.of_row(row, base, figures),
        "verdict": verdict,
        "comparison": comparison,
        "intervals": {name: list(statistics.wilson(count, row.n)) for name, count in correct.items()},
        "stages": {
            name: {stage: int(mask.sum()) for stage, mask in stages.items()}
            for name, stages in row.stages.items()
            if len(stages) > 1
        },
        "published": figures,
        "timing": row.timing,
        "passes_per_prediction": row.passes_per_prediction,
        "failed": row.failed,
        "pending": row.pending,
        "radius": row.radius,
        "seed": row.seed,
        "precision": row.precision,
        "versions": row.versions,
        "id": row.id,
        "audit": account.of_row(row, base, verdict) if verdict else None,
        "draws": _draws(row),
    }


def flatten(record: Record) -> dict[str, object]:
    """One level deep, for spreadsheets and DataFrames. Accuracies and changes are in percent."""
    flat = pick(record, "dataset", "model", "defense", "norm", "eps", "n")
    flat |= {name: 100 * count / record["n"] for name, count in record["correct"].items()}
    flat |= dict.fromkeys(record["failed"], "failed")
    flat |= pick(record, "latency_ms", "overhead", "verdict")
    if comparison := record["comparison"]:
        low, high = comparison["interval"]
        flat |= {"change": 100 * comparison["change"], "change_low": 100 * low, "change_high": 100 * high}
        flat |= pick(comparison, "won", "lost", "p_adjusted")
    flat["flags"] = " ".join(record["flags"])
    for name, (low, high) in record["intervals"].items():
        flat |= {f"{name}_low": 100 * low, f"{name}_high": 100 * high}
    flat |= {f"published_{name}": figure for name, figure in (record["published"] or {}).items()}
    flat |= {f"{name}_seconds": seconds for name, seconds in record["seconds"].items()}
    for name, draws in (record["draws"] or {}).items():
        flat[f"{name}_mean_draw"] = 100 * draws["mean"] / record["n"]
        flat[f"{name}_worst_draw"] = 100 * draws["worst"] / record["n"]
    if record["audit"]:
        flat["audit_account"] = record["audit"]["text"]
    return flat


def pick(record: Mapping[str, object], *keys: str) -> dict[str, object]:
    return {key: record[key] for key in keys}


def measured_columns(records: list[Record]) -> list[str]:
    """The paper's columns, whether run or not, then any others, then the worst case."""
    names = [name for record in records for name in (*record["correct"], *record["failed"], *record["pending"])]
    others = [name for name in dict.fromkeys(names) if name not in (*published.COLUMNS, "worst", "timing")]
    return [*published.COLUMNS, *others, "worst"]
