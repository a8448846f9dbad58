"""A test set whose order follows its classes is sampled fairly, and its images keep their indices."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from tests import models
from tests.helpers import MODELS, cli, refusal, run, samples

pytestmark = pytest.mark.slow
IMAGES, LABELS = (part.numpy() for part in models.toy_data(600))
BY_CLASS = LABELS.argsort(kind="stable")
LINEAR = ["--models", f"{MODELS}:linear", "--data", "data", "--eps", 0.05, "--no-timing", "--no-audit"]

FAVOURING = """
import torch

from tests.plugins import Stateless


class FirstTwo(Stateless):
    def apply(self, model, images):
        return model(images) + torch.tensor([2.0, 2.0] + [0.0] * 8)
"""


def save(order, split="test"):
    Path("data").mkdir(exist_ok=True)
    np.savez(f"data/{split}.npz", images=IMAGES[order], labels=LABELS[order])


def clean_samples(out="results"):
    return samples(out).query("attack == 'clean' and defense == 'none'")


def test_a_defence_that_favours_the_first_classes_gains_nothing_from_a_sorted_set():
    save(BY_CLASS)
    Path("favouring.py").write_text(FAVOURING)
    rows = run(*LINEAR, "--n", 100, "--attacks", "pgd@steps=3", "--defenses", "favouring.py:FirstTwo")
    assert rows["FirstTwo"]["correct"]["worst"] <= rows["none"]["correct"]["worst"]
    assert not any("skew" in flag for row in rows.values() for flag in row["flags"])


@pytest.mark.parametrize(
    "order",
    [
        BY_CLASS[::-1],
        np.concatenate([LABELS[:200].argsort(kind="stable"), np.arange(200, 600)]),
        np.random.default_rng(0).permutation(BY_CLASS.reshape(-1, 20)).ravel(),
        (LABELS < 5).argsort(kind="stable"),
        BY_CLASS[(LABELS[BY_CLASS] < 3) | (np.arange(600) % 4 == 0)],
    ],
    ids=["descending", "in part", "in runs", "two shuffled halves", "unbalanced"],
)
def test_each_class_is_sampled_in_proportion_and_a_larger_n_extends_the_sample(order):
    save(order)
    run(*LINEAR, "--n", 40, "--attacks", "none")
    fewer = clean_samples()
    run(*LINEAR, "--n", 100, "--attacks", "none")
    more = clean_samples()
    expected = 100 * np.bincount(LABELS[order]) / len(order)
    assert np.abs(np.bincount(more.label, minlength=10) - expected).max() < 2.5
    assert set(fewer["index"]) < set(more["index"])
    assert more.label.tolist() == LABELS[order][more["index"]].tolist()


def test_a_shuffled_set_keeps_its_first_images():
    save(np.arange(600))
    run(*LINEAR, "--n", 50, "--attacks", "none")
    assert clean_samples()["index"].tolist() == list(range(50))


def test_sorted_tensors_are_reported_in_their_own_order():
    bench.evaluate(models.linear(), IMAGES[BY_CLASS], LABELS[BY_CLASS], attacks=[], timing=False, out="results")
    assert clean_samples().label.tolist() == LABELS[BY_CLASS].tolist()


def test_fewer_images_than_class_folders_come_from_all_over_the_classes():
    images, _ = models.toy_data(200)
    for place, image in enumerate((255 * images[:, 0]).byte().numpy()):
        Path(f"data/test/{place // 2:03}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"data/test/{place // 2:03}/{place}.png")
    Path("wide.py").write_text("from tests.models import linear\n\ndef net():\n    return linear(100)\n")
    run("--models", "wide.py:net", "--data", "data", "--n", 30, "--attacks", "none", "--no-timing")
    assert 35 < clean_samples().label.mean() < 65


def test_examples_go_out_and_come_back_by_their_index_in_the_file_also_through_a_bundle():
    save(BY_CLASS)
    attacked = run(*LINEAR, "--n", 40, "--attacks", "pgd@steps=3")["none"]["correct"]
    assert cli("export", "bundle.zip").status == 0
    shutil.unpack_archive("bundle.zip", "unpacked")
    assert cli("verify", "--trust-code", "--out", "unpacked").status == 0
    for folder in ("results", "unpacked"):
        file = cli("report", "--out", folder, "--format", "examples").out.strip()
        examples = np.load(file)
        assert len(set(examples["labels"])) > 5
        assert np.abs(examples["images"] - IMAGES[BY_CLASS][examples["index"]]).max() < 0.0501
    given = run(*LINEAR, "--n", 40, "--attacks", f"examples@file={file}", out="again")["none"]["correct"]
    assert given["worst"] == attacked["worst"] < attacked["clean"]

    # Without an `index`, a file follows the order of the user's own.
    whole = IMAGES[BY_CLASS]
    whole[examples["index"]] = examples["images"]
    np.savez("whole.npz", images=whole)
    given = run(*LINEAR, "--n", 40, "--attacks", "examples@file=whole.npz", out="whole")["none"]["correct"]
    assert given["worst"] == attacked["worst"]
    np.savez("start.npz", images=whole[:40])
    assert "a sample of 40" in refusal("run", *LINEAR, "--n", 40, "--attacks", "examples@file=start.npz")


def test_corrupted_images_are_those_of_the_sample():
    save(BY_CLASS)
    # Only the classes from 5 on are spoilt, and a sample from the start of the file would have none of them.
    spoilt = np.where((LABELS >= 5)[:, None, None, None], 1 - IMAGES, IMAGES)[BY_CLASS]
    Path("corrupted").mkdir()
    np.save("corrupted/fog.npy", np.concatenate([spoilt] * 5))
    np.save("corrupted/labels.npy", LABELS[BY_CLASS])
    row = run(*LINEAR, "--n", 60, "--attacks", "none", "--corruptions", "corrupted")["none"]
    unspoilt = clean_samples().query("label < 5 and label == prediction")
    assert 20 < len(unspoilt) < 40
    assert set(row["corrupted"]["fog"].values()) == {len(unspoilt)}
