"""Accuracy by class."""

import numpy as np

from reports.analysis.lines import Line
from reports.records import ClassCounts
from reports.rows import Row


def counts(row: Row) -> list[ClassCounts]:
    """For each class that the row has images of."""
    if row.labels is None:
        return []
    sizes = np.bincount(row.labels)
    correct = row.correct
    right = {name: np.bincount(row.labels, correct[name]) for name in ("clean", "worst") if name in correct}
    return [
        {
            "label": label,
            "name": row.class_names.get(label, str(label)),
            "n": int(sizes[label]),
            "correct": {name: int(each[label]) for name, each in right.items()},
        }
        for label in np.flatnonzero(sizes).tolist()
    ]


def percent(counted: ClassCounts) -> float:
    """In the worst case, or on clean images where there is none."""
    return 100 * min(counted["correct"].values(), default=0) / counted["n"]


def worst(classes: list[ClassCounts]) -> ClassCounts | None:
    """Of equals, the one with the most images."""
    return min(classes, key=lambda each: (percent(each), -each["n"]), default=None)


def over_seeds(line: Line) -> list[ClassCounts]:
    """Summed, so that each percentage is the mean."""
    pooled = []
    for seeds in zip(*(record["per_class"] for record in line.records if record["per_class"]), strict=True):
        names = [name for name in seeds[0]["correct"] if all(name in each["correct"] for each in seeds)]
        correct = {name: sum(each["correct"][name] for each in seeds) for name in names}
        pooled.append(
            ClassCounts(label=seeds[0]["label"], name=seeds[0]["name"], n=len(seeds) * seeds[0]["n"], correct=correct)
        )
    return pooled
