"""Seeded chains of two or three parts that hinder attacks. Only the hand-made attack uses a chain's `twin`."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate

from benchmarks.false_defenses import FalseDefense, MirroredJpeg, one_hot, shifted, through_numpy
from defenses.squeeze import median

MOVES = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]


def _straight_through(function, images):
    return function(images.detach()) + images - images.detach()


def _cropped(top, left, images):
    return F.interpolate(images[..., top : top - 4 or None, left : left - 4 or None], images.shape[2:], mode="bilinear")


def _sharpened(amount, images):
    return (images + amount * (images - gaussian_blur(images, [3, 3], [0.8, 0.8]))).clamp(0, 1)


def _rounded(levels, images):
    return _straight_through(lambda pixels: (pixels * levels).round() / levels, images)


def _gated(limit, images):
    """Only an image that looks rough is moved."""
    rough = images.diff(dim=3).abs().mean((1, 2, 3), keepdim=True) > limit
    return torch.where(rough, images.flip(-1), images)


# Each part's variants. A chain fixes one, or chooses among them by the image or by chance.
PARTS = {
    "mirror": [lambda images: images.flip(-1), lambda images: images.flip(-1).roll(1, 3)],
    "roll": [partial(torch.roll, shifts=move, dims=(2, 3)) for move in MOVES],
    "shift": [partial(shifted, down=2 * down, right=2 * right) for down, right in MOVES],
    "crop": [partial(_cropped, top, left) for top in (0, 2, 4) for left in (0, 2, 4)],
    "rotate": [
        partial(rotate, angle=angle, interpolation=InterpolationMode.BILINEAR, fill=0.5)
        for angle in (-12, -8, -4, 4, 8, 12)
    ],
    "swap": [lambda images, dim=dim: images.index_select(dim, torch.arange(images.shape[dim]) ^ 1) for dim in (2, 3)],
    "blur": [partial(gaussian_blur, kernel_size=size, sigma=0.7) for size in ([3, 3], [1, 3], [3, 1])],
    "sharpen": [partial(_sharpened, amount) for amount in (0.3, 0.6, 1.0)],
    "gamma": [lambda images, power=power: (images.clamp_min(0) + 0.01) ** power for power in (0.8, 0.9, 1.2)],
    "median": [median],
    "bits": [partial(_rounded, levels) for levels in (15, 31, 255)],
    "jpeg": [partial(_straight_through, lambda images: through_numpy(images.clamp(0, 1), MirroredJpeg().compressed))],
    "gate": [partial(_gated, limit) for limit in (0.04, 0.05, 0.06)],
    "noise": [lambda images, sigma=sigma: images + sigma * torch.randn_like(images) for sigma in (0.01, 0.03)],
}
STATISTICS = {
    "brightness": lambda images: 24 * images.mean((1, 2, 3)),
    "contrast": lambda images: 40 * images.std((1, 2, 3)),
    "corner": lambda images: 12 * images[..., :8, :8].mean((1, 2, 3)),
    "chance": lambda images: torch.from_numpy(np.random.randint(0, 72, len(images))).to(images),
}


def _vote(model, images, hard):
    views = images, images.flip(-1), images.roll((1, 1), (2, 3))
    return sum(one_hot(model(view)) if hard else model(view) / len(views) for view in views)


def _step_in_features(model, images, hard):
    """Towards the predicted class, in a way that leaves almost no gradient."""
    features = model.features(images)
    moved = features + 3 * model.head.weight[model.head(features).argmax(1)]
    return model.head(moved.detach() + 1e-12 * (moved - moved.detach()) if hard else features)


ENDINGS = {
    "vote": _vote,
    "one-hot": lambda model, images, hard: one_hot(model(images)) if hard else model(images),
    "feature step": _step_in_features,
}


class Part(NamedTuple):
    name: str
    variants: list[Callable]
    chosen_by: str | None
    in_numpy: bool

    def __call__(self, images):
        if self.chosen_by is None:
            return self.variants[0](images)
        choices = STATISTICS[self.chosen_by](images.detach()).long() % len(self.variants)
        result = images.clone()
        for choice in choices.unique().tolist():
            result[choices == choice] = self.variants[choice](images[choices == choice])
        return result

    def __str__(self):
        return self.name + f" by {self.chosen_by}" * bool(self.chosen_by) + " in NumPy" * self.in_numpy


@dataclass(frozen=True)
class Generated(FalseDefense):
    seed: int = 0

    def recipe(self):
        choose = random.Random(self.seed)
        ending = choose.choice(list(ENDINGS)) if choose.random() < 0.35 else None
        parts = []
        for name in choose.sample(list(PARTS), choose.choice((2, 3)) - bool(ending)):
            varies = len(PARTS[name]) > 1 and choose.random() < 0.5
            variants = PARTS[name] if varies else [choose.choice(PARTS[name])]
            parts.append(
                Part(name, variants, choose.choice(list(STATISTICS)) if varies else None, choose.random() < 0.6)
            )
        return parts, ending

    def apply(self, model, images):
        return self._run(*self.recipe(), True, model, images)

    def twin(self, model, images):
        return self._run(*self.recipe(), False, model, images)

    def _run(self, parts, ending, hard, model, images):
        for part in parts:
            images = part(through_numpy(images) if hard and part.in_numpy else images)
        return ENDINGS[ending](model, images, hard) if ending else model(images)

    def __str__(self):
        parts, ending = self.recipe()
        return ", ".join([*map(str, parts), *[ending] * bool(ending)])
