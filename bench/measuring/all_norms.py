"""The images that are kept under all of a run's norms. It needs no work of its own."""

import numpy as np

from bench.measuring.kind import Kind, Stored
from reports.analysis import account
from reports.rows import Figure, Row


class AllNorms(Kind):
    """A defence that is fitted for each threat is another classifier in each norm, and has no such figure."""

    name = "all_norms"

    def read(self, stored: Stored) -> None:
        largest = {threat.norm: threat for threat in stored.manifest.experiment.threats}
        classifiers: dict[object, list[Row]] = {}
        for planned, row in stored.pairs:
            if planned.threat in largest.values():
                classifiers.setdefault((planned.defense, planned.defended), []).append(row)
        note = f"All norms: the images kept under each of {', '.join(f'{t.norm} {t.eps}' for t in largest.values())}."
        for rows in classifiers.values():
            if len(rows) == len(largest) > 1 and all("worst" in row.correct for row in rows):
                kept = np.logical_and.reduce([row.correct["worst"] for row in rows])
                doubt = next(filter(None, map(account.doubt, rows)), None)
                figure = Figure("All norms", ".2f", 100 * float(kept.mean()), kept, note=note, out_of=1, doubt=doubt)
                for row in rows:
                    row.figures[self.name] = figure
