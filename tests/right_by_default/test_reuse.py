"""A second run in the same folder gives what a run in a new folder gives, whatever has changed in between."""

import json
import os
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from bench.machine import devices
from tests import helpers

pytestmark = pytest.mark.usefixtures("no_forecast", "no_plots")

PLUGINS = '''
import functools, json, os, sqlite3
from contextlib import closing
from pathlib import Path
import numpy as np
import torch
from torch import nn
from tests import models

HERE = Path(__file__).parent


def variable():
    return float(os.getenv("_".join(["MY", "SETTING"]), 0))


def among_all_variables():
    return sum(float(os.environ[name]) for name in os.environ if name.startswith("MY_SET"))


@functools.cache
def variable_read_once():
    return float(os.environ.get("MY_SETTING", 0))


def file():
    return float((HERE / "setting.txt").read_text())


def file_that_may_be_missing():
    return float((HERE / "extra/on.txt").exists())


def folder():
    return float(len(list((HERE / "extra").iterdir())))


def database():
    with closing(sqlite3.connect(f"{'SETTING'.lower()}.db")) as connection:
        return connection.execute("select * from setting").fetchone()[0]


def unseen():
    return json.my_setting


class Around(nn.Module):
    def __init__(self, model, predict):
        super().__init__()
        self.model, self.predict = model, predict

    def forward(self, images):
        return self.predict(self.model, images)


class Defence:
    def __init__(self, source="variable", image=30):
        self.read = globals()[source]
        self.image = models.toy_data(1200)[0][image]

    def distances(self, images):
        return (images - self.image).flatten(1).abs().amax(1, keepdim=True)

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Around(model, self.predict)


class Threshold(Defence):
    """Refuses what leads by too little. The setting raises the bar for images that the probe doesn't have."""

    rejects = True

    def predict(self, model, images):
        logits = model(images)
        first, second = logits.topk(2).values.T
        bar = 0.1 + 100 * self.read() * (self.distances(images) < 0.04)
        return torch.cat([logits, torch.where((first - second)[:, None] < bar, torch.inf, -torch.inf)], 1)


class Trapdoor(Defence):
    """The setting breaks one robust image, and changes no clean or stored prediction. Only an attack has it read."""

    def predict(self, model, images):
        is_attacked = (self.distances(images) > 0.01) & (self.distances(images) < 0.04)
        logits = model(images)
        return torch.where(is_attacked, -logits, logits) if is_attacked.any() and self.read() else logits


def trapdoor_model():
    return Around(models.linear(), Trapdoor().predict)


class ThroughAGlobal(Trapdoor):
    def __init__(self):
        super().__init__()
        self.read = lambda: KEPT

    def wrap(self, model, state):
        global KEPT
        KEPT = variable()
        return super().wrap(model, state)


KEPT = None


class OneMistake(Defence):
    def predict(self, model, images):
        logits = model(images)
        return torch.where(self.distances(images) < 0.04 * self.read(), -logits, logits)


class InBatches(OneMistake):
    def predict(self, model, images):
        return super().predict(model, images) + 0.1 * model(images).mean(0)


class Remembers(OneMistake):
    remembers = True


class Noisy(OneMistake):
    def predict(self, model, images):
        return super().predict(lambda clean: model(clean + 0.03 * torch.randn_like(clean)), images)


class NoisyTwice(Defence):
    def predict(self, model, images):
        return model(images + 0.1 * torch.randn_like(images) + 0.1 * torch.randn_like(images))


class Unseeded(Defence):
    def predict(self, model, images):
        return model(images + torch.from_numpy(np.random.default_rng().normal(0, 0.05, images.shape)).float())


class Fitted(Defence):
    def predict(self, model, images, state):
        return model(images) + 10 * state["bias"] * torch.eye(10)[0]

    def wrap(self, model, state):
        return Around(model, functools.partial(self.predict, state=state))


class KeptFit(Fitted):
    keep_fit = True

    def fit(self, model, train):
        print("fitting")
        return {"bias": torch.tensor(self.read())}


class SharedFit(KeptFit):
    def fit(self, model, train):
        return train.shared("bias", lambda: {"bias": torch.tensor(self.read())})


class UnseededFit(Fitted):
    def fit(self, model, train):
        return {"bias": torch.tensor(self.read()) + 1e-3 * torch.from_numpy(np.random.default_rng().random(10)).float()}


class Step:
    def __init__(self, source="variable"):
        self.read = globals()[source]

    def run(self, model, images, labels, context):
        loss = lambda logits, labels: nn.functional.cross_entropy(logits, labels, reduction="none")
        return images + self.read() * context.threat.eps * model.gradient(images, loss, labels)[2].sign()


class BuiltFromAFile(Defence):
    def wrap(self, model, state):
        file()
        variable()
        return model


class WithAScratchFile(Defence):
    def predict(self, model, images):
        np.save("scratch.npy", images.detach().numpy())
        return model(images + (torch.from_numpy(np.load("scratch.npy")) - images).detach())


class Edits:
    def run(self, model, images, labels, context):
        (HERE / "setting.txt").write_text("1")
        return images + context.threat.eps


class Reads(Trapdoor):
    def predict(self, model, images):
        self.read()
        return super().predict(model, images)
'''


@pytest.fixture
def set_to(monkeypatch):
    """Sets the number in every place that a plugin may read it from."""

    def set_number(number):
        monkeypatch.setenv("MY_SETTING", str(number)) if number else monkeypatch.delenv("MY_SETTING", raising=False)
        monkeypatch.setattr(json, "my_setting", float(number), raising=False)
        Path("setting.txt").write_text(str(number))
        Path("extra").mkdir(exist_ok=True)
        Path("extra/on.txt").touch() if number else Path("extra/on.txt").unlink(missing_ok=True)
        Path("setting.db").unlink(missing_ok=True)
        with closing(sqlite3.connect("setting.db")) as connection, connection:
            connection.execute(f"create table setting as select {float(number)}")

    set_number(0)
    return set_number


@pytest.fixture
def run(toy, set_to, monkeypatch):
    """Runs the command with some more flags, and returns each row's counts and what was said."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(PLUGINS)

    def counts(flags, out="results", status=0):
        usual = [*toy, "--n", 40, "--attacks", "pgd@steps=3", "--no-audit", "--no-timing", "--no-tracking"]
        result = helpers.cli("run", *usual, "--workers", 1, "--device", "cpu", *flags.split(), "--out", out)
        assert result.status == status, result
        return [row["correct"] for row in helpers.records(out)], result.err

    return counts


CHANGES = {
    "a detector's threshold": "--defenses mine.py:Threshold",
    "a variable under keep_fit": "--defenses mine.py:KeptFit",
    "a variable of a fit that ignores the seed": "--defenses mine.py:UnseededFit",
    "an unseen input of a fit that ignores the seed": "--defenses mine.py:UnseededFit@source=unseen",
    "a compiled reader's file under keep_fit": "--defenses mine.py:KeptFit@source=database",
    "a folder under keep_fit": "--defenses mine.py:KeptFit@source=folder",
    "a file that was missing": "--defenses mine.py:Trapdoor@source=file_that_may_be_missing",
    "a variable of a step that two fits share": "--defenses mine.py:SharedFit,mine.py:SharedFit@image=1",
    "a variable that only attacked points lead to": "--defenses mine.py:Trapdoor",
    "one of all the variables": "--defenses mine.py:Trapdoor@source=among_all_variables",
    "a variable that is read once for two rows": (
        "--defenses mine.py:Reads@source=variable_read_once@image=31,mine.py:Reads@source=variable_read_once"
    ),
    "a file that only attacked points lead to": "--defenses mine.py:Trapdoor@source=file",
    "a compiled reader's file": "--defenses mine.py:Trapdoor@source=database",
    "a variable that wrap leaves in a global": "--defenses mine.py:ThroughAGlobal",
    "a variable that the model reads": "--models mine.py:trapdoor_model --defenses bit-depth",
    "with no examples kept": "--defenses mine.py:Trapdoor --no-evidence",
    "a variable of an attack": "--attacks mine.py:Step",
    "a compiled reader's file of an attack": "--attacks mine.py:Step@source=database",
    "an image beyond the first block": "--defenses mine.py:OneMistake@source=unseen@image=521 --n 530 --attacks none",
    "a row that depends on the batch": "--defenses mine.py:InBatches@source=unseen --batch-size 20",
    "a row that remembers": "--defenses mine.py:Remembers@source=unseen",
    "a random row": "--defenses mine.py:Noisy@source=unseen",
    "a random row under --tries": "--defenses mine.py:Noisy@source=unseen --tries 3",
}


@pytest.mark.parametrize("flags", CHANGES.values(), ids=CHANGES)
def test_a_row_is_reused_until_what_it_reads_changes(run, set_to, monkeypatch, flags):
    before, _ = run(flags)
    stored = helpers.attacked()
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    assert run(flags)[0] == before
    assert helpers.attacked() == stored
    set_to(1)
    after, said = run(flags)
    assert after == run(flags, out="fresh")[0] != before
    assert "afresh" in said


def test_undoing_a_change_finds_the_earlier_results_and_no_value_is_stored(run, set_to):
    before, _ = run("--defenses mine.py:Trapdoor,mine.py:KeptFit")
    set_to(0.918273645)
    assert run("--defenses mine.py:Trapdoor")[0] != before[:2]
    stored = helpers.attacked()
    set_to(0)
    counts, said = run("--defenses mine.py:Trapdoor,mine.py:KeptFit")
    assert counts == before
    assert "fitting" not in said.splitlines()
    assert helpers.attacked() == stored
    assert not any("918273645" in file.read_text() for file in Path("results").rglob("*.json"))


def test_an_input_that_changes_nothing_that_is_built_or_that_a_defence_writes_is_no_change(run, set_to):
    flags = "--defenses mine.py:BuiltFromAFile,mine.py:WithAScratchFile"
    run(flags)
    stored = helpers.attacked()
    set_to(1)
    run(flags)
    assert helpers.attacked() == stored


@pytest.mark.parametrize(
    "flags", ["--defenses mine.py:Noisy,mine.py:Unseeded", "--defenses mine.py:Unseeded --tries 3"]
)
def test_a_random_row_that_has_not_changed_is_reused(run, flags):
    run(flags)
    stored = helpers.attacked()
    run(flags)
    assert helpers.attacked() == stored
    assert "--tries" in flags or helpers.cli("verify").status == 0


def test_results_from_other_hardware_are_replayed(run, set_to, monkeypatch):
    flags = "--defenses mine.py:OneMistake@source=unseen"
    before, _ = run(flags)
    stored = helpers.attacked()
    monkeypatch.setattr(devices, "platform_of", lambda device: "another")
    run(flags)
    assert helpers.attacked() == stored
    set_to(1)
    assert run(flags)[0] == run(flags, out="fresh")[0] != before


def test_a_file_that_is_edited_during_a_run_fails_its_row(run):
    _, said = run("--defenses mine.py:Reads@source=file --attacks mine.py:Edits", status=1)
    assert f"{os.sep}setting.txt, which was changed after the run began" in said + str(helpers.records())


def test_a_bundle_repeats_the_draws_of_a_random_row_whose_last_batch_is_partly_used(run):
    run("--defenses mine.py:NoisyTwice --n 30")
    assert helpers.cli("export", "bundle.zip").status == 0
    zipfile.ZipFile("bundle.zip").extractall("review")
    assert helpers.cli("verify", "--trust-code", "--out", "review").status == 0
