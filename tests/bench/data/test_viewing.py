"""Each way of keeping a folder of pictures gives the pixels that a viewer shows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from bench.data.folders import read_split
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError
from tests import helpers, models

GREY = np.random.default_rng(0).integers(0, 256, (4, 6, 8), np.uint8)
UNDONE_BY = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
UNDONE_BY |= {7: "TRANSVERSE", 8: "ROTATE_270"}


def turned(orientation, suffix=".png"):
    def save(image, path):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        stored = image.transpose(Image.Transpose[UNDONE_BY[orientation]])
        stored.save(path.with_suffix(suffix), exif=exif, **{"lossless": True} if suffix == ".webp" else {})

    return save


def ink(image):
    return Image.merge("LA", [Image.new("L", image.size), image.point(lambda value: 255 - value)])


def ink_in_a_palette(image, path):
    (indexed := image.copy()).putpalette([0] * 768)
    indexed.save(path, transparency=bytes(range(255, -1, -1)))


def linked(image, path):
    (elsewhere := Path("elsewhere", path.parent.name).absolute()).mkdir(parents=True)
    image.save(elsewhere / path.name)
    (path.parent / "linked").symlink_to(elsewhere)
    (path.parent / "linked again").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(path.parent.absolute())
    (path.parent / "up").symlink_to("..")


WAYS = {
    **{f"EXIF orientation {orientation}": turned(orientation) for orientation in UNDONE_BY},
    "turned TIFF": turned(6, ".tif"),
    "turned WebP": turned(8, ".webp"),
    "ink on nothing": lambda image, path: ink(image).save(path),
    "RGBA ink on nothing": lambda image, path: ink(image).convert("RGBA").save(path),
    "ink in a palette": ink_in_a_palette,
    "RGB": lambda image, path: image.convert("RGB").save(path),
    "GIF": lambda image, path: image.save(path.with_suffix(".gif")),
    "CMYK": lambda image, path: image.convert("CMYK").save(path.with_suffix(".tif")),
    "16 bits": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
    "in a linked folder": linked,
}


def folder(save, pictures=GREY, name="{}.png", root="data", split="test"):
    """The last picture is saved in that way."""
    for index, pixels in enumerate(pictures):
        (path := Path(root, split, str(index % 2), name.format(index))).parent.mkdir(parents=True, exist_ok=True)
        (save if index == len(pictures) - 1 else Image.Image.save)(Image.fromarray(pixels), path)
    return Path(root)


@pytest.mark.parametrize("preprocessing", [None, Preprocessing(None, (6, 8))])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_the_plain_pixels(way, preprocessing):
    split = read_split(folder(WAYS[way]), "test", "", preprocessing)
    split = split if split.shape[0] == 1 else split.recoloured()
    assert split.pixels.equal(torch.tensor(GREY)[:, None])
    assert split.labels.tolist() == [0, 1, 0, 1]


def test_imagenets_own_files_stay_as_they_are_stored():
    splits = [
        read_split(folder(turned(3, ".JPEG"), GREY[:1], name, name), "test", "", Preprocessing(None, (6, 8)))
        for name in ("ILSVRC2012_val_00000001.JPEG", "mine.JPEG")
    ]
    assert splits[0].pixels.equal(splits[1].pixels.flip(2, 3))
    # The files are equal, but results on one don't hold for the other.
    assert splits[0].fingerprint != splits[1].fingerprint


def test_colour_pictures_are_never_made_grey():
    assert read_split(folder(Image.Image.save, np.stack([GREY, ~GREY, GREY], -1)), "test", "").recoloured() is None


def test_16_bit_files_that_would_be_shown_black_are_refused():
    with pytest.raises(InputError, match=r"3\.png has more than 8 bits"):
        read_split(folder(lambda image, path: Image.fromarray(GREY[0].astype(np.uint16)).save(path)), "test", "")


def test_a_broken_link_is_named(capsys):
    (folder(Image.Image.save) / "test/0/unplugged").symlink_to("nowhere")
    read_split(Path("data"), "test", "")
    assert "left out: data/test/0/unplugged" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ["test", "train"])
def test_one_rgb_file_among_grey_ones_changes_nothing_and_the_run_says_what_it_found(odd, no_forecast):
    pictures = (255 * models.toy_data(8)[0][:, 0]).byte().numpy()
    for split in ("test", "train"):
        folder(WAYS["RGB"] if split == odd else Image.Image.save, pictures, split=split)
    flags = ["--models", f"{helpers.MODELS}:linear", "--data", "data", "--defenses", "rfi", "--attacks", "none"]
    result = helpers.cli("run", *flags, "--n", 1, "--no-tracking", "--no-timing", "--workers", 1)
    assert result.status == 0
    assert "found 8 image(s) of 1x6x6 in 2 class(es) to evaluate on; the first 1 are used, in 1 class(es)" in result.err
    assert "To fit on: 8 image(s) of 1x6x6" in result.err
