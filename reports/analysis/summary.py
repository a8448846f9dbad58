"""Turns per-image results into one record per table row, each compared with its baseline."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from reports.analysis import account, figures, flags, per_class, published, statistics, verdicts
from reports.key import RowKey
from reports.records import Control, Draws
from reports.records import Figure as FigureRecord
from reports.records import Record as Record
from reports.rows import BASELINE, DRAWS, Figure, Row

SOMETIMES = ("variant", "tries", "poison")
"""Columns of a spreadsheet that only some runs have."""


def summarise(rows: list[Row]) -> list[Record]:
    groups: dict[RowKey, list[Row]] = defaultdict(list)
    for row in rows:
        if not row.skipped:
            groups[row.key.group].append(row)
    settings = _distinguishing([group[0] for group in groups.values()])
    return [
        record for group, setting in zip(groups.values(), settings, strict=True) for record in _of_group(group, setting)
    ]


def _of_group(group: list[Row], setting: str) -> list[Record]:
    defenses: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in group:
        defenses[str(row.key.line)][row.seed] = row
    # Users name the baseline. Of several rows that go by one name, that is the latest with results.
    named = {row.defense: str(row.key.line) for row in sorted(group, key=lambda row: bool(row.predictions))}
    baseline = named.get(group[0].baseline, "")
    undefended = defenses.get(named.get(BASELINE, ""), {})
    (judged, tests) = verdicts.of_group(defenses, baseline)
    records = []
    controls = {row.control_for: defenses[str(row.key.line)] for row in group if row.control_for}
    compared = {name for row in group for name, figure in row.figures.items() if figure.out_of}
    further = {figure: verdicts.of_figure(defenses, baseline, tests, figure) for figure in compared}
    for name, seeds in defenses.items():
        for seed, row in seeds.items():
            record = _record(row, undefended.get(seed, row), setting, tests)
            record["variant"] = _variant(row, group)
            if name in judged and seed in judged[name].comparisons:
                _add_verdict(record, row, defenses[baseline][seed], judged[name])
            for figure in (figure for figure in row.figures if name in further.get(figure, ())):
                record["figures"][figure]["comparison"] = further[figure][name]
            if control := controls.get(row.defense):
                record["control"] = _against_control(seeds, control, seed)
            records.append(record)
    return records


def _against_control(detector: verdicts.Seeds, control: verdicts.Seeds, seed: int) -> Control | None:
    """One test, which the group's others don't bear on."""
    plain = [
        {seed: replace(row, other_values=frozenset()) for seed, row in each.items()} for each in (detector, control)
    ]
    judged = verdicts.of_group({"detector": plain[0], "control": plain[1]}, "control")[0].get("detector")
    if judged is None or seed not in judged.comparisons:
        return None
    return {"defense": control[seed].defense, "verdict": judged.verdict, "comparison": judged.comparisons[seed]}


def _variant(row: Row, group: list[Row]) -> str:
    """What tells it from its namesakes, if it has any."""
    sizes = {other.key.line: other.fitted_on for other in group if other.defense == row.defense}
    if len(sizes) == 1:
        return ""
    size = sizes[row.key.line]
    if list(sizes.values()).count(size) == 1:
        return f"train-n {size or 'all'}"
    return f"version {list(sizes).index(row.key.line) + 1}"


def unverified(rows: list[Row]) -> set[str]:
    """The ids of the rows whose gain the audit has yet to vouch for."""
    return {
        record["id"]
        for record in summarise(rows)
        if "unverified" in (record["verdict"], *figures.verdicts(record).values())
    }


def _distinguishing(firsts: list[Row]) -> list[str]:
    """For each group: the parts of its setting that differ from a group that would otherwise look the same."""
    keys = [
        [((_look(row, name), row.setting[:place]), name, value) for place, (name, value) in enumerate(row.setting)]
        for row in firsts
    ]
    # Each part is compared only among the groups that agree on the parts before it.
    values = Counter(agreed for agreed, _, _ in {key for each in keys for key in each})
    return [", ".join(f"{name} {value}" for agreed, name, value in each if values[agreed] > 1) for each in keys]


def _look(row: Row, part: str) -> object:
    """Other data, or another model, under one name would be taken for the same even at another n or eps."""
    names = row.dataset, row.model_title or row.model, row.split
    return names if part in ("data", "model") else (names, row.norm, row.radius, row.n, str(row.attacker))


def _add_verdict(record: Record, row: Row, base: Row, judged: verdicts.Judged) -> None:
    record["verdict"] = judged.verdict
    record["comparison"] = judged.comparisons[row.seed]
    record["joint"] = judged.joint
    record["audit"] = account.of_row(row, base, judged.verdict, judged.doubt)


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
    paper = published.lookup(row.dataset, row.model, row.defense, row.norm, row.radius) if row.from_zoo else None
    classes = per_class.counts(row)
    record: Record = {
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
        "flags": flags.of_row(row, undefended, paper),
        "ties": row.ties,
        "verdict": None,
        "comparison": None,
        "intervals": {name: list(statistics.wilson(count, row.n)) for name, count in correct.items()},
        "stages": {
            name: {stage: int(mask.sum()) for stage, mask in stages.items()}
            for name, stages in row.stages.items()
            if len(stages) > 1
        },
        "published": paper,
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
        "key": row.key._asdict(),
        "invalid": row.invalid,
        "planned_n": row.planned_n,
        "refused": row.refused,
        "control": None,
        "tries": row.attacker.get("tries"),
        "poison": row.attacker.get("poison"),
        "poisoned": row.poisoned,
        "figures": {name: _figure(each) for name, each in row.figures.items()},
        "attacks": dict(row.setting).get("attacks", ""),
        "ignored": row.ignored,
        "certified": None if row.certified is None else int(row.certified.sum()),
        "certified_confidence": None,
        "curve": None,
        "corrupted": None,
        "per_class": classes,
        "worst_class": per_class.worst(classes),
    }
    record.update(cast(Record, row.details))
    return record


def _figure(figure: Figure) -> FigureRecord:
    texts = {name: text for name in ("suffix", "note", "remark") if (text := getattr(figure, name))}
    return cast(FigureRecord, {"title": figure.title, "format": figure.format, "value": figure.value, **texts})


def flatten(record: Record) -> dict[str, object]:
    """One level deep, for spreadsheets and DataFrames. Accuracies and changes are in percent."""
    numbers = sorted((each for each in figures.of(record) if each.field), key=lambda each: each.is_detail)
    flat = pick(record, "dataset", "model", "defense", "norm", "eps", "n") | {
        each.field: each.value for each in numbers
    }
    flat |= pick(record, "label", "model_label", "seed", "split", "baseline", "setting")
    return flat | pick(record, *(key for key in SOMETIMES if record.get(key)))


def pick(record: Mapping[str, object], *keys: str) -> dict[str, object]:
    return {key: record[key] for key in keys}


def measured_columns(records: list[Record]) -> list[str]:
    """The paper's columns, whether run or not, then any others, then the worst case."""
    names = dict.fromkeys(name for record in records for name in figures.attempted(record))
    others = [name for name in names if name not in (*published.COLUMNS, "worst")]
    return [*published.COLUMNS, *others, "worst"]
