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
    """The accuracies in percent that the RFI paper (Singh et al.) reports for this setup, to show beside ours.

    They are by "clean" or the attack's name. It is None unless the paper ran this very RobustBench model, defence and
    threat.
    """
    if not setup.from_zoo:
        return None
    return lookup(setup.dataset, setup.model, setup.defense, setup.norm, setup.radius)


def lookup(dataset: str, model: str, defense: str, norm: str, radius: float) -> dict[str, float] | None:
    """The accuracies in percent from Table 3 of the RFI paper (Singh et al.), to check our measurements against.

    They are by "clean" or the attack's name. It is None if the table lacks this dataset, model, defence or threat.
    """
    if norm != "Linf" or radius != RADIUS:
        return None
    return _read_table().get((dataset, model, defense))


@cache
def _read_table() -> dict[tuple[str, str, str], dict[str, float]]:
    """Reads our copy of Table 3 of the RFI paper (Singh et al.): its accuracies by dataset, model and defence.

    Reports show them beside the measured ones. RFI's are also listed as "rfi@k=...", for a user who spells out the
    paper's number of kept feature directions.
    """
    table = {}
    for row in csv.DictReader(Path(__file__).with_name("table3.csv").read_text().splitlines()):
        figures = {column: float(row[column.replace("-", "_")]) for column in COLUMNS}
        table[row["dataset"], row["model"], row["defense"]] = figures
        if row["k"]:
            table[row["dataset"], row["model"], f"rfi@k={row['k']}"] = figures
    return table
