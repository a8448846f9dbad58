"""The way back at one image, where each value of a view depends on a few neighbouring pixels. It takes 270 probes."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from attacks.surrogates.jacobians.dense_map import NEGLIGIBLE, SIGNIFICANCE, hadamard, without_jumps

# Pixels this far apart share a probe, so a value's sources must fit in a window of this side.
WINDOW = 7
MAX_SOURCES = 32

Views = Callable[[Tensor], Tensor | None]
"""Images -> what the base model receives, of shape (views, images, ...)."""


def learn(views_of: Views, image: Tensor, amplitude: float) -> list[Tensor] | None:
    """For each view, a sparse matrix with a row for each of its values.

    Stripes tell where each value's window lies. Patterns that repeat from window to window give its weights.
    """
    channels, height, width = image.shape
    centre = image.clamp(amplitude, 1 - amplitude)
    groups = _groups(channels, height, width).to(image.device)
    codes = hadamard(max(128, channels * WINDOW**2 + 32)).to(image.device)[:, 1:]
    signs = (2 * torch.randint(2, image.shape) - 1).to(image)
    stripes = _stripes(height, width).to(image)[:, None].expand(-1, channels, -1, -1)
    moves = torch.cat([torch.zeros_like(image)[None], stripes, codes[:, groups] * signs])
    views = views_of(centre + amplitude * moves)
    if views is None or views.dim() != 5:
        return None
    changes = (views[:, 1:] - views[:, :1]).nan_to_num() / amplitude
    matrices = []
    for change in changes:
        rows, columns = _centres(change[: len(stripes)].sum(1), height, width)
        weights = codes.T @ without_jumps(change[len(stripes) :].flatten(1)[None])[0] / len(codes)
        sources = _sources(rows.flatten(), columns.flatten(), image.shape).repeat(1, change.shape[1])
        matrices.append(_matrix(weights, sources, signs.flatten()))
    return matrices


def _matrix(weights: Tensor, sources: Tensor, signs: Tensor) -> Tensor:
    """`weights` has a row for each group of pixels, and then spare rows, which moved none and so show the noise."""
    weights, noise = weights[: len(sources)].T, weights[len(sources) :].square().mean(0).sqrt()[:, None]
    sizes, groups = weights.abs().topk(min(MAX_SOURCES, len(sources)))
    rows, ranks = (sizes > torch.maximum(SIGNIFICANCE * noise, NEGLIGIBLE * sizes[:, :1])).nonzero().unbind(1)
    groups = groups[rows, ranks]
    columns = sources[groups, rows]
    values = weights[rows, groups] * signs[columns]
    shape = (len(weights), len(signs))
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, check_invariants=False).coalesce()


def _sources(rows: Tensor, columns: Tensor, shape: torch.Size) -> Tensor:
    """For each group and each pixel of a view: the place in the image of the group's member nearest to its centre."""
    channels, height, width = shape

    def members(centres: Tensor, size: int) -> Tensor:
        first = (centres - WINDOW // 2).clamp(0, max(0, size - WINDOW))
        return (first + (torch.arange(WINDOW, device=centres.device)[:, None] - first) % WINDOW).clamp(max=size - 1)

    planes = height * width * torch.arange(channels, device=rows.device).view(-1, 1, 1, 1)
    return (planes + width * members(rows, height)[:, None] + members(columns, width)).flatten(0, 2)


def _centres(responses: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """Reads each pixel's row and column. In Gray code, a stripe that a blur has washed out costs one pixel at most."""
    places = []
    for bits in (responses > 0).long().split([_bits(height), _bits(width)]):
        place = torch.zeros_like(responses[0], dtype=torch.long)
        for bit in bits:
            place = 2 * place + ((place & 1) ^ bit)
        places.append(place)
    return places[0], places[1]


@cache
def _stripes(height: int, width: int) -> Tensor:
    def code(size: int) -> Tensor:
        gray = torch.arange(size) ^ (torch.arange(size) >> 1)
        return 2.0 * ((gray >> torch.arange(_bits(size)).flip(0)[:, None]) & 1) - 1

    return torch.cat([code(height)[:, :, None].expand(-1, -1, width), code(width)[:, None].expand(-1, height, -1)])


@cache
def _groups(channels: int, height: int, width: int) -> Tensor:
    rows = torch.arange(height) % WINDOW
    columns = torch.arange(width) % WINDOW
    return WINDOW**2 * torch.arange(channels).view(-1, 1, 1) + WINDOW * rows[:, None] + columns


def _bits(size: int) -> int:
    return (size - 1).bit_length()
