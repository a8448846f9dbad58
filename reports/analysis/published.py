"""Table 3 of Singh et al., "Fast Adaptive Test-Time Defense with Robust Features", arXiv 2307.11672v1."""

import csv
from functools import cache
from pathlib import Path

SOURCE = "Table 3 of Singh et al., arXiv 2307.11672v1, on 10,000 images"
RADIUS = 8 / 255
COLUMNS = ("clean", "apgd-ce", "apgd-dlr", "autoattack")


def lookup(dataset: str, model: str, defense: str, norm: str, radius: float) -> dict[str, float] | None:
    """Accuracies in percent, where the paper has this very row."""
    return _table().get((dataset, model, defense, norm, radius))


@cache
def _table() -> dict[tuple[str, str, str, str, float], dict[str, float]]:
    table = {}
    for row in csv.DictReader(Path(__file__).with_name("table3.csv").read_text().splitlines()):
        figures = {column: float(row[column.replace("-", "_")]) for column in COLUMNS}
        table[row["dataset"], row["model"], row["defense"], "Linf", RADIUS] = figures
        if row["k"]:
            table[row["dataset"], row["model"], f"rfi@k={row['k']}", "Linf", RADIUS] = figures
    return table
