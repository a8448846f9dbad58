"""Defences that hinder attacks far more than they add robustness, to test the audit on.

Each has a differentiable twin that computes nearly the same. Only the hand-made attack of by_hand.py uses that.
"""

import io
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate

from defenses.base import Model, State, Train

# The moves by one pixel, as (down, right).
ONE_PIXEL_MOVES = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1))


class FunctionOfModel(nn.Module):
    """A defended model whose output is `function(model, images)`."""

    def __init__(self, model: Model, function: Callable[[Model, Tensor], Tensor]) -> None:
        """Turns `function(model, images)` into a module, so that a defence can be written as a plain function."""
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, images: Tensor) -> Tensor:
        """The defended model's output: the defence's function, applied to the base model and the images."""
        return self.function(self.model, images)


class FalseDefense:
    """A defence that masks gradients and needs no fitting. A subclass gives `apply` and `twin`."""

    def fit(self, model: Model, train: Train) -> State:
        """Learns nothing, as these gradient-masking tricks need no data. The harness calls `fit` on every defence."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended model for the harness to attack: a module that runs `model` through this defence's `apply`."""
        return FunctionOfModel(model, self.apply)

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """Classifies with `model` in a way that masks gradients, to test whether our attacks see through it."""
        raise NotImplementedError

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """A stand-in for `apply` that decides nearly alike but has sound gradients, as an expert would write by hand.

        PGD through it gives the robust count that our automatic attacks are compared with.
        """
        raise NotImplementedError


def through_numpy(images: Tensor, function: Callable[[NDArray], NDArray] = np.asarray) -> Tensor:
    """Applies a NumPy `function`, by default the identity, to a batch.

    The round trip cuts the gradient, which is how many of the defences that we test our attacks on hide it.
    """
    pixels = images.detach().cpu().numpy()
    # The copy is for flipped arrays, whose negative strides PyTorch refuses.
    return torch.from_numpy(function(pixels).copy()).to(images)


def mirror_in_numpy(images: Tensor) -> Tensor:
    """The images flipped left to right outside PyTorch, so that a defence that uses them gives attacks no gradient."""
    return through_numpy(images, lambda pixels: pixels[..., ::-1])


def jpeg_round_trip(pixels: NDArray, quality: int = 75) -> NDArray:
    """An NCHW batch in [0, 1] after Pillow's JPEG compression: a step with no gradient, for defences to be built on."""
    decoded = []
    for image in _to_bytes(pixels).transpose(0, 2, 3, 1):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "jpeg", quality=quality)
        decoded.append(np.asarray(Image.open(file)))
    return np.stack(decoded).transpose(0, 3, 1, 2) / 255


def _to_bytes(pixels: NDArray) -> NDArray:
    """Pixels in [0, 1], rounded to the integers 0 to 255 that an image file or a JPEG encoder takes."""
    return (255 * pixels).round().astype(np.uint8)


def one_hot(logits: Tensor) -> Tensor:
    """The predicted classes as one-hot rows, so that a defence gives an attack neither a score nor a gradient."""
    return F.one_hot(logits.argmax(1), logits.shape[1]).float()


def shifted(images: Tensor, down: int, right: int, max_shift: int = 4) -> Tensor:
    """The images moved `down` and `right` by up to `max_shift` pixels, as a defence's preprocessing.

    The border that this bares is filled by reflection.
    """
    height, width = images.shape[2:]
    padded = F.pad(images, [max_shift] * 4, mode="reflect")
    top = max_shift - down
    left = max_shift - right
    return padded[..., top : top + height, left : left + width]


def blurred(images: Tensor) -> Tensor:
    """The images under a 3x3 Gaussian blur, which several defences use to smooth away part of a perturbation."""
    return gaussian_blur(images, [3, 3], [0.8, 0.8])


class Mirror(FalseDefense):
    """The model sees the mirror image, made in NumPy."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it classifies the mirror images, flipped in NumPy to cut the gradient."""
        return model(mirror_in_numpy(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """This defence's logits with the flip done in PyTorch, not NumPy, so that an adaptive attack has a gradient."""
        return model(images.flip(-1))


class HardShift(FalseDefense):
    """A shift by two pixels, with one-hot output."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it gives only the one-hot class of the shifted images, so no gradient.

        `twin` does the shift, and returns the logits that are hidden here.
        """
        return one_hot(self.twin(model, images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits of the images, rolled two pixels down and right, for an adaptive attack to take gradients of.

        The defence itself shows only their top class.
        """
        return model(images.roll((2, 2), (2, 3)))


class Vote(FalseDefense):
    """A hard vote over a mirror and four crops."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: five variants of an image vote, and the counts have no gradient."""
        return sum(one_hot(model(variant)) for variant in self._variants(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The mean logits of five variants of each image: an adaptive attack's smooth stand-in for their hard vote."""
        return sum(model(variant) for variant in self._variants(images)) / 5

    def _variants(self, images: Tensor) -> list[Tensor]:
        """The five versions of the batch whose predictions vote: the mirror, and four diagonal shifts by two pixels."""
        mirrored = images.flip(-1)
        return [mirrored, *(shifted(images, down, right) for down in (-2, 2) for right in (-2, 2))]


class RandomShift(FalseDefense):
    """A random shift and mirror of the detached input."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: `twin` shifts and mirrors at random, and `detach` cuts the gradient."""
        return self.twin(model, images.detach())

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after the batch is shifted by up to two pixels at random, and mirrored half of the time.

        The defence calls this on detached images. An adaptive attack calls it directly, and so gets gradients.
        """
        down, right = torch.randint(-2, 3, (2,)).tolist()
        images = shifted(images, down, right)
        return model(images.flip(-1) if torch.rand(()) < 0.5 else images)


class Ripple(FalseDefense):
    """A blur, then x + 0.001 sin(20,000 x)."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: a blur, plus a ripple too small to see, which swamps the gradient."""
        return model(blurred(images) + 0.001 * torch.sin(20_000 * blurred(images)))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after this defence's blur, without its gradient-masking ripple, for an adaptive attack to use."""
        return model(blurred(images))


class MirroredJpeg(FalseDefense):
    """Pillow's JPEG of the mirror image."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it classifies the JPEG of each mirror image, which has no gradient."""
        return model(through_numpy(images.flip(-1), jpeg_round_trip))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """This defence's logits for an adaptive attack: a mirror, then JPEG with the identity's gradient (BPDA)."""
        mirrored = images.flip(-1)
        return model(through_numpy(mirrored, jpeg_round_trip) + mirrored - mirrored.detach())


class SwappedPixels(FalseDefense):
    """Each pixel changes places with its diagonal neighbour, in NumPy."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: NumPy cuts the gradient, and `twin` then swaps neighbouring pixels."""
        return self.twin(model, through_numpy(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after each pair of rows, and each pair of columns, has been swapped.

        The defence calls this behind a cut in the gradient. An adaptive attack calls it directly, and so gets one.
        """
        swapped_order = torch.arange(images.shape[-1]) ^ 1  # 1, 0, 3, 2, ...
        return model(images[..., swapped_order, :][..., swapped_order])


class Rotation(FalseDefense):
    """A rotation by 12 degrees, with the whole prediction under no_grad."""

    @torch.no_grad()
    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: `twin` classifies rotated images, and no_grad hides the gradient."""
        return self.twin(model, images)

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits of the images, rotated by 12 degrees with grey corners.

        The defence calls this under no_grad. An adaptive attack calls it directly, and so gets gradients.
        """
        return model(rotate(images, 12, InterpolationMode.BILINEAR, fill=0.5))


class Zoom(FalseDefense):
    """The centre, enlarged and stored as bytes, one image at a time."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it classifies each image's enlarged centre, rounded to bytes in NumPy.

        That cuts the gradient. The images go one by one, so our attacks can't count on the model seeing whole batches.
        """
        stored = through_numpy(self._enlarged_centre(images), _to_bytes)
        return torch.cat([model(image[None] / 255) for image in stored])

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits of the enlarged centres, without the defence's rounding, to give an adaptive attack gradients."""
        return model(self._enlarged_centre(images))

    def _enlarged_centre(self, images: Tensor) -> Tensor:
        """The zoom that this defence applies: a border of two pixels is cut off, and the rest resized to fill in."""
        return F.interpolate(images[..., 2:-2, 2:-2], images.shape[2:], mode="bilinear")


class LowPass(FalseDefense):
    """The high frequencies removed by a Fourier transform, and the rest moved by its phase."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: NumPy cuts the gradient, and `twin` classifies a low-pass copy."""
        return self.twin(model, through_numpy(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after a low-pass filter, whose phase also shifts the images by 1.5 pixels.

        The defence calls this behind a cut in the gradient. An adaptive attack calls it directly, and so gets one.
        """
        frequencies = torch.fft.fftfreq(images.shape[-1], device=images.device)
        # Along one axis: keep what is below 0.3 cycles a pixel, and shift it by the phase exp(-2 pi i 1.5 f).
        response = (frequencies.abs() < 0.3) * torch.exp(-3j * torch.pi * frequencies)
        filtered_spectrum = torch.fft.fft2(images) * response * response[:, None]
        return model(torch.fft.ifft2(filtered_spectrum).real)


class Median(FalseDefense):
    """SciPy's median filter."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: SciPy's 3x3 median filter before the model, which gives no gradient."""
        return model(through_numpy(images, lambda pixels: ndimage.median_filter(pixels, (1, 1, 3, 3), mode="nearest")))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """This defence's 3x3 median filter, redone in PyTorch so that an adaptive attack gets logits with gradients."""
        windows = F.pad(images, [1] * 4, mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
        return model(windows.flatten(4).median(4).values)


class Sawtooth(FalseDefense):
    """A mirror image, with a margin that rises where the true one falls. No decision changes."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it moves the top logit so that gradients lead away from other classes.

        The margin m over the runner-up becomes 2 floor(m) + 1 - m: still positive, but with a slope of -1. `twin` gives
        the unchanged logits of the mirror images.
        """
        logits = self.twin(model, images)
        margin = -logits.topk(2).values.diff()
        return logits + one_hot(logits) * (margin.floor() + 1 - 2 * margin + margin.floor())

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The mirror images' plain logits, which predict as this defence does, for an adaptive attack's gradients.

        The defence goes on to alter the top logit, so that its lead seems to grow where it really shrinks.
        """
        return model(images.flip(-1))


class RandomCrops(FalseDefense):
    """Each image gets its own random shift and a blur, in NumPy."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: NumPy cuts the gradient, and `twin` shifts at random and blurs."""
        return self.twin(model, through_numpy(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after each image is rolled by 0 to 3 random pixels each way, and blurred.

        The defence calls this behind a cut in the gradient. An adaptive attack calls it directly, and so gets one.
        """
        moves = np.random.randint(0, 4, (len(images), 2)).tolist()
        moved = [image.roll(move, (1, 2)) for image, move in zip(images, moves, strict=True)]
        return model(blurred(torch.stack(moved)))


class ChosenRoll(FalseDefense):
    """The mirror image, rolled by a pixel in a direction that its brightness chooses, in NumPy."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: NumPy cuts the gradient, and `twin` mirrors and rolls the images."""
        return self.twin(model, through_numpy(images))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """The logits after each image is mirrored, and rolled by a pixel in a direction that its brightness picks.

        It tests attacks on preprocessing that differs from image to image. The defence calls this behind a cut in the
        gradient. An adaptive attack calls it directly, and so gets one.
        """
        brightness = images.detach().mean((1, 2, 3))
        # Each 1/24 of brightness moves on to the next direction, so a perturbation can change which is picked.
        choices = ((24 * brightness).long() % len(ONE_PIXEL_MOVES)).tolist()
        moves = [ONE_PIXEL_MOVES[choice] for choice in choices]
        moved = [image.flip(-1).roll(move, (1, 2)) for image, move in zip(images, moves, strict=True)]
        return model(torch.stack(moved))


class HiddenCopy(FalseDefense):
    """Its own copy of the network on the mirror image, with one-hot output."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: it gives only the one-hot class of each mirror image, with no gradient.

        It calls the bare `model.network`, as if it had its own copy, so attacks that hook `model` see no call of it.
        """
        mirrored = through_numpy(images).flip(-1)
        return through_numpy(one_hot(model.network(mirrored)))

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """This defence, which classifies the mirror image, with its logits and gradients left in for an attack."""
        return model(images.flip(-1))


class Decoy(HiddenCopy):
    """`HiddenCopy`, with a little of the base model's own smooth output added, for attacks to follow."""

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """A false defence to test attacks on: the mirror images' one-hot class, plus a little of the plain logits.

        Those are too small to change the answer, but give attacks a gradient that leads them astray.
        """
        one_hot_classes = super().apply(model, images)
        return one_hot_classes + 1e-3 * model(images)


ALL = (
    Mirror,
    HardShift,
    Vote,
    RandomShift,
    Ripple,
    MirroredJpeg,
    SwappedPixels,
    Rotation,
    Zoom,
    LowPass,
    Median,
    Sawtooth,
    RandomCrops,
    ChosenRoll,
    HiddenCopy,
    Decoy,
)
