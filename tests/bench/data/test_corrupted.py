from pathlib import Path

import numpy as np
import pytest
import torch

from bench.data import corrupted, folders, generated_corruptions
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split
from bench.errors import InputError
from tests.helpers import photograph

TEST = Split(torch.rand(20, 3, 8, 8), torch.arange(20) % 10)


def save_corruption(name="fog", count=100, side=8, labels=None):
    """Saves one corruption in CIFAR-C's layout in the folder C, and returns its images."""
    Path("C").mkdir(exist_ok=True)
    np.save("C/labels.npy", np.tile(TEST.labels, 5) if labels is None else labels)
    images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    np.save(f"C/{name}.npy", images)
    return images


def test_a_severity_is_a_fifth_of_the_file_and_stays_on_disk():
    images = save_corruption()
    split = corrupted.load_split("C", "fog", 3, TEST, 10)
    assert torch.equal(split.images(slice(2, 5)), torch.from_numpy(images[42:45]).permute(0, 3, 1, 2) / 255)
    assert isinstance(split._array, np.memmap)


def test_the_four_extra_corruptions_are_left_out_and_a_changed_file_is_seen(capsys):
    images = save_corruption()
    save_corruption("spatter")
    before = corrupted.fingerprints("C", TEST, 10, 20)
    assert list(before) == ["fog"]
    assert "spatter: left out" in capsys.readouterr().err
    np.save("C/fog.npy", 255 - images)
    assert corrupted.fingerprints("C", TEST, 10, 20) != before


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: save_corruption(count=99), "five times"),
        (lambda: save_corruption(side=9), "shape"),
        (lambda: save_corruption(count=50, labels=np.arange(50) % 10), "--n 10"),
        (lambda: save_corruption(labels=np.arange(100) % 20), "labels run from 0 to 19"),
        (lambda: save_corruption(labels=np.arange(100) % 2), "another data set"),
        (lambda: Path("C/labels.npy").unlink(), "labels.npy is missing"),
        (lambda: Path("C/fog.npy").write_bytes(Path("C/fog.npy").read_bytes()[:999]), "not a whole .npy"),
        (lambda: Path("C/fog.npy").unlink(), "holds neither"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused_with_the_cause(spoil, cause):
    save_corruption()
    spoil()
    with pytest.raises(InputError, match=cause):
        corrupted.fingerprints("C", TEST, 10, 20)


@pytest.mark.parametrize(("size", "resize"), [((16, 16), None), ((40, 30), 20)])
def test_imagenet_c_is_labelled_by_wnid_and_cropped_only_if_it_must_be(size, resize):
    for wnid in ("n01443537", "n01484850"):
        photograph(f"data/val/{wnid}/a.JPEG")
        for severity in range(1, 6):
            photograph(f"C/fog/{severity}/{wnid}/a.JPEG", size, severity)
    test = folders.read_split(Path("data"), "test", "imagenet", Preprocessing(20, 16)).labelled_for(1000)
    assert list(corrupted.fingerprints("C", test, 1000, 2)) == ["fog"]
    split = corrupted.load_split("C", "fog", 2, test, 1000)
    assert split.labels.tolist() == [1, 2]
    assert split.shape == (3, 16, 16)
    assert split.files.preprocessing.resize == resize


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 40)])
def test_each_generated_image_is_the_same_in_any_batch_and_leaves_the_generators_alone(shape):
    clean = Split(0.2 + 0.6 * torch.rand(3, *shape), torch.arange(3))
    state = np.random.get_state()[1].tolist()
    for name in generated_corruptions.NAMES:
        together = generated_corruptions.GeneratedSplit(clean, name, 5).images()
        generated_corruptions._recent_images.clear()
        alone = generated_corruptions.GeneratedSplit(clean, name, 5).images(slice(2, 3))
        assert torch.equal(alone, together[2:]), name
        assert (together - clean.pixels).abs().mean() > 0.005, name
    assert np.random.get_state()[1].tolist() == state
