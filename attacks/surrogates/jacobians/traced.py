"""The Jacobian of a transformation of large images: a filter, and then a move of each pixel."""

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


@dataclass(frozen=True)
class TracedJacobian(LearnedJacobian):
    """Imitates a deterministic defence as one convolution, followed by a rearrangement of the pixels."""

    sources: Tensor
    """Of shape (inputs per image, height, width): each pixel's flat index in the image, or -1 for padding."""
    weight: Tensor
    bias: Tensor
    padding: Tensor
    """The colour of the pixels that come from nowhere in the image."""

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float, fitting_images: int = 24) -> Self | None:
        """Fits a differentiable imitation of a defence's preprocessing, to attack: a filter, then a move of pixels.

        Stripe patterns show where the defence moves each pixel, and the filter is then fitted by least squares.
        Returns None if the base model's inputs can't be seen, or change their shape.

        Args:
            watched: The defence.
            images: The images to fit the filter on.
            amplitude: Half the standard deviation of the noise that is added to them.
            fitting_images: How many noisy images the defence is shown for the fit.
        """
        traced_sources = _trace_sources(watched, images[0])
        if traced_sources is None:
            return None
        grams = []
        moments = []
        padding_pixels = []
        for index in range(fitting_images):
            image = images[index % len(images)][None]
            # Noise, as neighbouring pixels of a photograph are too alike to tell a filter's weights apart.
            noisy = (image + 2 * amplitude * torch.randn(image.shape).to(image.device)).clamp(0, 1)
            base_inputs = watched.peek(noisy)
            if base_inputs is None or base_inputs[:, 0, 0].shape != traced_sources.shape:
                return None
            patches = F.unfold(_with_border(noisy), KERNEL)[0]
            patches = F.pad(patches, (0, 0, 0, 1), value=1)  # a row of ones, for the bias
            flat_sources = traced_sources.flatten(1).long()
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
        return cls(traced_sources, weight, bias, padding)

    def linearize(self, inputs: Tensor) -> Tensor:
        """Imitates the defence's preprocessing differentiably: it filters the images, and moves their pixels."""
        # The edges are repeated, so that the filter keeps the images' size.
        filtered = F.conv2d(_with_border(inputs), self.weight, self.bias).flatten(2)
        base_inputs = []
        # One turn for each image that the defence makes of one, such as each crop.
        for sources in self.sources:
            # Each output pixel's flat index in the image. At -1 it comes from nowhere, and gets the padding's colour.
            indices = sources.flatten().long().expand(*filtered.shape[:2], -1)
            moved = torch.where(indices < 0, self.padding, filtered.gather(2, indices.clamp(min=0)))
            base_inputs.append(moved.view(len(inputs), -1, *sources.shape))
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


def _trace_sources(watched: Watched, image: Tensor, min_gain_share: float = 0.1) -> Tensor | None:
    """Finds which input pixel each pixel of a defence's preprocessed images comes from, so that attacks can imitate it.

    The defence is shown stripes that spell each pixel's row and column in Gray code, which are then read
    off what it hands the base model. The result holds flat indices, or is None if that fails. It has -1 for padding:
    the pixels that respond to a change of brightness by at most `min_gain_share` of the strongest response.
    """
    height, width = image.shape[1:]
    both = if_comparable(_show_pattern(watched, torch.ones(1), image), _show_pattern(watched, -torch.ones(1), image))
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
            seen = _show_pattern(watched, stripes.view(stripe_shape), image)
            if seen is None or seen.shape != gain.shape:
                return None
            positions = append_gray_bit(positions, (seen - middle) * gain > 0)
        coordinates.append(positions.clamp(max=size - 1))
    rows, columns = coordinates
    is_padding = gain.abs() <= min_gain_share * gain.abs().max()
    return (rows * width + columns).masked_fill(is_padding, -1)


def _show_pattern(watched: Watched, pattern: Tensor, like: Tensor, contrast: float = 0.25) -> Tensor | None:
    """Shows the defence a pattern of -1 and 1 as a grey image, to see where its preprocessing moves each pixel.

    The image has the shape of `like`. Returns the brightness of what the base model gets, of shape (inputs per image,
    height, width), or None if it gets no images.
    """
    image = (0.5 + contrast * pattern.to(like)).expand_as(like)
    base_inputs = watched.peek(image[None])
    if base_inputs is None or base_inputs.dim() != 5:
        return None
    return base_inputs[:, 0].mean(1)
