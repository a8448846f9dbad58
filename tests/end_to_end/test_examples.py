from pathlib import Path

import numpy as np
import pytest

from tests import helpers
from tests.helpers import IMAGES, LABELS, cli, refusal, run

QUICK = "--n", 100, "--no-timing", "--no-audit"


def test_examples_written_out_and_read_back_in_give_the_same_counts(toy):
    run(*toy, *QUICK, "--eps", "0,0.03,0.04", "--attacks", "pgd", "--curve", "--defenses", "rfi@k=1")
    files = cli("report", "--format", "examples").out.split()
    assert {Path(file).parent for file in files} == {Path("results/report/examples").absolute()}
    for record, file in zip(helpers.records(), files, strict=True):
        flags = "--eps", record["eps"], "--defenses", record["defense"], "--attacks", f"examples@file={file}"
        again = run(*toy, *QUICK, *flags, out="again")[record["defense"]]
        assert again["correct"][f"examples@file={file}"] == record["correct"]["worst"]
        assert not again["ignored"]


def test_examples_beyond_eps_are_counted_and_ignored_and_an_edited_file_is_judged_again(toy):
    run(*toy, *QUICK, "--attacks", "pgd")
    saved = np.load(cli("report", "--format", "examples").out.strip())
    images = IMAGES[:100].numpy().copy()
    clean = helpers.records()[0]["correct"]["clean"]
    images[saved["index"]] = saved["images"]
    for beyond in (0, 3):
        images[saved["index"][:beyond], 0, 5, 5] += 0.1
        np.savez("mine.npz", images=images.transpose(0, 2, 3, 1).astype(float))
        result = cli("run", "--no-tracking", *toy, *QUICK, "--attacks", "examples@file=mine.npz", "--out", "again")
        assert helpers.records("again")[0]["correct"]["examples@file=mine.npz"] == clean - len(saved["index"]) + beyond
        assert ("3 of the 100 examples" in result.err) == bool(beyond)
        assert ("3 of its examples lie outside" in result.out) == bool(beyond)


NEAR = IMAGES[:100].numpy() + 0.02


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_adv": NEAR}, "it needs `images`"),
        ({"images": NEAR[:99]}, "holds 99 images"),
        ({"images": NEAR[:, :, :5]}, "shape (1, 5, 6)"),
        ({"images": 255 * NEAR}, "divide by 255"),
        ({"images": 4 * (NEAR - 0.5)}, "normalisation"),
        ({"images": NEAR[::-1]}, "another order"),
        ({"images": NEAR[[1, 0, *range(2, 100)]]}, "test image 0 was made from image 1"),
        ({"images": NEAR, "index": np.arange(1, 101)}, "another order"),
        ({"images": NEAR[:2], "index": [0, 0]}, "a different whole number"),
        ({"images": NEAR[:2], "index": [0, 1200]}, "from 0 to 1199"),
        ({"images": NEAR, "labels": LABELS[100:].numpy()}, "`labels` aren't the test set's"),
    ],
)
def test_a_file_of_the_wrong_size_range_or_order_is_refused(toy, arrays, cause):
    np.savez("mine.npz", **arrays)
    assert cause in refusal("run", "--no-tracking", *toy, *QUICK, "--attacks", "examples@file=mine.npz")


def test_a_missing_file_is_refused(toy):
    assert "Can't read" in refusal("run", "--no-tracking", *toy, *QUICK, "--attacks", "examples@file=mine.npz")
