"""Results as a DataFrame. No torch."""

from pathlib import Path

import pandas as pd

from bench.errors import InputError
from bench.results import selection
from bench.store import damage
from bench.store.store import Store
from reports.analysis import summary
from reports.rows import Row


def load(
    out: str | Path = "results",
    *,
    all: bool = False,
    experiment: str | None = None,
    baseline: str | None = None,
    so_far: bool = False,
) -> pd.DataFrame:
    """A results folder's last experiment, with the columns of `report --format csv`; accuracies are in percent.

    `all`, `experiment`, `baseline` and `so_far` are `report`'s options.
    Raises `InputError`, also for a damaged folder.
    """
    store = Store(Path(out))
    commands = store.chosen(experiment, all)
    problems = [problem for seeds in commands for manifest in seeds for problem in damage.find(store, manifest)]
    problems += [f"the manifest of experiment {name} can't be read" for name in store.unreadable_experiments() if all]
    if problems:
        raise InputError(f"{problems[0]}. The same `run` command makes it again.")
    return frame(selection.load(store, commands, baseline, everything=all, so_far=so_far))


def frame(rows: list[Row]) -> pd.DataFrame:
    return pd.DataFrame([summary.flatten(record) for record in summary.summarise(rows)])
