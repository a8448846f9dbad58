"""Splits a transformers image processor into a resizing, which gives bytes, and a normalisation for inside the model.

Each architecture reads its settings in its own way, so they are believed only where the processor bears them out.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from attacks.faults import one_line
from bench.config.hashing.keys import key_of
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
# In levels of 255. Pillow's resizing and torchvision's differ by this much.
ROUNDING = 2
ORANGE = 200, 90, 30


class Normalisation(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False
    """Whether the channels are then reversed."""

    def undo(self, values: Tensor) -> Tensor:
        """To levels from 0 to 255."""
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return 255 * ((values.flip(0) if self.bgr else values) * std + mean)


class Processor:
    def __init__(self, name: str, processor: Any, channels: int = 3) -> None:
        """Refuses one that can't be split."""
        self.name = name
        self._processor = processor
        self._mode = "L" if channels == 1 else "RGB"
        self.settings: dict[str, Any] = processor.to_dict()
        self.stated_resizing = _stated_resizing(self.settings)
        try:
            self.normalisation = self._find_normalisation()
        except Exception as error:
            raise InputError(
                f"{name} does more to its input than resize and normalise ({one_line(error)[:120]}).\n"
                "Wrap it in a FILE.py:function."
            ) from None

    def resizing(self) -> Preprocessing | None:
        """None if it leaves images as they are."""
        stated = self.stated_resizing
        probes = _probes(stated.resize if stated and isinstance(stated.resize, int) else 256)
        results = [(probe, self.resized(probe)) for probe in probes]
        if stated and all(_is_close(stated.transform()(probe), result) for probe, result in results):
            return stated
        if all(_is_close(probe.convert(self._mode), result) for probe, result in results):
            return None
        sizes = {(result.height, result.width) for _, result in results}
        return _ByProcessor.of(self, sizes.pop() if len(sizes) == 1 else None)

    def resized(self, image: Image.Image) -> Image.Image:
        levels = self.normalisation.undo(self._values(image)).round().clamp(0, 255)
        return Image.fromarray(levels.byte().permute(1, 2, 0).squeeze(2).numpy())

    def _values(self, image: Image.Image) -> Tensor:
        outputs = self._processor(image.convert(self._mode), return_tensors="pt")
        if list(outputs) != ["pixel_values"] or outputs["pixel_values"].dim() != 4:
            raise ValueError(f"its processor gives {' and '.join(outputs)}, and not one image")
        values: Tensor = outputs["pixel_values"][0].float()
        return values

    def _find_normalisation(self) -> Normalisation:
        """From what becomes of plain colours."""
        plain = [Image.new("RGB", (64, 64), colour).convert(self._mode) for colour in ("black", "white", ORANGE)]
        given = [torch.tensor(image.getpixel((0, 0))).view(-1, 1, 1) for image in plain]
        values = [_centre(self._values(image)) for image in plain]
        std = 1 / (values[1] - values[0]).flatten()
        mean = -values[0].flatten() * std
        measured = Normalisation(mean.tolist(), std.tolist())
        reversed_ = Normalisation(mean.flip(0).tolist(), std.flip(0).tolist(), bgr=True)
        for candidate in filter(None, (_stated_normalisation(self.settings), measured, reversed_)):
            if all(
                (candidate.undo(each) - colour).abs().max() < 0.01 for each, colour in zip(values, given, strict=True)
            ):
                return candidate
        raise ValueError("its processor changes colours in another way")


class _ByProcessor(Preprocessing):
    """Its fields only tell its pixels from another's."""

    processor: Processor

    @classmethod
    def of(cls, processor: Processor, size: tuple[int, int] | None) -> "_ByProcessor":
        made = cls(None, size, key_of(sorted((name, str(value)) for name, value in processor.settings.items())))
        made.processor = processor
        return made

    def transform(self) -> Callable[[Image.Image], Image.Image]:
        if self.crop is None:
            raise InputError(
                f"{self.processor.name} resizes each image to a shape of its own, and a batch needs one shape.\n"
                "Give --preprocess, or images in arrays."
            )
        return self.processor.resized


def _stated_normalisation(settings: dict[str, Any]) -> Normalisation | None:
    # The processor multiplies bytes by a factor, where our pixels are bytes over 255.
    scale = 255 * (settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1)
    mean, std = (settings.get(name) for name in ("image_mean", "image_std"))
    if not settings.get("do_normalize", True):
        mean = [0.0]
        std = [1.0]
    if mean is None or std is None:
        return None
    mean, std = ([float(each) / scale for each in np.atleast_1d(values)] for values in (mean, std))
    return Normalisation(mean, std)


def _stated_resizing(settings: dict[str, Any]) -> Preprocessing | None:
    size = settings.get("size") or {}
    crop = settings.get("crop_size") if settings.get("do_center_crop") else None
    interpolation = PILLOW_FILTERS[int(settings.get("resample", 2))]
    window = crop and (crop["height"], crop["width"])
    if not (side := size.get("shortest_edge")):
        return Preprocessing((size["height"], size["width"]), window, interpolation) if "height" in size else None
    if window or not settings.get("crop_pct"):
        return Preprocessing(side, window or side, interpolation)
    # ConvNeXt's processor, which ResNets share, crops only below 384 pixels.
    if side >= 384:
        return Preprocessing((side, side), None, interpolation)
    return Preprocessing(int(side / settings["crop_pct"]), side, interpolation)


def _probes(side: int) -> list[Image.Image]:
    """Noise, in which a shift of one pixel shows. Libraries centre a crop differently, by its margin modulo 4."""
    shapes = [(side, 2 * side + extra) for extra in range(4)] + [(side + 1, side), (375, 500), (500, 333), (32, 32)]
    generator = np.random.default_rng(0)
    return [Image.fromarray(generator.integers(64, 192, (*shape, 3), np.uint8)) for shape in shapes]


def _centre(values: Tensor) -> Tensor:
    return values[:, values.shape[1] // 2, values.shape[2] // 2].view(-1, 1, 1)


def _is_close(first: Image.Image, second: Image.Image) -> bool:
    is_alike = (first.size, first.mode) == (second.size, second.mode)
    return is_alike and bool(np.abs(np.asarray(first, int) - np.asarray(second, int)).max() <= ROUNDING)
