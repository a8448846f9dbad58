import pickle
from pathlib import Path

import numpy as np
import pytest

from bench.data import sources
from bench.data.folders import read_split
from bench.errors import InputError
from tests.bench.data.sample import LABELS, NCHW, assert_same
from tests.helpers import Payload, refusal


@pytest.mark.parametrize(
    ("dataset", "folder", "files", "key"),
    [
        ("cifar10", "cifar-10-batches-py", ["test_batch", *(f"data_batch_{i}" for i in range(1, 6))], b"labels"),
        ("cifar100", "cifar-100-python", ["test", "train"], "fine_labels"),
    ],
)
def test_cifars_own_folder_is_read_in_place_of_a_download(dataset, folder, files, key, monkeypatch):
    def unpack(root, download):
        (root / folder).mkdir(parents=True)
        for file in files:
            (root / folder / file).write_bytes(pickle.dumps({"data": NCHW.reshape(24, -1), key: list(LABELS)}, 2))

    monkeypatch.setattr(f"torchvision.datasets.{dataset.upper()}", unpack)
    for data in (None, "data", f"data/{folder}"):
        assert_same(sources.load(dataset, data, "test", Path.cwd()))
    assert len(sources.load(dataset, None, "train", Path.cwd())) == 24 * (len(files) - 1)


def test_a_cifar_batch_never_runs_code():
    Path("test_batch").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(InputError, match="not a CIFAR batch"):
        read_split(Path.cwd(), "test", "cifar10")
    assert not Path("executed").exists()


def test_labels_outside_the_models_classes_are_refused(toy):
    np.savez("toy/test.npz", images=np.zeros((3, 6, 6)), labels=[1, 5, 10])
    assert "from 1 to 10; the model's classes are 0 to 9" in refusal("run", *toy)


def test_a_folder_with_no_test_split_says_what_it_holds():
    Path("holdout").mkdir()
    with pytest.raises(InputError, match="It holds holdout/"):
        sources.load("cifar10", ".", "test", Path())
