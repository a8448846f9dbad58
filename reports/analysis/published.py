"""Table 3 of Singh et al., "Fast Adaptive Test-Time Defense with Robust Features", arXiv 2307.11672v1."""

import csv
from functools import cache
from pathlib import Path

from reports.result import Setup

SOURCE = "Table 3 of Singh et al., arXiv 2307.11672v1, on 10,000 images"
RADIUS = 8 / 255
"""The eps of every row of that table, in Linf."""
COLUMNS = ("clean", "apgd-ce", "apgd-dlr", "autoattack")


def figures_for(setup: Setup) -> dict[str, float] | None:
    """The paper's accuracies in percent, by column, if it ran this very model, defence and threat. Else None."""
    if not setup.from_zoo:
        return None
    return lookup(setup.dataset, setup.model, setup.defense, setup.norm, setup.radius)


def lookup(dataset: str, model: str, defense: str, norm: str, radius: float) -> dict[str, float] | None:
    """The accuracies in percent, by column, of the row of Table 3 with these names and this threat. Else None."""
    if norm != "Linf" or radius != RADIUS:
        return None
    return _read_table().get((dataset, model, defense))


@cache
def _read_table() -> dict[tuple[str, str, str], dict[str, float]]:
    """Table 3's accuracies by dataset, model and defence. RFI's rows are also there under a name with their k."""
    table = {}
    for row in csv.DictReader(Path(__file__).with_name("table3.csv").read_text().splitlines()):
        figures = {column: float(row[column.replace("-", "_")]) for column in COLUMNS}
        table[row["dataset"], row["model"], row["defense"]] = figures
        if row["k"]:
            table[row["dataset"], row["model"], f"rfi@k={row['k']}"] = figures
    return table
