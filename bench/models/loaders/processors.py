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
# Its three channels differ, so it shows their order.
ORANGE = (200, 90, 30)


class Normalisation(NamedTuple):
    """What a processor does to each channel of pixels in [0, 1]: it subtracts `mean`, and divides by `std`."""

    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool = False
    """Whether the channels are then reversed."""

    def undo(self, values: Tensor) -> Tensor:
        """Turns a normalised image, channels first, back into RGB from 0 to 255, to recover a processor's pixels."""
        mean = torch.tensor(self.mean).view(-1, 1, 1)
        std = torch.tensor(self.std).view(-1, 1, 1)
        in_rgb_order = values.flip(0) if self.bgr else values
        return 255 * (in_rgb_order * std + mean)


class Processor:
    """A transformers image processor, split into its resizing and its normalisation. One that does more is refused.

    Args:
        name: The model's name in messages.
        processor: transformers' own object.
        channels: How many the model takes: 1 or 3.

    Attributes:
        stated_resizing: What the processor's settings seem to say. `resizing` gives what it really does.
    """

    def __init__(self, name: str, processor: Any, channels: int = 3) -> None:
        """Splits a transformers image `processor` into resizing and normalising, so that attacks can act between them.

        One that does more is refused, under the model's `name`. `channels` is how many the model takes: 1 or 3.
        """
        self.name = name
        self._processor = processor
        self._pillow_mode = "L" if channels == 1 else "RGB"
        self.settings: dict[str, Any] = processor.to_dict()
        self.stated_resizing = _stated_resizing(self.settings)
        try:
            self.normalisation = self._find_normalisation()
        except Exception as error:
            raise InputError(
                f"{name} does more to its input than resize and normalise ({one_line(error)[:120]}).\n"
                "Wrap it in a FILE.py:function."
            ) from None

    def resizing(self, usual_side: int = 256) -> Preprocessing | None:
        """How to resize image files as a Hugging Face image processor does. Settings mislead, so it is tried on noise.

        That is the resizing that its settings state if it gives the same pixels, None if images are left as they are,
        and otherwise one that calls the processor itself. The noise is sized for the shorter side that the settings
        state, or else for `usual_side`.
        """
        stated = self.stated_resizing
        side = stated.resize if stated and isinstance(stated.resize, int) else usual_side
        pairs = [(image, self.resized(image)) for image in _noise_images(side)]
        if stated and all(_is_close(stated.transform()(image), resized) for image, resized in pairs):
            return stated
        if all(_is_close(image.convert(self._pillow_mode), resized) for image, resized in pairs):
            return None
        # If the noise images of all shapes come out in one size, the processor's outputs can be batched.
        sizes = {(resized.height, resized.width) for _, resized in pairs}
        fixed_size = sizes.pop() if len(sizes) == 1 else None
        return _ByProcessor.of(self, fixed_size)

    def resized(self, image: Image.Image) -> Image.Image:
        """`image` as a Hugging Face image processor resizes it.

        The processor also normalises it, which is undone, as attacks need pixels.
        """
        levels = self.normalisation.undo(self._processed(image)).round().clamp(0, 255)
        channels_last = levels.byte().permute(1, 2, 0)
        # Pillow takes a grey image without a channel dimension.
        return Image.fromarray(channels_last.squeeze(2).numpy())

    def _processed(self, image: Image.Image) -> Tensor:
        """What a Hugging Face image processor makes of one image, which our resizing and normalising must match."""
        outputs = self._processor(image.convert(self._pillow_mode), return_tensors="pt")
        if list(outputs) != ["pixel_values"] or outputs["pixel_values"].dim() != 4:
            raise ValueError(f"its processor gives {' and '.join(outputs)}, and not one image")
        values: Tensor = outputs["pixel_values"][0].float()
        return values

    def _find_normalisation(self, tolerance: float = 0.01) -> Normalisation:
        """Finds the mean and std that the processor really applies, so that the model can apply them itself.

        It takes the first candidate that explains the output for black, white and orange: the one in the settings, one
        that is measured from black and white, or that with reversed channels. `tolerance` is in levels of 255.
        """
        colours = ("black", "white", ORANGE)
        plain_images = [Image.new("RGB", (64, 64), colour).convert(self._pillow_mode) for colour in colours]
        inputs = [torch.tensor(image.getpixel((0, 0))).view(-1, 1, 1) for image in plain_images]
        outputs = [_centre_pixel(self._processed(image)) for image in plain_images]
        black, white, _ = outputs
        # Black (0) comes out as -mean / std, and white (1) as (1 - mean) / std. Orange shows the channels' order.
        std = 1 / (white - black).flatten()
        mean = -black.flatten() * std
        candidates = (
            _stated_normalisation(self.settings),
            Normalisation(mean.tolist(), std.tolist()),
            Normalisation(mean.flip(0).tolist(), std.flip(0).tolist(), bgr=True),
        )
        for candidate in candidates:
            if candidate is None:
                continue
            errors = (candidate.undo(output) - given for output, given in zip(outputs, inputs, strict=True))
            if all(error.abs().max() < tolerance for error in errors):
                return candidate
        raise ValueError("its processor changes colours in another way")


class _ByProcessor(Preprocessing):
    """A resizing that calls transformers' processor itself. Its fields serve only to tell its pixels from another's."""

    processor: Processor

    @classmethod
    def of(cls, processor: Processor, size: tuple[int, int] | None) -> "_ByProcessor":
        """A resizing that calls a Hugging Face image `processor`, where no plain resize and crop gives its pixels.

        `size` is the height and width of its output, or None if that varies.
        """
        settings_hash = key_of(sorted((name, str(value)) for name, value in processor.settings.items()))
        # The processor does the resizing, and these fields only tell one resizing from another, as in a hash. So
        # `interpolation` can carry the hash of the processor's settings.
        resizing = cls(resize=None, crop=size, interpolation=settings_hash)
        resizing.processor = processor
        return resizing

    def transform(self) -> Callable[[Image.Image], Image.Image]:
        """The function that resizes an image by a Hugging Face image processor. Raises if its output size varies."""
        # `crop` holds the processor's output size, or None if that varies.
        if self.crop is None:
            raise InputError(
                f"{self.processor.name} resizes each image to a shape of its own, and a batch needs one shape.\n"
                "Give --preprocess, or images in arrays."
            )
        return self.processor.resized


def _stated_normalisation(settings: dict[str, Any]) -> Normalisation | None:
    """The normalisation that a processor's `settings` state, for pixels in [0, 1]. None if they state none."""
    if settings.get("do_normalize", True):
        mean = settings.get("image_mean")
        std = settings.get("image_std")
    else:
        mean = 0.0
        std = 1.0
    if mean is None or std is None:
        return None
    # The processor multiplies bytes by this factor, where our pixels are bytes over 255.
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    scale = 255 * factor
    return Normalisation(
        mean=[float(value) / scale for value in np.atleast_1d(mean)],
        std=[float(value) / scale for value in np.atleast_1d(std)],
    )


def _stated_resizing(settings: dict[str, Any]) -> Preprocessing | None:
    """The resizing and centre crop that a transformers image processor's `settings` state, for us to apply to images.

    None if they state no size.
    """
    size = settings.get("size") or {}
    # `resample` is the number of a Pillow filter, and 2 is bilinear.
    interpolation = PILLOW_FILTERS[int(settings.get("resample", 2))]
    crop_size = settings.get("crop_size") if settings.get("do_center_crop") else None
    crop = (crop_size["height"], crop_size["width"]) if crop_size else None
    side = size.get("shortest_edge")
    if not side:
        return Preprocessing((size["height"], size["width"]), crop, interpolation) if "height" in size else None
    if crop or not settings.get("crop_pct"):
        return Preprocessing(side, crop or side, interpolation)
    # `crop_pct` marks ConvNeXt's processor, which ResNets share. Below 384 pixels it resizes to `side` over that share
    # and crops. From there on it squashes the image to a square.
    if side >= 384:
        return Preprocessing((side, side), None, interpolation)
    return Preprocessing(int(side / settings["crop_pct"]), side, interpolation)


def _noise_images(side: int) -> list[Image.Image]:
    """Fixed images of noise, in which a shift of one pixel shows, for comparing two resizings to a shorter `side`."""
    # Libraries centre a crop differently, by its margin modulo 4.
    shapes = [(side, 2 * side + extra) for extra in range(4)]
    # Then come a tall image that is almost square, two usual photographs' shapes, and a tiny image.
    shapes += [(side + 1, side), (375, 500), (500, 333), (32, 32)]
    generator = np.random.default_rng(0)
    return [Image.fromarray(generator.integers(64, 192, (*shape, 3), np.uint8)) for shape in shapes]


def _centre_pixel(image: Tensor) -> Tensor:
    """The centre pixel of a channels-first image, as 1x1.

    It shows what a model's preprocessing made of an image of one colour.
    """
    _, height, width = image.shape
    return image[:, height // 2, width // 2].view(-1, 1, 1)


def _is_close(first: Image.Image, second: Image.Image, max_levels: int = 2) -> bool:
    """Whether two images match to `max_levels` of 255, by which Pillow's resizing and torchvision's can differ."""
    if first.size != second.size or first.mode != second.mode:
        return False
    difference = np.asarray(first, int) - np.asarray(second, int)
    return bool(np.abs(difference).max() <= max_levels)
