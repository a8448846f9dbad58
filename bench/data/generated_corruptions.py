"""ImageNet-C's corruptions on any test set, through `imagecorruptions-imaug`. Each image has a seed of its own."""

import hashlib
from collections import OrderedDict
from importlib import metadata
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.data.split import Split
from bench.errors import InputError

NAMES = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "snow",
    "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
"""The 15 corruptions that RobustBench averages."""

TAKE_A_SEED = ("impulse_noise", "glass_blur")
"""The corruptions that take a seed as an argument, as they don't draw from NumPy's global generator."""

_recent_images: OrderedDict[tuple[str, int, str, int], NDArray[np.uint8]] = OrderedDict()
"""Corrupted images, oldest first, by the clean split's fingerprint, the index, the corruption and the severity."""


class GeneratedSplit(Split):
    """The split `clean` under the corruption `name` at `severity`. Each image is corrupted when it is asked for."""

    def __init__(self, clean: Split, name: str, severity: int) -> None:
        """Stands for the `clean` images under the corruption `name` at `severity`, each corrupted only when read."""
        self._clean = clean
        self._name = name
        self._severity = severity
        object.__setattr__(self, "labels", clean.labels)  # `Split` is a frozen dataclass

    @property
    def shape(self) -> tuple[int, ...]:
        """The channels, height and width of one image, which a corruption doesn't change."""
        return self._clean.shape

    def images(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """The corrupted images at `rows`, as float32 NCHW in [0, 1]."""
        indices = torch.arange(len(self))[rows].tolist()
        pixels = np.stack([self._corrupted_image(index) for index in indices])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().float().div_(255)

    def _corrupted_image(self, index: int, cache_bytes: int = 2**28) -> NDArray[np.uint8]:
        """One corrupted image as HWC bytes. Its seed depends only on its index, the corruption and the severity.

        Recent images are cached, up to `cache_bytes`: every defence is tested on the same ones, and making one takes
        longer than a small network's forward pass.
        """
        key = (self._clean.fingerprint, index, self._name, self._severity)
        if key not in _recent_images:
            (image,) = self._clean.images(slice(index, index + 1))
            clean = (255 * image).round().byte().permute(1, 2, 0).numpy()
            digest = hashlib.sha256(str((index, self._name, self._severity)).encode()).digest()
            seed = int.from_bytes(digest[:4])
            while len(_recent_images) * clean.nbytes > cache_bytes:
                _recent_images.popitem(last=False)
            _recent_images[key] = _corrupt(clean, self._name, self._severity, seed)
        return _recent_images[key]


def fingerprints() -> dict[str, str]:
    """A hash for each corruption that we can generate, by name, under which its accuracies are cached.

    It changes with the version of the `imagecorruptions` library, as the images may. Raises InputError if that library
    is missing.
    """
    _import_library()
    return {name: key_of("generated", name, metadata.version("imagecorruptions-imaug")) for name in NAMES}


def _corrupt(
    pixels: NDArray[np.uint8], name: str, severity: int, seed: int, smallest_side: int = 32
) -> NDArray[np.uint8]:
    """Applies one of ImageNet-C's corruptions to an HWC image under `seed`, so that every run gets the same image.

    NumPy's generator is left as it was. The library needs sides of at least `smallest_side`, so a smaller image is
    mirrored at its edges and cropped back.
    """
    height, width, channels = pixels.shape
    top = max(0, smallest_side + 1 - height) // 2  # for each edge: half of what is missing, rounded up
    left = max(0, smallest_side + 1 - width) // 2
    padded = np.pad(pixels, [(top, top), (left, left), (0, 0)], "symmetric")
    options = {"seed": seed} if name in TAKE_A_SEED else {}  # these few ignore NumPy's global generator
    generator_state = np.random.get_state()
    np.random.seed(seed)
    try:
        corrupted = _import_library().corrupt(padded, severity, name, **options)
    finally:
        np.random.set_state(generator_state)
    image = Image.fromarray(corrupted[top : top + height, left : left + width])
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))  # the library always gives RGB


def _import_library() -> Any:
    """The optional `imagecorruptions` module, or an `InputError` that says how to install it."""
    try:
        import imagecorruptions
    except ImportError as error:
        raise InputError(
            f"Can't generate corruptions ({one_line(error)}).\n"
            "It takes pip install 'defense-bench[corruptions]', and for OpenCV the system's libGL."
        ) from None
    return imagecorruptions
