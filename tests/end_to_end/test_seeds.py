"""Several seeds and several values: what is shared, and what the correction counts."""

import io
import statistics as spread
from pathlib import Path

import pandas as pd
import pytest
import torch

from bench.data.split import Split
from tests import helpers, models
from tests.helpers import cli, records, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")
COUNTING = """
import torch
from pathlib import Path

class Steady:
    def fit(self, model, train):
        with open("fits", "a") as log:
            print(type(self).__name__, len(train.labels), file=log)
        return {"sum": train.images.double().sum()}

    def wrap(self, model, state):
        return model

class Drawing(Steady):
    def fit(self, model, train):
        return super().fit(model, train) | train.shared("draw", lambda: {"draw": torch.rand(())})

class AlsoDrawing(Drawing):
    pass
"""


def test_each_seeds_row_is_what_that_seed_gives_alone(toy):
    flags = [*toy, "--n", 60, "--attacks", "pgd@steps=1", "--no-audit", "--defenses", "random-subspace@k=1,noise"]
    run(*flags, "--seed", "2, 0,2")
    together = records()
    table = cli("report", "--details").out
    assert [(each["defense"], each["seed"]) for each in together][:3] == [
        ("none", 2),
        ("none", 0),
        ("random-subspace@k=1", 2),
    ]
    for seed in (0, 2):
        alone = run(*flags, "--seed", seed, out=f"alone-{seed}")
        assert [each["correct"] for each in together if each["seed"] == seed] == [
            each["correct"] for each in alone.values()
        ]
    worst = [100 * each["correct"]["worst"] / 60 for each in together[2:4]]
    assert worst[0] != worst[1]
    assert f"{spread.mean(worst):.2f} ± {spread.stdev(worst):.2f}" in table
    assert together[2]["verdict"] == "worse"
    assert together[3]["verdict"] == "worse"
    assert pd.read_csv(io.StringIO(cli("report", "--format", "csv").out)).seed.tolist() == [2, 0] * 3
    assert set(helpers.samples().seed) == {0, 2}
    assert cli("verify").status == 0
    assert cli("status").out.count("3 done") == 2


def test_what_doesnt_depend_on_the_seed_is_computed_once(toy):
    Path("mine.py").write_text(COUNTING)
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses"]
    run(*flags, "rfi,mine.py:Steady", out="one")
    Path("fits").unlink()
    run(*flags, "rfi,mine.py:Steady", "--seed", "1,0,2")
    assert Path("fits").read_text().count("Steady") == 1
    for folder in ("cells", "fitted", "probes"):
        assert sorted(each.name for each in Path("results", folder).iterdir()) == sorted(
            each.name for each in Path("one", folder).iterdir()
        )
    assert len({each["latency_ms"] for each in records() if each["defense"] == "rfi"}) == 1
    assert len({each["id"] for each in records()}) == 9
    run(*flags, "mine.py:Drawing,mine.py:AlsoDrawing", "--seed", "1,0,2")
    for name in ("mine.py:Drawing", "mine.py:AlsoDrawing"):
        assert len({each["fitted"]["draw"] for each in records() if each["defense"] == name}) == 3


def test_a_gain_over_another_baseline_is_better_only_once_it_is_audited_against_it(toy):
    flags = [
        *toy,
        "--n",
        60,
        "--attacks",
        "fast",
        "--defenses",
        "Weak=rfi@k=1+rfi-classwise,Worst=random-subspace@k=1",
        "--seed",
        "0,1",
    ]
    run(*flags)
    against = pd.read_json(io.StringIO(cli("report", "--format", "json", "--baseline", "worst").out))
    assert against.verdict[0] == "unverified"
    assert "--baseline random-subspace@k=1" in against.audit[0]["reason"]
    rows = run(*flags, "--baseline", "Worst")
    assert rows["none"]["verdict"] == "better"
    assert rows["random-subspace@k=1"]["verdict"] is None
    assert rows["none"]["audit"]["audited"] == rows["none"]["correct"]["worst"]
    assert "minus that of Worst" in cli("report", "--details").out
    assert "Did you mean Worst" in refusal("report", "--baseline", "wurst")


def test_the_validation_images_are_training_images_that_no_fit_sees(toy):
    Path("mine.py").write_text(COUNTING)
    images, labels = models.toy_data(300, seed=1)
    held, rest = Split(images, labels).hold_out(60)
    assert len(torch.cat([held.pixels, rest.pixels]).unique(dim=0)) == 300
    flags = [*toy, "--attacks", "pgd@steps=5", "--defenses", "mine.py:Steady"]
    tuned = run(*flags, "--split", "val")["Steady"]
    assert tuned["n"] == 60
    assert tuned["split"] == "val"
    assert tuned["fitted"]["sum"] == pytest.approx(float(images.double().sum() - held.pixels.double().sum()))
    assert helpers.samples().label.tolist()[:60] == held.labels.tolist()
    for format in ("table", "markdown", "latex"):
        assert "validation split" in cli("report", "--format", format).out
    assert cli("verify").status == 0
    run(*flags, "--n", 10)
    assert Path("fits").read_text().split() == ["Steady", "240", "Steady", "300"]
    assert "1 to 150" in refusal("run", *flags, "--split", "val", "--n", 151)
    Path("toy/train.npz").unlink()
    assert "needs training images" in refusal("run", *toy, "--split", "val")


def test_the_correction_counts_every_value_tried_on_that_split_in_any_run(toy):
    flags = [*toy, "--n", 60, "--attacks", "pgd@steps=5", "--no-audit", "--defenses"]
    alone = run(*flags, "random-subspace@k=1")["random-subspace@k=1"]
    run(*flags, "random-subspace@k=2+3+4", "--split", "val")
    run(*flags, "random-subspace@k=5+6,rfi")
    later = run(*flags, "random-subspace@k=1")["random-subspace@k=1"]
    assert alone["comparisons"] == 1
    assert later["comparisons"] == 3
    assert later["comparison"]["p_adjusted"] == pytest.approx(3 * alone["comparison"]["p_adjusted"])
    assert "also counts 2 other value(s)" in cli("report", "--details").out
