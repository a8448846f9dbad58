"""The backward pass through Jacobians that are given as matrices, one of which is chosen for each image."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Transpose:
    """The transpose of a dense or sparse `matrix`, in the form that multiplies fastest.

    `embedding_bag` multiplies by a sparse matrix several times as fast as a COO tensor does, and CSR is in beta.
    """

    def __init__(self, matrix: Tensor) -> None:
        """Stores the transpose of a Jacobian `matrix`, by which BPDA's backward pass multiplies at every step.

        A sparse one is kept as columns, values and row starts for `embedding_bag`, which is faster than a COO product.
        """
        self._row_starts: Tensor | None = None
        self.weights = matrix.T
        """The dense transpose, or the non-zero entries of a sparse one."""
        if matrix.is_sparse:
            transposed = matrix.T.coalesce()
            rows, self._columns = transposed.indices()
            self.weights = transposed.values()
            self._row_starts = torch.searchsorted(rows, torch.arange(len(transposed), device=rows.device))

    def __matmul__(self, columns: Tensor) -> Tensor:
        """Carries gradients, one in each column, back through a defence's preprocessing: Jacobian.T @ `columns`."""
        if self._row_starts is None:  # the matrix is dense
            return self.weights @ columns
        # A sparse product in CSR form: each row sums the rows of `columns` that its entries pick, times those entries.
        return F.embedding_bag(self._columns, columns, self._row_starts, mode="sum", per_sample_weights=self.weights)


def through_matrices(images: Tensor, chosen: Tensor, transposes: list[Transpose], input_size: int) -> Tensor:
    """Zeros of shape (inputs per image, images, input_size), whose gradient reaches `images` through chosen Jacobians.

    Adding them to a defence's preprocessed images (the base inputs) gives BPDA, with no product in the forward pass.

    Args:
        images: Where the gradient goes.
        chosen: An index into `transposes` for each base input of each image, of shape (inputs per image, images).
        transposes: The transposed Jacobians.
        input_size: The number of values in one base input.
    """
    zeros: Tensor = _ThroughMatrices.apply(images, chosen, transposes, input_size)
    return zeros


class _ThroughMatrices(torch.autograd.Function):
    """The autograd function behind `through_matrices`."""

    @staticmethod
    def forward(context: Any, images: Tensor, chosen: Tensor, transposes: list[Transpose], input_size: int) -> Tensor:
        """Returns zeros to add to a defence's preprocessed images, which gives them this backward pass, for BPDA.

        A defence may make several inputs, of `input_size` values each, from one image. `chosen[input, image]` says
        which of `transposes`, the transposed Jacobians of that preprocessing, carries that input's gradient back.
        """
        context.chosen = chosen
        context.transposes = transposes
        context.shape = images.shape
        return images.new_zeros(*chosen.shape, input_size)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        """BPDA's backward pass: multiplies each preprocessed image's gradient by its transposed Jacobian.

        A defence may make several inputs from one image, such as crops, and their results are summed. `chosen[input,
        image]` is the index of each one's Jacobian in `transposes`.
        """
        total = gradients.new_zeros(context.shape).flatten(1)
        for matrix_index in context.chosen.unique().tolist():
            input_indices, image_indices = (context.chosen == matrix_index).nonzero().unbind(1)
            columns = gradients[input_indices, image_indices].T.contiguous()
            total.index_add_(0, image_indices, (context.transposes[matrix_index] @ columns).T)
        return total.view(context.shape), None, None, None
