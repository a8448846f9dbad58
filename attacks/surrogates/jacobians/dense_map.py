"""The way back through a transformation of small images, as one matrix for each view."""

import torch
from torch import Tensor

from attacks.watched import Watched

MAX_INPUTS = 3900
# Entries within this many deviations of the noise, or below this share of the largest, are set to zero.
SIGNIFICANCE = 3.5
NEGLIGIBLE = 0.002
SPARE_COLUMNS = 64
BATCH = 128
MAX_SPARSE = 0.03
MAX_SUPPORT = 90
# The share of the squared slopes that lies in each value's largest one.
ONE_SOURCE = 0.9
# A probe that changes a view this many times as much as most do has crossed a branch.
JUMP = 2.0


class DenseMap:
    def __init__(self, matrices: list[Tensor], shape: torch.Size) -> None:
        """Each matrix has a row for each value of its view. Most maps are local, and far quicker kept sparse."""
        self._matrices = [
            each.to_sparse() if each.count_nonzero() < MAX_SPARSE * each.numel() else each for each in matrices
        ]
        self._shape = shape

    def __call__(self, images: Tensor) -> Tensor:
        """Views of shape (views, images, ...), right up to a constant."""
        columns = images.flatten(1).T.contiguous()
        return torch.stack([(matrix @ columns).T for matrix in self._matrices]).view(-1, len(images), *self._shape)

    @property
    def matrices(self) -> list[Tensor]:
        return self._matrices

    def support(self) -> "DenseMap | None":
        """The map with a 1 for each input that a value depends on.

        None where that is too many to tell apart, or where each value has one source and so nothing to choose from.
        """
        squares = [matrix.to_dense().square() for matrix in self._matrices]
        if sum(each.amax(1).sum() for each in squares) > ONE_SOURCE * sum(each.sum() for each in squares):
            return None
        ones = [(each != 0).float() for each in squares]
        return DenseMap(ones, self._shape) if all(each.sum(1).mean() <= MAX_SUPPORT for each in ones) else None

    @classmethod
    def learn(cls, watched: Watched, images: Tensor, amplitude: float) -> "DenseMap | None":
        """Least squares on pairs x ± d. The d are rows of a Hadamard matrix, which makes that one product."""
        inputs = images[0].numel()
        patterns = hadamard(max(512, inputs + SPARE_COLUMNS)).to(images.device)
        signs = (2 * torch.randint(2, (len(patterns),)) - 1).to(images.device)
        patterns = patterns[:, torch.randperm(len(patterns))] * signs
        used = patterns[:, : inputs + SPARE_COLUMNS]
        centres = images.clamp(amplitude, 1 - amplitude)
        total: Tensor | None = None
        for rows in torch.arange(len(patterns), device=images.device).split(BATCH):
            # At random: images taken in turn would line up with the patterns, and leave false entries.
            centre = centres[torch.randint(len(images), (len(rows),))]
            moves = amplitude * used[rows, :inputs].view(-1, *images.shape[1:])
            above, below = paired_views(watched, centre + moves, centre - moves)
            if above is None or below is None or above.shape != below.shape:
                return None
            change = (above - below).flatten(2).nan_to_num() / (2 * amplitude * len(patterns))
            change = without_jumps(change) if len(images) == 1 else change
            if total is None:
                total = change.new_zeros(len(change), used.shape[1], change.shape[2])
                shape = above.shape[2:]
            if len(change) != len(total):
                return None
            for matrix, view in zip(total, change, strict=True):
                matrix.addmm_(used[rows].T, view)
        assert total is not None
        # The spare columns moved no pixel, so what they seem to explain is noise.
        matrices = total[:, :inputs]
        noise = total[:, inputs:].square().mean(1, keepdim=True).sqrt()
        for matrix, level in zip(matrices, noise, strict=True):
            size = matrix.abs()
            matrix.masked_fill_(size <= torch.maximum(SIGNIFICANCE * level, NEGLIGIBLE * size.amax(0)), 0)
        return cls([matrix.T for matrix in matrices], shape)


def paired_views(watched: Watched, first: Tensor, second: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The views of two batches, under the same draw."""
    with watched.one_draw():
        return watched.peek(first), watched.peek(second)


def without_jumps(changes: Tensor) -> Tensor:
    """Zeroes the probes, of shape (views, probes, values), that took their image into another branch of the defence."""
    lengths: Tensor = changes.norm(dim=2, keepdim=True)
    return changes * (lengths <= JUMP * lengths.quantile(0.25, 1, keepdim=True))


def hadamard(at_least: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < at_least:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix
