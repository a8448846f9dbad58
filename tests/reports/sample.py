import csv
from dataclasses import replace

import numpy as np

from reports.analysis import published
from reports.rows import Row
from tests import helpers

NASTY = "=a_b & 5% <i>'x'</i> \"y\" | *z* $1^2$ #{~}\\ [t](u)"


def synthetic_table3():
    """Forty rows of the right shape, drawn at random around the published figures."""
    generator = np.random.default_rng(0)
    rows = []
    for entry in csv.DictReader((helpers.ROOT / "reports/analysis/table3.csv").read_text().splitlines()):
        name = (entry["dataset"], entry["model"], entry["defense"])
        n = 10_000
        ease = np.linspace(0, 100, n) + generator.normal(0, 1, n)
        wrong = {
            column: (ease > figure).astype(int) for column, figure in published.lookup(*name, "Linf", 8 / 255).items()
        }
        latency = {
            "batch": 256,
            "median_ms": 0.2,
            "iqr_ms": 0.01,
            "overhead": {"antiadv": 5, "sodef": 1.3}.get(name[2], 1),
        }
        rows.append(
            Row(
                *("/".join(name), *name, "Linf", "8/255", 8 / 255, n, 10),
                from_zoo=True,
                params={"k": 10},
                labels=np.zeros(n, int),
                predictions=wrong,
                stages={column: {column: predictions == 0} for column, predictions in wrong.items()},
                flags=["misleading-gradients"] * (name[2] == "antiadv"),
                timing={"single": latency, "batched": latency, "peak_memory_mb": 900, "hardware": "synthetic data"},
            )
        )
    return rows


def nasty_rows():
    base, defended = (replace(row, model=NASTY) for row in synthetic_table3()[:2])
    return [base, replace(defended, defense=NASTY, failed={NASTY: NASTY})]
