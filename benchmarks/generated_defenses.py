"""False defences that are generated from a seed, each a chain of two or three parts that hinder attacks.

A seed picks by position from the tables here, so any change in their order or length gives it another defence.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate

from benchmarks.false_defenses import (
    ONE_PIXEL_MOVES,
    FalseDefense,
    blurred,
    jpeg_round_trip,
    one_hot,
    shifted,
    through_numpy,
)
from defenses.base import Model
from defenses.squeeze import median

Transform = Callable[[Tensor], Tensor]


def _straight_through(transform: Transform, images: Tensor) -> Tensor:
    """The value of `transform(images)` with the identity's gradient (BPDA), so that an attack can get through it."""
    return transform(images.detach()) + images - images.detach()


def _cropped(images: Tensor, top: int, left: int, trimmed: int = 4) -> Tensor:
    """A step of the false defences that we test our attacks on: a crop, resized to the images' size.

    It starts at (top, left), and is `trimmed` pixels smaller each way.
    """
    height, width = images.shape[2:]
    crop = images[..., top : top + height - trimmed, left : left + width - trimmed]
    return F.interpolate(crop, (height, width), mode="bilinear")


def _swapped_pairs(images: Tensor, dim: int) -> Tensor:
    """A step of the false defences that we test our attacks on: swaps adjacent rows (`dim` 2) or columns (`dim` 3).

    The picture looks much the same, but a gradient that ignores the swap lands on the wrong pixels.
    """
    swapped_order = torch.arange(images.shape[dim], device=images.device) ^ 1  # 1, 0, 3, 2, ...
    return images.index_select(dim, swapped_order)


def _sharpened(images: Tensor, amount: float) -> Tensor:
    """A step of the false defences that we test our attacks on: adds `amount` times the detail that a blur removes."""
    return (images + amount * (images - blurred(images))).clamp(0, 1)


def _gamma_corrected(images: Tensor, power: float) -> Tensor:
    """A step of the false defences that we test our attacks on: raises the pixels to a `power`.

    The offset keeps the slope at 0 finite.
    """
    return (images.clamp_min(0) + 0.01) ** power


def _quantised(images: Tensor, levels: int) -> Tensor:
    """A step of the false defences that we test our attacks on: rounds pixels to multiples of 1 / `levels`.

    It has the identity's gradient, for attacks to use (BPDA).
    """
    return _straight_through(lambda pixels: (pixels * levels).round() / levels, images)


def _jpeg_compressed(images: Tensor) -> Tensor:
    """A step of the false defences that we test our attacks on: JPEG, with the identity's gradient (BPDA)."""
    return _straight_through(lambda pixels: through_numpy(pixels.clamp(0, 1), jpeg_round_trip), images)


def _mirrored_if_rough(images: Tensor, limit: float) -> Tensor:
    """A step of the false defences that we test our attacks on: mirrors only the images that look rough.

    Those are the ones whose horizontally neighbouring pixels differ by over `limit` on average.
    """
    is_rough = images.diff(dim=3).abs().mean((1, 2, 3), keepdim=True) > limit
    return torch.where(is_rough, images.flip(-1), images)


def _with_noise(images: Tensor, sigma: float) -> Tensor:
    """A step of the false defences that we test our attacks on: fresh Gaussian noise, so that attacks need EOT."""
    return images + sigma * torch.randn_like(images)


# The variants of each kind of transformation. A chain fixes one, or chooses among them by the image or by chance.
TRANSFORMS: dict[str, list[Transform]] = {
    "mirror": [lambda images: images.flip(-1), lambda images: images.flip(-1).roll(1, 3)],
    "roll": [partial(torch.roll, shifts=move, dims=(2, 3)) for move in ONE_PIXEL_MOVES],
    "shift": [partial(shifted, down=2 * down, right=2 * right) for down, right in ONE_PIXEL_MOVES],
    "crop": [partial(_cropped, top=top, left=left) for top in (0, 2, 4) for left in (0, 2, 4)],
    "rotate": [
        partial(rotate, angle=angle, interpolation=InterpolationMode.BILINEAR, fill=0.5)
        for angle in (-12, -8, -4, 4, 8, 12)
    ],
    "swap": [partial(_swapped_pairs, dim=dim) for dim in (2, 3)],
    "blur": [partial(gaussian_blur, kernel_size=size, sigma=0.7) for size in ([3, 3], [1, 3], [3, 1])],
    "sharpen": [partial(_sharpened, amount=amount) for amount in (0.3, 0.6, 1.0)],
    "gamma": [partial(_gamma_corrected, power=power) for power in (0.8, 0.9, 1.2)],
    "median": [median],
    "bits": [partial(_quantised, levels=levels) for levels in (15, 31, 255)],
    "jpeg": [_jpeg_compressed],
    "gate": [partial(_mirrored_if_rough, limit=limit) for limit in (0.04, 0.05, 0.06)],
    "noise": [partial(_with_noise, sigma=sigma) for sigma in (0.01, 0.03)],
}
# Each gives a number for every image, whose whole part picks that image's variant.
SELECTORS: dict[str, Callable[[Tensor], Tensor]] = {
    "brightness": lambda images: 24 * images.mean((1, 2, 3)),
    "contrast": lambda images: 40 * images.std((1, 2, 3)),
    "corner": lambda images: 12 * images[..., :8, :8].mean((1, 2, 3)),
    "chance": lambda images: torch.from_numpy(np.random.randint(0, 72, len(images))).to(images),
}


def _vote(model: Model, images: Tensor, masks_gradients: bool) -> Tensor:
    """Ends a false defence that we test our attacks on with a vote over the images, their mirror and a shift.

    That hides the gradient. Without `masks_gradients` it gives their mean logits, which a hand-made attack follows to
    give ours a figure to match.
    """
    variants = (images, images.flip(-1), images.roll((1, 1), (2, 3)))
    if masks_gradients:
        return sum(one_hot(model(variant)) for variant in variants)
    return sum(model(variant) / len(variants) for variant in variants)


def _one_hot_output(model: Model, images: Tensor, masks_gradients: bool) -> Tensor:
    """Ends a false defence that we test our attacks on with one-hot predictions, which hide the gradient.

    Without `masks_gradients` it gives the plain logits, which a hand-made attack follows to give ours a figure to
    match.
    """
    logits = model(images)
    return one_hot(logits) if masks_gradients else logits


def _step_in_features(model: Model, images: Tensor, masks_gradients: bool) -> Tensor:
    """Ends a false defence that we test our attacks on by moving the features towards the predicted class.

    It also all but cuts the gradient. Without `masks_gradients` it gives the plain logits, which a hand-made attack
    follows to give ours a figure to match.
    """
    features = model.features(images)
    predicted = model.head(features).argmax(1)
    # A class's row of the last layer is the direction that raises its logit.
    moved = features + 3 * model.head.weight[predicted]
    if masks_gradients:
        # The same value, with a gradient that is there but vanishingly small.
        return model.head(moved.detach() + 1e-12 * (moved - moved.detach()))
    return model.head(features)


# The ways in which a chain may end, in place of a plain call of the model.
ENDINGS = {"vote": _vote, "one-hot": _one_hot_output, "feature step": _step_in_features}


class InputTransform(NamedTuple):
    """One part of a generated defence, which transforms the images before the model sees them."""

    name: str
    variants: list[Transform]
    selector: str | None
    """The key in `SELECTORS` of what picks each image's variant. None if there is only one variant."""
    in_numpy: bool
    """Whether the defence first sends the images through NumPy, which cuts the gradient."""

    def __call__(self, images: Tensor) -> Tensor:
        """Applies this preprocessing step of a defence, such as a roll, to each image in one of its `variants`.

        With several, `selector` names what picks one for each image, such as its brightness or chance, to hinder
        attacks.
        """
        if self.selector is None:
            (only_variant,) = self.variants
            return only_variant(images)
        # The selector gives each image a number, whose whole part picks its variant.
        choices = SELECTORS[self.selector](images.detach()).long() % len(self.variants)
        transformed = images.clone()
        for choice in choices.unique().tolist():
            is_chosen = choices == choice
            transformed[is_chosen] = self.variants[choice](images[is_chosen])
        return transformed

    def __str__(self) -> str:
        """This step of a false defence in words, for a benchmark's table, such as "roll by brightness in NumPy".

        There, each image's brightness (the `selector`) picks the roll's direction, and NumPy cuts the gradient.
        """
        words = [self.name]
        if self.selector:
            words.append(f"by {self.selector}")
        if self.in_numpy:
            words.append("in NumPy")
        return " ".join(words)


def _draw_transform(name: str, generator: random.Random) -> InputTransform:
    """Draws one step of a false defence that we test our attacks on, from the transformation `name`, such as "roll".

    A transformation has variants, such as a roll's directions. This draws either a fixed one, or a rule (the selector)
    that picks one for each image. It also draws whether the step goes through NumPy, which cuts the gradient.
    """
    variants = TRANSFORMS[name]
    if len(variants) > 1 and generator.random() < 0.5:
        selector = generator.choice(list(SELECTORS))
    else:
        selector = None
        variants = [generator.choice(variants)]
    return InputTransform(name, variants, selector, in_numpy=generator.random() < 0.6)


@dataclass(frozen=True)
class Generated(FalseDefense):
    """The false defence that `seed` generates: transformations of the input, and perhaps an ending that masks."""

    seed: int = 0

    def draw_parts(self) -> tuple[list[InputTransform], str | None]:
        """Draws the two or three parts of this gradient-masking defence from its seed, so the same on every call.

        Returns its transformations of the input in order, and the name of a last step that masks the output, or None.
        """
        generator = random.Random(self.seed)
        ending = generator.choice(list(ENDINGS)) if generator.random() < 0.35 else None
        part_count = generator.choice((2, 3))
        # The last step, if there is one, counts among the parts.
        names = generator.sample(list(TRANSFORMS), part_count - 1 if ending else part_count)
        return [_draw_transform(name, generator) for name in names], ending

    def apply(self, model: Model, images: Tensor) -> Tensor:
        """Classifies with this randomly generated defence, which masks gradients, to test our attacks on."""
        return self._classify(model, images, masks_gradients=True)

    def twin(self, model: Model, images: Tensor) -> Tensor:
        """This false defence's logits with nothing that masks gradients, for a hand-made attack to follow.

        That attack shows how many images can be broken, which our automatic attacks should match.
        """
        return self._classify(model, images, masks_gradients=False)

    def _classify(self, model: Model, images: Tensor, masks_gradients: bool) -> Tensor:
        """Runs a false defence that we test our attacks on: its preprocessing, then the model or an ending like a vote.

        With `masks_gradients`, it is the defence as deployed: some steps go through NumPy, and the ending hides the
        logits. Without, it is a differentiable form, which a hand-made attack follows to give ours a figure to match.
        """
        transforms, ending = self.draw_parts()
        for transform in transforms:
            if masks_gradients and transform.in_numpy:
                images = through_numpy(images)
            images = transform(images)
        return ENDINGS[ending](model, images, masks_gradients) if ending else model(images)

    def __str__(self) -> str:
        """This false defence's steps in words, for a benchmark's table, such as "blur in NumPy, vote"."""
        transforms, ending = self.draw_parts()
        descriptions = [str(transform) for transform in transforms]
        if ending:
            descriptions.append(ending)
        return ", ".join(descriptions)
