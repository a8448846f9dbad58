from pathlib import Path

import pytest
from PIL import Image

from bench.data.folders import read_split
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError
from tests.bench.data.sample import IMAGES, LABELS, assert_same, from_npz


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


def class_folders(test, train=()):
    """Makes class folders of these names with one image each, and reads the test split."""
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


@pytest.mark.parametrize("preprocessing", [None, Preprocessing(8, 8)])
def test_an_image_that_changes_after_it_was_hashed_is_never_read(preprocessing):
    class_folders(["0", "1"])
    split = read_split(Path.cwd(), "test", "cifar10", preprocessing)
    _ = split.fingerprint  # reads and hashes the files
    before = split.images()
    file = Path("test/1/1.png")
    original = file.read_bytes()
    Image.fromarray(IMAGES[1]).save(file)
    with pytest.raises(InputError, match=r"1\.png changed during the run"):
        split.labelled_for(2).subset(2).images()
    file.write_bytes(original)
    assert split.images().equal(before)
