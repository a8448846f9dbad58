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
# These two don't draw from NumPy's global generator.
TAKE_A_SEED = ("impulse_noise", "glass_blur")
SMALLEST_SIDE = 32
MAX_KEPT_BYTES = 2**28
# Every row of a block gets the same images, and making them costs more than a small network does.
_kept: OrderedDict[tuple[str, int, str, int], NDArray[np.uint8]] = OrderedDict()


class Generated(Split):
    def __init__(self, clean: Split, name: str, severity: int) -> None:
        self._clean = clean
        self._name = name
        self._severity = severity
        object.__setattr__(self, "labels", clean.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._clean.shape

    def images(self, rows: slice | Tensor = slice(None)) -> Tensor:
        pixels = np.stack([self._image(index) for index in torch.arange(len(self))[rows].tolist()])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous().float().div_(255)

    def _image(self, index: int) -> NDArray[np.uint8]:
        key = self._clean.fingerprint, index, self._name, self._severity
        if key not in _kept:
            clean = (255 * self._clean.images(slice(index, index + 1))[0]).round().byte().permute(1, 2, 0).numpy()
            seed = int.from_bytes(hashlib.sha256(str(key[1:]).encode()).digest()[:4])
            while len(_kept) * clean.nbytes > MAX_KEPT_BYTES:
                _kept.popitem(last=False)
            _kept[key] = _corrupt(clean, self._name, self._severity, seed)
        return _kept[key]


def fingerprints() -> dict[str, str]:
    _library()
    return {name: key_of("generated", name, metadata.version("imagecorruptions-imaug")) for name in NAMES}


def _corrupt(pixels: NDArray[np.uint8], name: str, severity: int, seed: int) -> NDArray[np.uint8]:
    """A small image is mirrored at its edges for it."""
    (height, width) = pixels.shape[:2]
    channels = pixels.shape[2]
    top, left = (max(0, SMALLEST_SIDE + 1 - side) // 2 for side in (height, width))
    padded = np.pad(pixels, [(top, top), (left, left), (0, 0)], "symmetric")
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        corrupted = _library().corrupt(padded, severity, name, **{"seed": seed} if name in TAKE_A_SEED else {})
    finally:
        np.random.set_state(before)
    image = Image.fromarray(corrupted[top : top + height, left : left + width])
    return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def _library() -> Any:
    try:
        import imagecorruptions
    except ImportError as error:
        raise InputError(
            f"Can't generate corruptions ({one_line(error)}).\n"
            "It takes pip install 'defense-bench[corruptions]', and for OpenCV the system's libGL."
        ) from None
    return imagecorruptions
