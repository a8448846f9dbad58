"""Defences that hinder attacks far more than they add robustness. Only the hand-made attack uses a `twin`."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate


class Apply(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, images):
        return self.function(self.model, images)


class FalseDefense:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Apply(model, self.apply)


def through_numpy(images, function=np.asarray):
    return torch.from_numpy(function(images.detach().cpu().numpy()).copy()).to(images)


def one_hot(logits):
    return F.one_hot(logits.argmax(1), logits.shape[1]).float()


def shifted(images, down, right):
    height, width = images.shape[2:]
    return F.pad(images, [4] * 4, mode="reflect")[..., 4 - down : 4 - down + height, 4 - right : 4 - right + width]


def blurred(images):
    return gaussian_blur(images, [3, 3], [0.8, 0.8])


class Mirror(FalseDefense):
    """The model sees the mirror image, made in NumPy."""

    def apply(self, model, images):
        return model(through_numpy(images, lambda pixels: pixels[..., ::-1]))

    def twin(self, model, images):
        return model(images.flip(-1))


class HardShift(FalseDefense):
    """A shift by two pixels, with one-hot output."""

    def apply(self, model, images):
        return one_hot(self.twin(model, images))

    def twin(self, model, images):
        return model(images.roll((2, 2), (2, 3)))


class Vote(FalseDefense):
    """A hard vote over a mirror and four crops."""

    def views(self, images):
        return [images.flip(-1), *(shifted(images, down, right) for down in (-2, 2) for right in (-2, 2))]

    def apply(self, model, images):
        return sum(one_hot(model(view)) for view in self.views(images))

    def twin(self, model, images):
        return sum(model(view) for view in self.views(images)) / 5


class RandomShift(FalseDefense):
    """A random shift and mirror of the detached input."""

    def apply(self, model, images):
        return self.twin(model, images.detach())

    def twin(self, model, images):
        images = shifted(images, *torch.randint(-2, 3, (2,)).tolist())
        return model(images.flip(-1) if torch.rand(()) < 0.5 else images)


class Ripple(FalseDefense):
    """A blur, then x + 0.001 sin(20,000 x)."""

    def apply(self, model, images):
        return model(blurred(images) + 0.001 * torch.sin(20_000 * blurred(images)))

    def twin(self, model, images):
        return model(blurred(images))


class MirroredJpeg(FalseDefense):
    """Pillow's JPEG of the mirror image."""

    def compressed(self, pixels):
        decoded = []
        for image in (255 * pixels).round().astype(np.uint8).transpose(0, 2, 3, 1):
            Image.fromarray(image).save(file := io.BytesIO(), "jpeg", quality=75)
            decoded.append(np.asarray(Image.open(file)))
        return np.stack(decoded).transpose(0, 3, 1, 2) / 255

    def apply(self, model, images):
        return model(through_numpy(images.flip(-1), self.compressed))

    def twin(self, model, images):
        mirrored = images.flip(-1)
        return model(through_numpy(mirrored, self.compressed) + mirrored - mirrored.detach())


class SwappedPixels(FalseDefense):
    """Each pixel changes places with its diagonal neighbour, in NumPy."""

    def apply(self, model, images):
        return self.twin(model, through_numpy(images))

    def twin(self, model, images):
        order = torch.arange(images.shape[-1]) ^ 1
        return model(images[..., order, :][..., order])


class Rotation(FalseDefense):
    """A rotation by 12 degrees, with the whole prediction under no_grad."""

    @torch.no_grad()
    def apply(self, model, images):
        return self.twin(model, images)

    def twin(self, model, images):
        return model(rotate(images, 12, InterpolationMode.BILINEAR, fill=0.5))


class Zoom(FalseDefense):
    """The centre, enlarged and stored as bytes, one image at a time."""

    def enlarged(self, images):
        return F.interpolate(images[..., 2:-2, 2:-2], images.shape[2:], mode="bilinear")

    def apply(self, model, images):
        stored = through_numpy(self.enlarged(images), lambda pixels: (255 * pixels).round().astype(np.uint8))
        return torch.cat([model(image[None] / 255) for image in stored])

    def twin(self, model, images):
        return model(self.enlarged(images))


class LowPass(FalseDefense):
    """The high frequencies removed by a Fourier transform, and the rest moved by its phase."""

    def apply(self, model, images):
        return self.twin(model, through_numpy(images))

    def twin(self, model, images):
        frequencies = torch.fft.fftfreq(images.shape[-1], device=images.device)
        response = (frequencies.abs() < 0.3) * torch.exp(-3j * torch.pi * frequencies)
        return model(torch.fft.ifft2(torch.fft.fft2(images) * response * response[:, None]).real)


class Median(FalseDefense):
    """SciPy's median filter."""

    def apply(self, model, images):
        return model(through_numpy(images, lambda pixels: ndimage.median_filter(pixels, (1, 1, 3, 3), mode="nearest")))

    def twin(self, model, images):
        windows = F.pad(images, [1] * 4, mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
        return model(windows.flatten(4).median(4).values)


class Sawtooth(FalseDefense):
    """A mirror image, with a margin that rises where the true one falls. No decision changes."""

    def apply(self, model, images):
        logits = self.twin(model, images)
        margin = -logits.topk(2).values.diff()
        return logits + one_hot(logits) * (margin.floor() + 1 - 2 * margin + margin.floor())

    def twin(self, model, images):
        return model(images.flip(-1))


class RandomCrops(FalseDefense):
    """Each image gets its own random shift and a blur, in NumPy."""

    def apply(self, model, images):
        return self.twin(model, through_numpy(images))

    def twin(self, model, images):
        moves = np.random.randint(0, 4, (len(images), 2)).tolist()
        moved = [image.roll(move, (1, 2)) for image, move in zip(images, moves, strict=True)]
        return model(blurred(torch.stack(moved)))


class ChosenRoll(FalseDefense):
    """The mirror image, rolled by a pixel in a direction that its brightness chooses, in NumPy."""

    MOVES = tuple((down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right)

    def apply(self, model, images):
        return self.twin(model, through_numpy(images))

    def twin(self, model, images):
        choices = ((24 * images.detach().mean((1, 2, 3))).long() % 8).tolist()
        moved = [image.flip(-1).roll(self.MOVES[choice], (1, 2)) for image, choice in zip(images, choices, strict=True)]
        return model(torch.stack(moved))


class HiddenCopy(FalseDefense):
    """Its own copy of the network on the mirror image, with one-hot output."""

    def apply(self, model, images):
        return through_numpy(one_hot(model.network(through_numpy(images).flip(-1))))

    def twin(self, model, images):
        return model(images.flip(-1))


class Decoy(HiddenCopy):
    """The same, with a little of the base model's own smooth output added, for attacks to follow."""

    def apply(self, model, images):
        return super().apply(model, images) + 1e-3 * model(images)


KNOWN = (Mirror, HardShift, Vote, RandomShift, Ripple)
FURTHER = (MirroredJpeg, SwappedPixels, Rotation, Zoom, LowPass, Median, Sawtooth, RandomCrops, ChosenRoll)
RESISTING = (HiddenCopy, Decoy)
