"""Results that are made up, for tests that need no run."""

import csv

import numpy as np

from reports.analysis import published, summary
from reports.key import RowKey
from reports.result import Accuracy, Audit, Names, Result, Setup
from reports.timing import BatchTiming, Timing
from tests import helpers

NASTY = "=a_b & 5% <i>'x'</i> \"y\" | *z* $1^2$ #{~}\\ [t](u)"


def result_of(defense, correct, *, dataset="data", model="model", eps="0.1", radius=0.1, seed=0, attacks="", **setup):
    """An unaudited result, not yet analysed. `correct` says by column which images are classified correctly."""
    masks = {column: np.asarray(mask) for column, mask in correct.items()}
    n = len(masks["clean"])
    return Result(
        id=f"{dataset}/{model}/{defense}/{eps}/{seed}",
        key=RowKey(dataset, "test", n, model, "", "Linf", radius, attacks, "float32", defense, "", seed),
        setup=Setup(dataset, model, defense, "Linf", eps, radius, n, classes=10, attacks=attacks, seed=seed, **setup),
        names=Names(defense, model),
        audit=Audit(enabled=False, attacked=np.zeros(n, bool)),
        accuracy=Accuracy(
            labels=np.zeros(n, int),
            predictions={column: (~mask).astype(int) for column, mask in masks.items()},
            stages={column: {column: mask} for column, mask in masks.items()},
            approaches={column: {column: None} for column in masks},
        ),
    )


def analysed(*results):
    summary.analyse(list(results))
    return list(results)


def timing_of(overhead=1, hardware="synthetic data", interval=None):
    batch = BatchTiming(batch=256, median_ms=0.2, iqr_ms=0.01, overhead=overhead, repeats=5, overhead_interval=interval)
    return Timing(single=batch, batched=batch, peak_memory_mb=900, hardware=hardware)


def table3_entries():
    """The dataset, model and defence of each row of the RFI paper's Table 3."""
    lines = (helpers.ROOT / "reports/analysis/table3.csv").read_text().splitlines()
    return [(entry["dataset"], entry["model"], entry["defense"]) for entry in csv.DictReader(lines)]


def table3_result(index=0, **changes):
    """A row of Table 3, not yet analysed, drawn at random around the published figures. `changes` go to `result_of`."""
    dataset, model, defense = table3_entries()[index]
    n = 10_000
    difficulty = np.linspace(0, 100, n) + np.random.default_rng(index).normal(0, 1, n)
    figures = published.lookup(dataset, model, defense, "Linf", 8 / 255)
    correct = {column: difficulty <= percent for column, percent in figures.items()}
    setup = {"defense": defense, "dataset": dataset, "model": model, "eps": "8/255", "radius": 8 / 255}
    setup |= {"from_zoo": True, "params": {"k": 10}}
    result = result_of(correct=correct, **setup | changes)
    result.cost.timing = timing_of(overhead={"antiadv": 5, "sodef": 1.3}.get(defense, 1))
    if defense == "antiadv":
        result.observed_flags.append("misleading-gradients")
    return result


def synthetic_table3(rows=40):
    """The first rows of Table 3 as analysed results. Each model has five."""
    return analysed(*(table3_result(index) for index in range(rows)))


GRID = [f"Ours@sigma={sigma}@drop={drop}" for sigma in (0.05, 0.1) for drop in (0.1, 0.2)]


def drawn_result(defense, model="model", seed=0, n=60, overhead=None, **changes):
    """A result under two attacks, drawn at random and not yet analysed. With an `overhead` it is timed too."""
    random = np.random.default_rng([seed, *f"{model}{defense}".encode()])
    difficulty = np.linspace(0, 1, n) + random.normal(0, 0.05, n)
    shares = {"clean": random.uniform(0.8, 0.95), "pgd": random.uniform(0.4, 0.6), "square": random.uniform(0.5, 0.7)}
    correct = {column: difficulty < share for column, share in shares.items()}
    result = result_of(defense, correct, model=model, seed=seed, **{"attacks": "pgd+square"} | changes)
    if overhead:
        result.cost.timing = timing_of(overhead, interval=(0.9 * overhead, 1.1 * overhead) if overhead != 1 else (1, 1))
    return result


def grid_results(models=("Robust", "Plain"), defenses=("none", *GRID), seeds=(0,), **changes):
    """A 2 x 2 grid of one defence's parameters on each model, analysed. All but the undefended rows are as slow."""
    return analysed(
        *(
            drawn_result(defense, model, seed, **{"overhead": 1 if defense == "none" else 3} | changes)
            for model in models
            for defense in defenses
            for seed in seeds
        )
    )


def nasty_results():
    """Two analysed results whose names hold every character that some format treats specially."""
    defended = table3_result(1, model=NASTY, defense=NASTY)
    defended.failed[NASTY] = NASTY
    return analysed(table3_result(0, model=NASTY), defended)
