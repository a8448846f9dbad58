import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bench.data import sources
from bench.data.folders import read_split
from bench.errors import InputError
from tests.helpers import PLUGINS, refusal, run
from tests.test_models import Payload

IMAGES = np.random.default_rng(0).integers(0, 256, (24, 32, 32, 3), np.uint8)
LABELS = np.arange(24) % 12
NCHW = IMAGES.transpose(0, 3, 1, 2)


def from_npz(images=IMAGES, labels=LABELS):
    np.savez("test.npz", images=images, labels=labels)
    return read_split(Path.cwd(), "test", "cifar10")


def assert_same(split, images=NCHW):
    assert torch.equal(split.images(), torch.tensor(images) / 255)
    assert split.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("images", [IMAGES, NCHW, IMAGES / 255, np.float32(NCHW / 255), IMAGES.astype(">i4")])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], np.eye(12)[LABELS], LABELS.astype(float)])
def test_array_forms_give_the_same_split(images, labels):
    assert_same(from_npz(images, labels))


@pytest.mark.parametrize("images", [IMAGES[..., 0], IMAGES[..., :1], NCHW[:, :1]])
def test_grey_images(images):
    assert_same(from_npz(images), NCHW[:, :1])


@pytest.mark.parametrize("name", ["{}", "class {:02d}"])
def test_class_folders_are_interleaved_and_stray_files_ignored(name):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        folder = Path("test", name.format(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGBA" if index % 5 == 0 else "RGB").save(folder / f"{index}.PNG")
    for stray in (".DS_Store", "Thumbs.db", "._0.PNG", "../.DS_Store", "../.ipynb_checkpoints/0.png"):
        (folder / stray).parent.mkdir(exist_ok=True)
        (folder / stray).write_text("stray")
    assert_same(read_split(Path.cwd(), "test", "cifar10"))
    assert read_split(Path.cwd(), "train", "cifar10") is None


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


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES / 127.5 - 1}, "from -1 to 1.*normalisation belongs inside the model"),
        ({"images": IMAGES * 1.0}, "from 0 to 255.*divide by 255"),
        ({"images": np.where(IMAGES == 0, np.nan, 0.5)}, "NaN"),
        ({"images": IMAGES.astype(object)}, "object array"),
        ({"images": IMAGES[:, :3]}, "could be NCHW or NHWC"),
        ({"images": IMAGES.reshape(24, -1)}, "are not NCHW"),
        ({"images": IMAGES[:0]}, "no images"),
        ({"labels": LABELS[1:]}, "24 images but 23 labels"),
        ({"labels": LABELS + 0.5}, "whole number"),
        ({"labels": np.full((24, 2), 0.5)}, "not one-hot"),
        ({"labels": LABELS.astype(str)}, "numeric"),
    ],
)
def test_bad_arrays_are_refused_with_what_was_seen(arrays, message):
    with pytest.raises(InputError, match=message):
        from_npz(**arrays)


def test_an_npz_that_declares_more_than_memory_or_is_cut_short_is_refused():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**11, 3, 32, 32)})
    with zipfile.ZipFile("test.npz", "w") as archive:
        for name in ("images", "labels"):
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(InputError, match="the limit is this machine's memory"):
        read_split(Path.cwd(), "test", "cifar10")
    Path("test.npz").write_bytes(Path("test.npz").read_bytes()[:100])
    with pytest.raises(InputError, match="not a whole"):
        read_split(Path.cwd(), "test", "cifar10")


def test_labels_outside_the_models_classes_are_refused(toy):
    np.savez("toy/test.npz", images=np.zeros((3, 6, 6)), labels=[1, 5, 10])
    assert "from 1 to 10; the model's classes are 0 to 9" in refusal("run", *toy)


def test_without_a_training_split_only_the_defences_that_need_one_are_refused(toy):
    Path("toy/train.npz").unlink()
    flags = [*toy, "--n", 10, "--attacks", "none", "--no-tracking", "--defenses"]
    assert "to fit rfi, sodef on" in refusal("run", *flags, "rfi,antiadv,sodef")
    assert "NeedsTraining" in refusal("run", *flags, f"{PLUGINS}:NeedsTraining")
    assert list(run(*flags, f"antiadv,{PLUGINS}:Detach")) == ["none", "antiadv", "Detach"]
