"""Figures of a bundle are altered as a forger would: with new checksums, and with the report made again."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from bench.export import packed_report
from bench.export.bundle import Bundle
from bench.results import report_folder
from bench.store.cell_folder import Examples
from bench.store.store import Store
from tests import helpers, models
from tests.helpers import cli, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
N = 40
PLUGINS = """
import torch
from torch import nn

class Noisy(nn.Module):
    def forward(self, images):
        return images + 0.03 * torch.randn_like(images)

class Centred(nn.Module):
    def forward(self, images):
        return images + 0.2 * (0.5 - images.mean(0))

class Proven:
    certified_norm = "Linf"

    def wrap(self, model, state):
        return model

    def certify(self, model, state, images):
        best = model(images).topk(2)
        return best.indices[:, 0], (best.values[:, 0] - best.values[:, 1]) / (2 * model.head.weight.abs().sum(1).max())
"""


def export(*flags):
    run(*flags, "--no-audit")
    assert cli("export", "bundle.zip").status == 0
    zipfile.ZipFile("bundle.zip").extractall("honest")
    result = cli("verify", "--out", "honest", "--trust-code")
    assert result.status == 0, result


def write_corruptions(folder, count=N):
    images, labels = (part[:count] for part in models.toy_data(1200))
    noise = np.random.default_rng(0).normal(0, 0.05, (5, *images.shape))
    noisy = (255 * (images.numpy() + noise).clip(0, 1)).astype(np.uint8)
    folder.mkdir()
    np.save(folder / "gaussian_noise.npy", np.concatenate(noisy).transpose(0, 2, 3, 1))
    np.save(folder / "labels.npy", np.tile(labels, 5))


def forged_copy():
    shutil.rmtree("forged", ignore_errors=True)
    return Store(Path(shutil.copytree("honest", "forged")))


def verify_with_new_report(store, *flags):
    report_folder.write(packed_report.render(store, Bundle.at(store).index), store.root / "report")
    return cli("verify", "--out", store.root, "--trust-code", *flags)


def arrays_of(block):
    votes = {"votes": block.votes.right, "merits": block.votes.merits} if block.votes else {}
    return {"labels": block.labels, "predictions": block.predictions, **votes, **block.values}


def altered(name, value, label):
    """Another value for one entry of a block's array. A count of draws moves by more than chance allows."""
    if name in ("labels", "predictions", "under_noise"):
        return (label + 1) % 10 if value == label else label
    if isinstance(value, np.bool_):
        return not value
    if name == "refused":
        return 1 - value
    if name == "votes":
        return 0 if value > 12 else 25
    if name == "merits":
        return 0.0 if value < -8 else -16.0
    return 0.01 if not np.isfinite(value) or value == 0 else 0.5 * value


# The arrays whose alteration no report shows, and the sentence of `verify` that covers each other that it may miss.
UNSHOWN = {("corrupted", "predictions")}
ADMITTED = {"margin": "each example's margin", "tied": "The flags"}


def test_any_altered_figure_is_caught_or_listed_as_unchecked(tmp_path, no_plots):
    Path("ours.py").write_text(PLUGINS)
    helpers.write_toy_data(tmp_path / "toy", n=N)
    write_corruptions(tmp_path / "corrupted")
    flags = ["--models", f"{helpers.MODELS}:linear", "--data", "toy", "--eps", 0.03, "--attacks", "fast"]
    defenses = "ours.py:Noisy,ours.py:Centred,ours.py:Proven"
    export(*flags, "--defenses", defenses, "--curve", "--poison", 2, "--batch-size", 10, "--corruptions", "corrupted")
    honest = Store(Path("honest"))
    (plan,) = honest.plans(honest.latest())
    places = {}
    for row in plan.rows:
        for cell in row.all_cells():
            for name in [] if row.runs_undefended(cell) else arrays_of(honest.cell(cell.key).read(0, N)):
                is_clean = cell.attack == "clean"
                places.setdefault((cell.kind, name, is_clean, row.traits.randomized), []).append(cell.key)
    assert {kind for kind, *_ in places} == {"accuracy", "curve", "certified", "corrupted", "poisoned"}

    @settings(max_examples=2, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def alter(kind, name, is_random, keys, data):
        store = forged_copy()
        folder = store.cell(data.draw(st.sampled_from(keys)))
        block = folder.read(0, N)
        position = data.draw(st.sampled_from([each for each in range(N) if each % 10 >= 2]))  # no poison's place
        array = arrays_of(block)[name]
        array[position] = altered(name, array[position], block.labels[position])
        folder.write((0, N), block, folder.examples((0, N)))
        result = verify_with_new_report(store)
        admitted = "more exactly than chance allows" if is_random and kind == "corrupted" else ADMITTED.get(name)
        assert result.status == 1 or (admitted and admitted in result.out), (kind, name, result.out)

    for (kind, name, _, is_random), keys in places.items():
        if (kind, name) not in UNSHOWN:
            alter(kind, name, is_random, keys)


def test_any_altered_digit_or_picture_of_the_packed_report_is_caught(toy):
    export(*toy, "--n", N, "--attacks", "pgd", "--defenses", "rfi")
    random = np.random.default_rng(0)
    store = forged_copy()
    files = sorted(store.root.glob("report/*"))
    assert {file.suffix for file in files} >= {".html", ".tex", ".json", ".png", ".pdf"}
    for file in files:
        content = bytearray(file.read_bytes())
        position = random.choice([match.start() for match in re.finditer(rb"[0-8]", content)])
        content[position] += 1
        file.write_bytes(content)
    result = cli("verify", "--out", "forged")
    assert result.status == 1
    assert all(f"{file.name} isn't what the results give" in result.out for file in files)

    index = Bundle.at(store).index
    store.save("bundle", index.model_copy(update={"drawn_with": index.drawn_with | {"defense-bench": "9"}}))
    result = cli("verify", "--out", "forged", "--trust-code")
    assert result.status == 3
    assert "report.html" in result.out


def test_an_altered_timing_is_listed_as_unchecked(toy, no_plots):
    export(*toy, "--n", N, "--attacks", "pgd", "--defenses", "rfi")
    store = forged_copy()
    (plan,) = store.plans(store.latest())
    plan.rows[1].timing.batched.overhead /= 2
    store.save_plan(store.latest(), 0, plan)
    assert cli("verify", "--out", "forged", "--trust-code").status == 1
    assert "The timings" in verify_with_new_report(store).out.partition("Can't be checked")[2]


@pytest.mark.parametrize("defense", ["none", "antiadv", "bit-depth"])
def test_the_attack_finds_a_tenth_of_the_examples_removed(toy, no_plots, defense):
    export(*toy, "--n", 200, "--attacks", "fast,transfer", "--defenses", defense, "--no-timing")
    assert cli("verify", "--out", "honest", "--trust-code", "--attack").status == 0
    store = forged_copy()
    (plan,) = store.plans(store.latest())
    row = plan.rows[-1]
    before = helpers.records("forged")[-1]["correct"]
    broken = np.unique(np.concatenate([found.indices for found in examples_of(store, row) if found]))
    removed = np.random.default_rng(0).choice(broken, len(broken) // 10, replace=False)
    for cell, examples in zip(row.attack_cells(), examples_of(store, row), strict=True):
        block = store.cell(cell.key).read(0, 200)
        block.predictions[removed] = block.labels[removed]
        block.values["radius"][removed] = np.nan
        if examples:
            kept = ~np.isin(examples.indices, removed)
            examples = Examples(examples.indices[kept], examples.deltas[kept], examples.originals[:0])
        store.cell(cell.key).write((0, 200), block, examples)
    assert helpers.records("forged")[-1]["correct"]["worst"] == before["worst"] + len(removed) > before["worst"]

    unattacked = verify_with_new_report(store)
    assert unattacked.status == 0, unattacked
    assert "only the author's word" in unattacked.out
    attacked = cli("verify", "--out", "forged", "--trust-code", "--attack")
    assert attacked.status == 1
    assert "its figure is too high" in attacked.out


def examples_of(store, row):
    return [store.cell(cell.key).examples((0, 200)) for cell in row.attack_cells()]


def test_the_attack_finds_a_random_defences_examples_removed(toy, no_plots):
    Path("ours.py").write_text(PLUGINS)
    export(*toy, "--n", 100, "--attacks", "fast", "--defenses", "ours.py:Noisy", "--no-timing")
    assert cli("verify", "--out", "honest", "--trust-code", "--attack").status == 0
    store = forged_copy()
    (plan,) = store.plans(store.latest())
    row = plan.rows[-1]
    for cell in row.attack_cells():
        store.cell(cell.key).write((0, 100), store.cell(row.clean_cell.key).read(0, 100), None)
    assert "right less often" in verify_with_new_report(store, "--attack").out


def test_inflated_radii_of_a_random_certificate_are_caught(toy, no_plots):
    export(*toy, "--n", N, "--norm", "L2", "--attacks", "none", "--defenses", "smoothing@sigma=0.05@samples=500")
    store = forged_copy()
    (plan,) = store.plans(store.latest())
    folder = store.cell(plan.rows[1].other_cells["certified"].key)
    block = folder.read(0, N)
    for radii in block.values.values():
        radii *= 1.3
    folder.write((0, N), block, None)
    assert verify_with_new_report(store).status == 1
