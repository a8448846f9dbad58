"""Turns a stored image into what an image viewer would show."""

import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from bench.errors import InputError

IMAGENET_FILE = re.compile(r"(ILSVRC2012_(val|test)_\d{8}(_n\d{8})?|n\d{8}_\d+)\.JPEG", re.IGNORECASE)
"""The names of ImageNet's own files."""

GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")
"""Pillow's modes for images without colour."""

TURNED_ORIENTATIONS = range(2, 9)
"""The EXIF orientations that ask a viewer to rotate or mirror the image."""


def grey_or_rgb(image: Image.Image) -> str:
    """The Pillow mode in which to read an image: "L" if it is stored without colour, and otherwise "RGB"."""
    return "L" if image.mode in GREY_MODES else "RGB"


def as_shown(image: Image.Image, origin: Path) -> Image.Image:
    """An image as a viewer shows it: upright, 8 bits a channel, and white where transparent.

    The same object is returned if nothing changes. ImageNet's own files, known by the file name `origin`, are never
    changed: published figures, RobustBench's too, rest on those pixels as they are stored.
    """
    if IMAGENET_FILE.fullmatch(origin.name):
        return image
    if image.getexif().get(ExifTags.Base.Orientation) in TURNED_ORIENTATIONS:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's modes for 16 or 32 bits a pixel
        image = _reduced_to_8_bits(image, origin)
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        if np.asarray(rgba.getchannel("A")).min() < 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba)
    return image


def _reduced_to_8_bits(image: Image.Image, origin: Path, lowest_peak: int = 2**12) -> Image.Image:
    """Scales a 16-bit grey image to 8 bits, where Pillow would clip it. Raises for a deep image of unknown scale.

    That is a 32-bit or float image, or a 16-bit one that stays below `lowest_peak`: it holds only 8 to 12 bits, and
    would come out almost black.
    """
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        peak = values.max()
        if peak == 0 or peak >= lowest_peak:  # an all-black image is the same on any scale
            return Image.fromarray((values / 257).round().astype(np.uint8))  # 65,535 / 257 = 255
    raise InputError(f"{origin} has more than 8 bits a pixel. Save the images in an .npz as floats in [0, 1].")
