"""Learns the sparse Jacobian at one image, where each value of a base input depends on a few neighbouring pixels.

It takes about 270 probes for an RGB image of any size, because pixels that lie a whole window apart form a *group*,
which shares its probes. Stripes tell where each value's window lies, and so which member of each group it depends on.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from attacks.surrogates.jacobians.probes import (
    append_gray_bit,
    gray_code_stripes,
    hadamard,
    noise_floor,
    random_signs,
    zero_branch_jumps,
)

WINDOW = 7
"""Pixels this far apart share a probe, so the pixels that one value depends on must fit in a square of this side."""


def learn_local_matrices(
    peek: Callable[[Tensor], Tensor | None],
    image: Tensor,
    amplitude: float,
    spare_codes: int = 32,
    min_codes: int = 128,
) -> list[Tensor]:
    """Estimates the sparse Jacobian of a defence's preprocessing at `image` by finite differences, for BPDA.

    Each output must depend only on nearby pixels, so that distant pixels can share a move (probe), and about 270 moves
    do for an RGB image of any size. Returns a matrix for each preprocessed image that the base model gets for this one,
    such as each crop, or none if it gets no images.

    Args:
        peek: Gives the preprocessed images for a batch, of shape (inputs per image, images, channels, height, width).
        image: One image, without a batch dimension.
        amplitude: How far a probe moves each pixel.
        spare_codes: Each group of pixels that move together follows one column (code) of a Hadamard matrix. At least
            about this many further columns move no pixel, and so measure the noise.
        min_codes: The smallest size of that matrix, each row of which is one move.
    """
    channels, height, width = image.shape
    centre = image.clamp(amplitude, 1 - amplitude)
    # Pixels that lie a multiple of WINDOW apart form a group, and share their moves.
    groups = _pixel_groups(channels, height, width).to(image.device)
    # Column g says which way each probe moves group g. The first column is constant, and so of no use.
    codes = hadamard(max(min_codes, channels * WINDOW**2 + spare_codes)).to(image.device)[:, 1:]
    # Each pixel's moves also get a random sign of its own, which `_sparse_matrix` undoes.
    signs = random_signs(image.shape, like=image)
    # Stripes spell each pixel's position, which shows where it ends up if the defence shifts or flips the image.
    stripes = _stripe_images(height, width).to(image)[:, None].expand(-1, channels, -1, -1)
    no_move = torch.zeros_like(image)[None]
    moves = torch.cat([no_move, stripes, codes[:, groups] * signs])
    base_inputs = peek(centre + amplitude * moves)
    if base_inputs is None or base_inputs.dim() != 5:
        return []
    changes = (base_inputs[:, 1:] - base_inputs[:, :1]).nan_to_num() / amplitude
    matrices = []
    for change in changes:
        by_stripes = change[: len(stripes)].sum(1)
        # A move that made the defence switch to another transformation gives a jump and no slope, so it is zeroed.
        by_codes = zero_branch_jumps(change[len(stripes) :].flatten(1)[None])[0]
        # Where in the image each output pixel comes from.
        rows, columns = _window_centres(by_stripes, height, width)
        # The codes are orthogonal, so this product is the least-squares slope of each output value for each group.
        group_weights = codes.T @ by_codes / len(codes)
        output_channels = change.shape[1]
        # Of each group, an output value can depend only on the pixel that is nearest to where it comes from.
        sources = _nearest_members(rows.flatten(), columns.flatten(), image.shape).repeat(1, output_channels)
        matrices.append(_sparse_matrix(group_weights, sources, signs.flatten()))
    return matrices


def _sparse_matrix(group_weights: Tensor, sources: Tensor, signs: Tensor, max_sources: int = 32) -> Tensor:
    """Assembles a sparse Jacobian, of shape (output values, pixels), from finite differences on groups of pixels.

    The pixels of a group were moved together, but lie so far apart that an output depends on only one of them. Slopes
    within the measurement's noise are dropped.

    Args:
        group_weights: How each output value responds to each group of pixels, of shape (groups + spare, output
            values). The spare rows moved no pixel, and so show the noise.
        sources: Which pixel of each group an output value depends on, of shape (groups, output values).
        signs: The random sign by which each pixel's probes were multiplied.
        max_sources: The most entries in a row.
    """
    group_count = len(sources)
    weights = group_weights[:group_count].T
    noise = group_weights[group_count:].square().mean(0).sqrt()[:, None]
    sizes, strongest_groups = weights.abs().topk(min(max_sources, group_count))
    is_significant = sizes > noise_floor(noise, largest=sizes[:, :1])
    rows, ranks = is_significant.nonzero().unbind(1)
    groups = strongest_groups[rows, ranks]
    columns = sources[groups, rows]
    values = weights[rows, groups] * signs[columns]
    shape = (len(weights), len(signs))
    return torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, check_invariants=False).coalesce()


def _nearest_members(rows: Tensor, columns: Tensor, shape: torch.Size) -> Tensor:
    """For each group of pixels and each output pixel: the flat index of the group's one pixel in that output's window.

    A group's pixels lie WINDOW apart, and are moved together to save finite differences. This tells which of them
    caused an output's change, and so which column of the Jacobian gets the slope.

    Args:
        rows: The image row on which each output pixel's window is centred.
        columns: The image column on which it is centred.
        shape: The image's channels, height and width.
    """
    channels, height, width = shape
    channel_offsets = height * width * torch.arange(channels, device=rows.device).view(-1, 1, 1, 1)
    row_offsets = width * _window_positions(rows, height)[:, None]
    return (channel_offsets + row_offsets + _window_positions(columns, width)).flatten(0, 2)


def _window_positions(centres: Tensor, size: int) -> Tensor:
    """The WINDOW positions around each of `centres`, on an axis of `size` pixels, sorted by their remainder.

    The result has the shape (WINDOW, centres), and its row r holds the position that equals r modulo WINDOW. Pixels
    with the same remainder share a finite difference, so this tells which of them is the one near an output.
    """
    first = (centres - WINDOW // 2).clamp(0, max(0, size - WINDOW))
    remainders = torch.arange(WINDOW, device=centres.device)[:, None]
    return (first + (remainders - first) % WINDOW).clamp(max=size - 1)


def _window_centres(responses: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The image row and column from which each pixel of a defence's preprocessed image comes, as after a shift or flip.

    `responses` are the output's changes under stripe patterns that spell each position in Gray code, so their signs are
    the bits. This tells where the entries of a sparse Jacobian lie.
    """
    bits = (responses > 0).long()
    # The stripes for the row come first, one for each bit that the largest row index needs.
    row_bits, column_bits = bits.split([(height - 1).bit_length(), (width - 1).bit_length()])
    return _decode_gray_code(row_bits), _decode_gray_code(column_bits)


def _decode_gray_code(bits: Tensor) -> Tensor:
    """The integers that `bits` spell in Gray code along their first dimension, the highest bit first.

    They say where a defence's preprocessing took each output pixel from. It was shown one striped image for each bit,
    bright at the positions that have that bit set.
    """
    positions = bits.new_zeros(bits.shape[1:])
    for bit in bits:
        positions = append_gray_bit(positions, bit)
    return positions


@cache
def _stripe_images(height: int, width: int) -> Tensor:
    """Stripes of -1 and 1, of shape (bits, height, width), that spell each pixel's row, then column, in Gray code.

    Passed through a defence's preprocessing, they show where each output pixel came from.
    """
    horizontal = gray_code_stripes(height)[:, :, None].expand(-1, -1, width)
    vertical = gray_code_stripes(width)[:, None].expand(-1, height, -1)
    return torch.cat([horizontal, vertical])


@cache
def _pixel_groups(channels: int, height: int, width: int) -> Tensor:
    """Numbers each pixel by its group: those of one channel whose rows and columns agree modulo WINDOW.

    No output of a small filter depends on two of a group, so one finite difference can measure them all at once.
    """
    rows = torch.arange(height) % WINDOW
    columns = torch.arange(width) % WINDOW
    return WINDOW**2 * torch.arange(channels).view(-1, 1, 1) + WINDOW * rows[:, None] + columns
