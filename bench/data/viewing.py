"""A stored image as a viewer shows it."""

import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from bench.errors import InputError

# Published figures, RobustBench's too, rest on these files' pixels as they are stored.
IMAGENET_FILE = re.compile(r"(ILSVRC2012_(val|test)_\d{8}(_n\d{8})?|n\d{8}_\d+)\.JPEG", re.IGNORECASE)
GREY_MODES = ("1", "L", "LA", "I;16", "I;16B")
TURNED = range(2, 9)
# A 16-bit file that stays below this holds 8 to 12 bits, and would be shown almost black.
MIN_16_BIT_PEAK = 2**12


def as_shown(image: Image.Image, origin: Path) -> Image.Image:
    """Upright, with 8 bits a channel, and on white where it is transparent. `image` itself if it is so already."""
    if IMAGENET_FILE.fullmatch(origin.name):
        return image
    if image.getexif().get(ExifTags.Base.Orientation) in TURNED:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        if not image.mode.startswith("I;16") or 0 < (values := np.asarray(image)).max() < MIN_16_BIT_PEAK:
            raise InputError(f"{origin} has more than 8 bits a pixel. Save the images in an .npz as floats in [0, 1].")
        image = Image.fromarray((values / 257).round().astype(np.uint8))
    if image.has_transparency_data and np.asarray((layer := image.convert("RGBA")).getchannel("A")).min() < 255:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    return image
