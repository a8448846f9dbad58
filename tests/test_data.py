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
from tests.helpers import PLUGINS, finish, refusal, run, start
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


def class_folders(test, train=()):
    for split, names in (("test", test), ("train", train)):
        for name in names:
            Path(split, name).mkdir(parents=True)
            Image.fromarray(IMAGES[0]).save(Path(split, name, "1.png"))
    return read_split(Path.cwd(), "test", "cifar10")


@pytest.mark.parametrize(
    ("test", "train", "classes", "labels"),
    [
        (["cat", "Ship", "truck"], [], 10, [8, 3, 9]),
        (["maple tree", "worm"], [], 100, [47, 99]),
        (["b", "c"], ["a", "b", "c"], 3, [1, 2]),
        (["2", "10"], [], 12, [2, 10]),
    ],
)
def test_folders_get_the_labels_that_their_names_mean(test, train, classes, labels):
    assert class_folders(test, train).labelled_for(classes).labels.tolist() == labels


@pytest.mark.parametrize(
    ("test", "classes", "message"),
    [
        (["a", "b", "c"], 10, r"3 class folders \(a/, b/, c/\), but the model has 10 outputs"),
        (["a", "b", "old"], 2, "old/"),
        (["cat", "dog", "old"], 10, "fit no class of the model: old/"),
        (["0", "1", "old"], 3, "fit no class of the model: old/"),
    ],
)
def test_folders_whose_labels_would_be_a_guess_are_refused(test, classes, message):
    with pytest.raises(InputError, match=message):
        class_folders(test).labelled_for(classes)


def test_folders_have_the_fingerprint_of_the_same_images_as_an_array():
    assert class_folders(["0", "1"]).fingerprint == from_npz(IMAGES[[0, 0]], [0, 1]).fingerprint


def test_a_file_that_is_left_out_is_named(capsys):
    class_folders(["0"])
    Path("test/0/phone.heic").touch()
    assert len(read_split(Path.cwd(), "test", "cifar10")) == 1
    assert "1 file(s) are not images in class folders, and are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "keys", "data"),
    [("test.npz", "x_test y_test", "."), ("Val.npz", "X y", "."), ("mnist.npz", "x_test y_test", "mnist.npz")],
)
def test_arrays_under_other_usual_names(file, keys, data):
    np.savez(file, **dict(zip(keys.split(), (IMAGES, LABELS), strict=True)), x_train=IMAGES[:2], y_train=LABELS[:2])
    assert_same(sources.load("cifar10", data, "test", Path()))
    if file == "mnist.npz":
        assert len(sources.load("cifar10", ".", "train", Path())) == 2


def test_a_folder_with_no_test_split_says_what_it_holds():
    Path("holdout").mkdir()
    with pytest.raises(InputError, match="It holds holdout/"):
        sources.load("cifar10", ".", "test", Path())


def test_rounding_past_the_pixel_range_is_accepted():
    assert_same(from_npz(np.where(IMAGES == 255, 1.0000001, np.where(IMAGES == 0, -1e-7, IMAGES / 255))))


def test_an_npz_too_large_for_a_cap_on_the_process_is_refused_at_once(toy):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 1, 32, 32)})
    with zipfile.ZipFile("toy/test.npz", "w") as archive:
        archive.writestr("images.npy", header.getvalue())
        with archive.open("labels.npy", "w") as labels:
            np.save(labels, np.zeros(10**6, np.uint8))
    result = finish(start("run", *toy, prefix=["prlimit", f"--data={3 * 2**30}"]))
    assert result.status == 2
    assert "the limit is the cap on this process, 3.0 GiB" in result.err


@pytest.mark.parametrize("key", ["n", "models", "slurm", "slurm.cpus"])
def test_a_very_deep_toml_key_is_refused(key):
    Path("suite.toml").write_text(key + ".a" * 2000 + " = 1")
    assert "suite.toml" in refusal("run", "--suite", "suite.toml")
