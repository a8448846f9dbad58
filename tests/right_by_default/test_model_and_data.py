"""A model that expects other input or other labels than it is given gets the right ones, or is refused."""

import io
import re
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from torch import nn

import bench
from tests import models
from tests.helpers import cli, photograph, refusal, run

QUICK = ["--attacks", "none", "--no-timing"]
OWN = ["--models", "own.py:net", "--data", "data"]


def coloured(count=400):
    """The toy images in three channels, of which only the first tells the class."""
    images, labels = models.toy_data(count)
    others, _ = models.toy_data(count, seed=1)
    return torch.cat([images, torch.full_like(images, 0.5), others], 1), labels


class Expecting(nn.Module):
    """The toy classifier on the first channel, for input that was reversed if `bgr`, and normalised."""

    def __init__(self, mean=0.0, std=1.0, bgr=False):
        super().__init__()
        self.mean = mean
        self.std = std
        self.channel = -1 if bgr else 0
        self.classifier = models.linear()

    def forward(self, images):
        pixels = images[:, self.channel] * self.std + self.mean
        # Squashed as a network's activations are, or the linear model would hardly mind another scale.
        return self.classifier(pixels.clamp(0.25, 0.75)[:, None])


def own_model(expression):
    Path("own.py").write_text(f"from {__name__} import *\n\ndef net():\n    return {expression}\n")


def save_arrays(images, labels, folder="data"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split in ("test", "train"):
        np.savez(f"{folder}/{split}.npz", images=images, labels=labels)


def save_folders(names, per_class=4):
    """Saves toy images of class i in the folder `names[i]`, for both splits."""
    images, labels = models.toy_data(per_class * len(names) * 3, len(names))
    for split in ("test", "train"):
        for label, name in enumerate(names):
            Path("data", split, name).mkdir(parents=True)
            for place, image in enumerate(images[labels == label][:per_class]):
                Image.fromarray((255 * image[0]).byte().numpy()).save(f"data/{split}/{name}/{place}.png")


@pytest.mark.parametrize(
    "convention", [{"mean": 0.5, "std": 0.5}, {"std": 1 / 255}, {"mean": 0.485, "std": 0.229}, {"bgr": True}], ids=str
)
def test_a_model_for_another_convention_is_refused_and_the_named_one_mends_it(convention):
    images, labels = coloured()
    settings = {"attacks": [], "timing": False}
    with pytest.raises(bench.InputError, match="--normalize none") as refused:
        bench.evaluate(Expecting(**convention), images, labels, **settings)
    named = re.search(r"--normalize (\S+) gives", str(refused.value)).group(1)
    assert bench.evaluate(Expecting(**convention), images, labels, normalize=named, **settings).clean[0] > 95
    assert bench.evaluate(Expecting(**convention), images, labels, normalize="none", **settings).clean[0] < 90


@pytest.mark.slow
def test_normalize_gives_the_figures_of_the_model_that_has_it_inside_also_in_workers_and_bundles():
    save_arrays(*coloured())
    flags = [*OWN, "--n", 40, "--eps", 0.04, "--attacks", "pgd@steps=3", "--no-timing", "--no-audit"]
    flags += ["--defenses", "rfi@k=5"]
    own_model("Expecting()")
    inside = run(*flags, out="inside")
    own_model("Expecting(0.5, 0.25, bgr=True)")
    assert "--normalize" in refusal("run", *flags, "--no-tracking")
    outside = run(*flags, "--normalize", "bgr+0.5/0.25", "--workers", 2)
    assert [row["correct"] for row in outside.values()] == [row["correct"] for row in inside.values()]
    assert 0 < inside["none"]["correct"]["worst"] < inside["none"]["correct"]["clean"]
    assert cli("export", "bundle.zip").status == 0
    shutil.unpack_archive("bundle.zip", "unpacked")
    shutil.rmtree("data")
    assert cli("verify", "--trust-code", "--out", "unpacked").status == 0


@pytest.mark.slow
def test_resnet20_with_its_channels_reversed_is_refused(shared):
    source = shared / "models/nets.py"
    Path("own.py").write_text(
        f"import runpy\n\ndef net():\n    model = runpy.run_path({str(source)!r})['resnet20']()\n"
        "    model.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))\n    return model\n"
    )
    flags = ["--models", "own.py:net", "--data", shared / "data/cifar10", "--n", 20, "--no-tracking"]
    assert "--normalize bgr gives" in refusal("run", *flags, *QUICK)


@pytest.mark.parametrize(
    "names",
    [
        sorted(map(str, range(12))),
        list(map(str, range(12))),
        list(map(str, range(1, 13))),
        [f"class{number}" for number in range(12)],
        ["ant", "Bee", "cow", "Dog"],
    ],
    ids=["as ImageFolder", "by number", "from 1", "named, by value", "ignoring case"],
)
def test_class_folders_get_the_order_that_the_model_was_trained_with(names):
    save_folders(names)
    own_model(f"models.linear({len(names)})")
    rows = run(*OWN, *QUICK)
    assert rows["none"]["correct"]["clean"] >= 0.95 * rows["none"]["n"]
    assert [entry["name"] for entry in rows["none"]["per_class"]] == names


@pytest.mark.parametrize("numbering", [[1, 2, 3, 4, 5, 6, 7, 8, 9, 0], [0, 1, 2, 5, 4, 3, 6, 7, 8, 9]])
def test_labels_in_another_order_than_the_models_outputs_are_refused(numbering):
    images, labels = models.toy_data(300)
    with pytest.raises(bench.InputError, match=r"label \d is its output \d"):
        bench.evaluate(models.linear(), images, torch.tensor(numbering)[labels], attacks=[], timing=False)


def test_a_model_for_the_other_data_set_in_a_folder_is_not_given_the_default_one():
    save_arrays(*models.toy_data(100), "data/cifar10")
    save_arrays(*models.toy_data(100, 1000), "data/imagenet")
    own_model("models.linear(1000)")
    assert "Give --dataset imagenet" in refusal("run", *OWN, *QUICK, "--no-tracking")
    row = run(*OWN, *QUICK, "--dataset", "imagenet")["none"]
    assert row["correct"]["clean"] > 80


def test_imagenets_archive_is_found_beside_cifars():
    photograph("data/ILSVRC/Data/CLS-LOC/val/n01440764/a.JPEG", (8, 8))
    Path("data/cifar-10-batches-py").mkdir()
    own_model("nn.Sequential(nn.Flatten(), nn.Linear(192, 1000))")
    assert run(*OWN, *QUICK, "--dataset", "imagenet")["none"]["n"] == 1


@pytest.mark.parametrize(("folder", "eps"), [("data/val/n01440764", "4/255"), ("data/val/0", "8/255")])
def test_the_default_eps_is_that_of_the_data(folder, eps):
    photograph(f"{folder}/a.JPEG", (8, 8))
    own_model("nn.Sequential(nn.Flatten(), nn.Linear(192, 1000))")
    assert run(*OWN, *QUICK)["none"]["eps"] == eps


@pytest.mark.slow
def test_a_source_is_looked_up_in_the_zoo_for_the_models_classes(file_server):
    images, labels = models.toy_data(8, 100)
    with pytest.raises(bench.InputError, match="has Carmon2019Unlabeled for cifar10 only"):
        bench.evaluate(models.linear(100), images, labels, attacks="transfer@source=Carmon2019Unlabeled")


def test_a_source_with_too_few_classes_is_named_in_the_error(toy):
    Path("five.py").write_text(
        "from torch import nn\nfrom tests import models\n"
        "def model():\n    return nn.Sequential(models.linear(), nn.Linear(10, 5))\n"
    )
    message = refusal("run", *toy, "--n", 20, "--attacks", "transfer@source=five.py:model", "--no-tracking")
    assert "The source five.py:model doesn't suit the data" in message


def save_deep_png(path, values):
    """Saves HW or HWC `values` with 16 bits a channel, which Pillow can't do for colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    content = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + content)


@pytest.mark.parametrize(("bits", "channels"), [(12, 3), (14, 3), (14, 1), (15, 1), (16, 1), (16, 3)])
def test_16_bit_files_are_refused_by_name_unless_their_set_uses_all_the_bits(bits, channels):
    images, labels = coloured(20)
    images[0] *= 0.4  # one dim picture is no fault
    for place, image in enumerate(images[:, :channels].permute(0, 2, 3, 1).squeeze(3).numpy()):
        save_deep_png(f"data/test/{labels[place]}/{place}.png", image * (2**bits - 1))
    own_model("Expecting()")
    if bits < 16:
        assert re.search(r"\d+\.png has more than 8 bits", refusal("run", *OWN, *QUICK, "--no-tracking"))
    else:
        assert run(*OWN, *QUICK)["none"]["correct"]["clean"] >= 19


def profile_with_red_and_blue_swapped():
    """sRGB's profile, changed so that a file's first channel is blue."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")


def cmyk_profile():
    """A printer's profile whose first ink is yellow and whose third is cyan, as a table of the 16 pure mixtures."""
    corners = np.indices((2,) * 4).reshape(4, -1).T
    shown = ((1 - corners[:, 2::-1]) * (1 - corners[:, 3:]) * 255).astype(np.uint8)
    lab = np.asarray(Image.fromarray(shown[None]).convert("LAB")).copy()
    lab[..., 1:] += 128  # signed in Pillow, and offset in a profile
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + lab.tobytes() + 3 * ramp
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12) + b"acsp"
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


class Recording(nn.Sequential):
    first_images = None

    def forward(self, images):
        if Recording.first_images is None:
            Recording.first_images = images.detach().clone()
        return super().forward(images)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_colour_profile_is_applied_as_a_viewer_applies_it(mode, monkeypatch):
    profile = cmyk_profile() if mode == "CMYK" else profile_with_red_and_blue_swapped()
    stored = Image.new("RGB", (6, 6), (230, 40, 20)).convert(mode)
    shown = ImageCms.profileToProfile(stored, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    red, _, blue = shown.getpixel((0, 0))
    assert blue > red + 50
    Path("data/test/0").mkdir(parents=True)
    stored.save("data/test/0/a.tif", icc_profile=profile)
    monkeypatch.setattr(Recording, "first_images", None)
    own_model("Recording(nn.Flatten(), nn.Linear(108, 2))")
    run(*OWN, *QUICK)
    assert (255 * Recording.first_images[0, :, 0, 0]).round().tolist() == list(shown.getpixel((0, 0)))
