"""The images that are kept under all of a run's norms. It needs no work of its own.

A defence that is fitted for each threat is another classifier in each norm, and has no such figure.
"""

import numpy as np

from bench.results.stored import Stored
from reports.analysis import account
from reports.rows import Figure, Row

NAME = "all_norms"


def add_to(stored: Stored) -> None:
    largest = {threat.norm: threat for threat in stored.manifest.experiment.threats}
    classifiers: dict[object, list[Row]] = {}
    for planned, row in stored.pairs:
        if planned.threat in largest.values():
            classifiers.setdefault((planned.defense, planned.classifier), []).append(row)
    note = f"All norms: the images kept under each of {', '.join(f'{t.norm} {t.eps}' for t in largest.values())}."
    for rows in classifiers.values():
        if len(rows) == len(largest) > 1 and all("worst" in row.correct for row in rows):
            kept = np.logical_and.reduce([row.correct["worst"] for row in rows])
            doubt = next(filter(None, map(account.doubt, rows)), None)
            figure = Figure("All norms", ".2f", 100 * float(kept.mean()), kept, note=note, out_of=1, doubt=doubt)
            for row in rows:
                row.figures[NAME] = figure
