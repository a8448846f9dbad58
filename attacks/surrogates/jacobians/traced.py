"""The Jacobian of a random transformation, or of one on large images: a filter, and then a move of each pixel."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.surrogates.jacobians.interface import LearnedJacobian
from attacks.surrogates.jacobians.probes import append_gray_bit, gray_code_stripes, if_comparable
from attacks.watched import Watched

KERNEL = 5
"""The side of the filter."""
RANDOM_DRAWS = 96
"""How many of a random defence's draws are traced."""


@dataclass(frozen=True)
class TracedJacobian(LearnedJacobian):
    """Imitates a defence as one convolution, followed by one of the rearrangements of pixels that it was seen to make.

    Unlike the other Jacobians, it gives the base inputs' values too, so it can stand in for the transformation.
    """

    sources: Tensor
    """Of shape (draws, inputs per image, height, width): each pixel's flat index in the image, or -1 for padding."""
    weight: Tensor
    bias: Tensor
    padding: Tensor
    """The colour of the pixels that come from nowhere in the image."""

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float, fitting_images: int = 24) -> Self | None:
        """Fits a differentiable imitation of a defence's preprocessing, to attack: a filter, then a move of pixels.

        Stripe patterns show where the defence moves each pixel under each random seed. One filter for all seeds is then
        fitted by least squares. Returns None if the base model's inputs can't be seen, or change shape under one seed.

        Args:
            watched: The defence.
            images: The images to fit the filter on.
            amplitude: Half the standard deviation of the noise that is added to them.
            fitting_images: How many noisy images the defence is shown for the fit.
        """
        # For each seed: the flat index in the image of each preprocessed pixel, or -1 where that is padding.
        sources_by_seed = _trace_draws(watched, images[0])
        if not sources_by_seed:
            return None
        seeds = list(sources_by_seed)
        grams = []
        moments = []
        padding_pixels = []
        for index in range(fitting_images):
            seed = seeds[index % len(seeds)]
            image = images[index % len(images)][None]
            # Noise, as neighbouring pixels of a photograph are too alike to tell a filter's weights apart.
            noisy = (image + 2 * amplitude * torch.randn(image.shape).to(image.device)).clamp(0, 1)
            with watched.seeded(seed):
                base_inputs = watched.peek(noisy)
            if base_inputs is None or base_inputs[:, 0, 0].shape != sources_by_seed[seed].shape:
                return None
            patches = F.unfold(_with_border(noisy), KERNEL)[0]
            patches = F.pad(patches, (0, 0, 0, 1), value=1)  # a row of ones, for the bias
            flat_sources = sources_by_seed[seed].flatten(1).long()
            # The normal equations: each output pixel is regressed on the patch around the pixel that it came from.
            for pixels, sources in zip(base_inputs[:, 0].flatten(2), flat_sources, strict=True):
                is_padding = sources < 0
                regressors = patches[:, sources[~is_padding]].double()
                grams.append(regressors @ regressors.T)
                moments.append(regressors @ pixels[:, ~is_padding].T.double())
                padding_pixels.append(pixels[:, is_padding])
        weight, bias = _solve_filter(torch.stack(grams).sum(0), torch.stack(moments).sum(0))
        # The mean colour of the padding, or 0 if there is none.
        padding = torch.cat(padding_pixels, 1).mean(1, keepdim=True).nan_to_num()
        return cls(torch.stack(list(sources_by_seed.values())), weight, bias, padding)

    def linearize(self, inputs: Tensor) -> Tensor:
        """Imitates the defence's preprocessing differentiably, so that an attack gets gradients through it.

        It filters the images, and moves each one's pixels in one of the ways that the defence was seen to, chosen at
        random.
        """
        # The edges are repeated, so that the filter keeps the images' size.
        filtered = F.conv2d(_with_border(inputs), self.weight, self.bias).flatten(2)
        draws = torch.randint(len(self.sources), (len(inputs),))
        base_inputs = []
        # One turn for each image that the defence makes of one, such as each crop.
        for sources in self.sources[draws].unbind(1):
            # Each output pixel's flat index in the image. At -1 it comes from nowhere, and gets the padding's colour.
            indices = sources.flatten(1)[:, None].long().expand(-1, filtered.shape[1], -1)
            moved = torch.where(indices < 0, self.padding, filtered.gather(2, indices.clamp(min=0)))
            base_inputs.append(moved.view(len(inputs), -1, *sources.shape[1:]))
        return torch.stack(base_inputs)


def _solve_filter(gram: Tensor, moment: Tensor, ridge_share: float = 1e-7) -> tuple[Tensor, Tensor]:
    """Solves the normal equations `gram @ x = moment`, with a little ridge, for a convolution's weight and bias.

    That is the least-squares filter with which attacks imitate a defence's preprocessing.
    """
    ridge = ridge_share * gram.diagonal().mean().clamp_min(1e-9) * torch.eye(len(gram), device=gram.device)
    solution = torch.linalg.solve(gram + ridge, moment).float().T
    weight = solution[:, :-1].reshape(len(solution), -1, KERNEL, KERNEL)
    return weight, solution[:, -1]


def _with_border(images: Tensor) -> Tensor:
    """Repeats the images' edges, so that filtering with a kernel of side KERNEL keeps their size."""
    return F.pad(images, [KERNEL // 2] * 4, mode="replicate")


def _trace_draws(watched: Watched, image: Tensor) -> dict[int, Tensor]:
    """For each of many seeds, where in the image each pixel of a defence's preprocessed images comes from.

    An attack replays these moves to imitate a random shift or resize. `watched` is the defence, with a view of what it
    hands the base model. A seed is left out if its pixels can't be traced, or it gives another size or number of images
    than the first.
    """
    sources_by_seed: dict[int, Tensor] = {}
    for seed in range(RANDOM_DRAWS if watched.randomized else 1):
        sources = _trace_sources(watched, image, seed)
        if sources is not None and all(sources.shape == known.shape for known in sources_by_seed.values()):
            sources_by_seed[seed] = sources
    return sources_by_seed


def _trace_sources(watched: Watched, image: Tensor, seed: int, min_gain_share: float = 0.1) -> Tensor | None:
    """Finds which input pixel each pixel of a defence's preprocessed images comes from, so that attacks can imitate it.

    The defence, under `seed`, is shown stripes that spell each pixel's row and column in Gray code, which are then read
    off what it hands the base model. The result holds flat indices, or is None if that fails. It has -1 for padding:
    the pixels that respond to a change of brightness by at most `min_gain_share` of the strongest response.
    """
    height, width = image.shape[1:]
    both = if_comparable(
        _show_pattern(watched, torch.ones(1), image, seed), _show_pattern(watched, -torch.ones(1), image, seed)
    )
    if both is None:
        return None
    # Under a stripe, a pixel reads as 1 if it is on the bright image's side of the middle. Multiplying by the gain
    # keeps that true for a defence that inverts colours.
    bright, dark = both
    middle = (bright + dark) / 2
    gain = bright - dark
    coordinates = []
    for size, stripe_shape in ((height, (-1, 1)), (width, (1, -1))):
        positions = torch.zeros_like(gain, dtype=torch.int32)
        for stripes in gray_code_stripes(size):
            seen = _show_pattern(watched, stripes.view(stripe_shape), image, seed)
            if seen is None or seen.shape != gain.shape:
                return None
            positions = append_gray_bit(positions, (seen - middle) * gain > 0)
        coordinates.append(positions.clamp(max=size - 1))
    rows, columns = coordinates
    is_padding = gain.abs() <= min_gain_share * gain.abs().max()
    return (rows * width + columns).masked_fill(is_padding, -1)


def _show_pattern(watched: Watched, pattern: Tensor, like: Tensor, seed: int, contrast: float = 0.25) -> Tensor | None:
    """Shows the defence a pattern of -1 and 1 as a grey image, to see where its preprocessing moves each pixel.

    The image has the shape of `like`. Returns the brightness of what the base model gets, of shape (inputs per image,
    height, width), or None if it gets no images.
    """
    image = (0.5 + contrast * pattern.to(like)).expand_as(like)
    with watched.seeded(seed):
        base_inputs = watched.peek(image[None])
    if base_inputs is None or base_inputs.dim() != 5:
        return None
    return base_inputs[:, 0].mean(1)
