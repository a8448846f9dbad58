"""Turns per-image results into one record per table row, each compared with its baseline."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from reports.analysis import account, flags, published, statistics, verdicts
from reports.records import Draws
from reports.records import Record as Record
from reports.rows import BASELINE, DRAWS, Row


def summarise(rows: list[Row]) -> list[Record]:
    groups: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        if not row.skipped:
            groups[row.comparable].append(row)
    settings = _distinguishing([group[0] for group in groups.values()])
    records = []
    for group, setting in zip(groups.values(), settings, strict=True):
        by_defense: dict[str, dict[int, Row]] = defaultdict(dict)
        for row in group:
            by_defense[row.defense][row.seed] = row
        judged, tests = verdicts.of_group(by_defense, group[0].baseline)
        for name, seeds in by_defense.items():
            for seed, row in seeds.items():
                record = _record(row, by_defense.get(BASELINE, {}).get(seed, row), setting, tests)
                if name in judged and seed in judged[name].comparisons:
                    _add_verdict(record, row, by_defense[row.baseline][seed], judged[name])
                records.append(record)
    return records


def unverified(rows: list[Row]) -> set[str]:
    """The ids of the rows whose gain the audit has yet to vouch for."""
    return {record["id"] for record in summarise(rows) if record["verdict"] == "unverified"}


def _distinguishing(firsts: list[Row]) -> list[str]:
    """For each group: the parts of its setting that differ from a group that would otherwise look the same."""
    keys = [
        [((row.group, row.n, row.split, row.setting[:place]), *pair) for place, pair in enumerate(row.setting)]
        for row in firsts
    ]
    # Each part is compared only among the groups that agree on the parts before it.
    values = Counter(agreed for agreed, _, _ in {key for each in keys for key in each})
    return [", ".join(f"{name} {value}" for agreed, name, value in each if values[agreed] > 1) for each in keys]


def _add_verdict(record: Record, row: Row, base: Row, judged: verdicts.Judged) -> None:
    record["verdict"], record["comparison"] = judged.verdict, judged.comparisons[row.seed]
    record["joint"], record["audit"] = judged.joint, account.of_row(row, base, judged.verdict, judged.doubt)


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


def _record(row: Row, undefended: Row, setting: str, tests: int) -> Record:
    correct = {name: int(mask.sum()) for name, mask in row.correct.items()}
    figures = published.lookup(row.dataset, row.model, row.defense, row.norm, row.radius) if row.from_zoo else None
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
        "flags": flags.of_row(row, undefended, figures),
        "verdict": None,
        "comparison": None,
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
        "audit": None,
        "draws": _draws(row),
        "label": row.title or row.defense,
        "model_label": row.model_title or row.model,
        "split": row.split,
        "baseline": row.baseline,
        "joint": None,
        "comparisons": tests,
        "setting": setting,
        "train_n": row.fitted_on,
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
    return flat | pick(record, "label", "model_label", "seed", "split", "baseline", "setting")


def pick(record: Mapping[str, object], *keys: str) -> dict[str, object]:
    return {key: record[key] for key in keys}


def measured_columns(records: list[Record]) -> list[str]:
    """The paper's columns, whether run or not, then any others, then the worst case."""
    names = [name for record in records for name in (*record["correct"], *record["failed"], *record["pending"])]
    others = [name for name in dict.fromkeys(names) if name not in (*published.COLUMNS, "worst", "timing")]
    return [*published.COLUMNS, *others, "worst"]
