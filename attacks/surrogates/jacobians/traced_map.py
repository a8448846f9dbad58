"""The way back through a random transformation, or one of large images: a filter, then a move of each pixel."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attacks.watched import Watched

KERNEL = 5
RANDOM_DRAWS = 96
FITTING_IMAGES = 24
CONTRAST = 0.25


@dataclass(frozen=True)
class TracedMap:
    sources: Tensor
    """Of shape (draws, views, height, width): each pixel's place in the input, or -1 for padding."""
    weight: Tensor
    bias: Tensor
    padding: Tensor

    def __call__(self, images: Tensor) -> Tensor:
        """Views of shape (views, images, ...). Each image gets one of the traced draws, at random."""
        filtered = F.conv2d(_with_border(images), self.weight, self.bias).flatten(2)
        views = []
        for sources in self.sources[torch.randint(len(self.sources), (len(images),))].unbind(1):
            places = sources.flatten(1)[:, None].long().expand(-1, filtered.shape[1], -1)
            moved = torch.where(places < 0, self.padding, filtered.gather(2, places.clamp(min=0)))
            views.append(moved.view(len(images), -1, *sources.shape[1:]))
        return torch.stack(views)

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float) -> "TracedMap | None":
        """One filter serves all views and draws. It is fitted by least squares."""
        traces = _trace_draws(watched, images[0])
        if not traces:
            return None
        seeds = list(traces)
        grams = []
        moments = []
        paddings = []
        for index in range(FITTING_IMAGES):
            seed = seeds[index % len(seeds)]
            image = images[index % len(images)][None]
            # Noise, as neighbouring pixels of a photograph are too alike to tell a filter's weights apart.
            noisy = (image + 2 * amplitude * torch.randn(image.shape).to(image.device)).clamp(0, 1)
            with watched.seeded(seed):
                views = watched.peek(noisy)
            if views is None or views[:, 0, 0].shape != traces[seed].shape:
                return None
            patches = F.pad(F.unfold(_with_border(noisy), KERNEL)[0], (0, 0, 0, 1), value=1)
            for view, places in zip(views[:, 0].flatten(2), traces[seed].flatten(1).long(), strict=True):
                inputs = patches[:, places[places >= 0]].double()
                grams.append(inputs @ inputs.T)
                moments.append(inputs @ view[:, places >= 0].T.double())
                paddings.append(view[:, places < 0])
        gram = torch.stack(grams).sum(0)
        ridge = 1e-7 * gram.diagonal().mean().clamp_min(1e-9) * torch.eye(len(gram), device=gram.device)
        solution = torch.linalg.solve(gram + ridge, torch.stack(moments).sum(0)).float().T
        weight = solution[:, :-1].reshape(len(solution), -1, KERNEL, KERNEL)
        padding = torch.cat(paddings, 1)
        return cls(
            torch.stack(list(traces.values())), weight, solution[:, -1], padding.mean(1, keepdim=True).nan_to_num()
        )


def _with_border(images: Tensor) -> Tensor:
    return F.pad(images, [KERNEL // 2] * 4, mode="replicate")


def _trace_draws(watched: Watched, image: Tensor) -> dict[int, Tensor]:
    """By seed. A draw with another size or number of views than the first is left out."""
    traces: dict[int, Tensor] = {}
    for seed in range(RANDOM_DRAWS if watched.randomized else 1):
        trace = _trace(watched, image, seed)
        if trace is not None and trace.shape == next(iter(traces.values()), trace).shape:
            traces[seed] = trace
    return traces


def _trace(watched: Watched, image: Tensor, seed: int) -> Tensor | None:
    """Shows the defence stripes that spell each pixel's row and column in Gray code, and reads them in its views.

    In Gray code, a stripe that a blur has washed out costs one pixel's error at most.
    """
    height, width = image.shape[1:]

    def respond(pattern: Tensor) -> Tensor | None:
        with watched.seeded(seed):
            views = watched.peek((0.5 + CONTRAST * pattern.to(image)).expand_as(image)[None])
        return None if views is None or views.dim() != 5 else views[:, 0].mean(1)

    bright = respond(torch.ones(1))
    dark = respond(-torch.ones(1))
    if bright is None or dark is None or bright.shape != dark.shape:
        return None
    middle = (bright + dark) / 2
    gain = bright - dark
    coordinates = []
    for size, shape in ((height, (-1, 1)), (width, (1, -1))):
        code = torch.arange(size) ^ (torch.arange(size) >> 1)
        place = torch.zeros_like(gain, dtype=torch.int32)
        for bit in reversed(range((size - 1).bit_length())):
            seen = respond((2 * ((code >> bit) & 1) - 1).view(shape))
            if seen is None or seen.shape != gain.shape:
                return None
            place = 2 * place + ((place & 1) ^ ((seen - middle) * gain > 0))
        coordinates.append(place.clamp(max=size - 1))
    return (coordinates[0] * width + coordinates[1]).masked_fill(gain.abs() <= 0.1 * gain.abs().max(), -1)
