"""A map's transpose, in the form that multiplies fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Transpose:
    """`embedding_bag` multiplies by a sparse matrix several times as fast as a COO tensor does, and CSR is in beta."""

    def __init__(self, matrix: Tensor) -> None:
        self._offsets: Tensor | None = None
        self.weights = matrix.T
        if matrix.is_sparse:
            transposed = matrix.T.coalesce()
            (rows, self._columns) = transposed.indices()
            self.weights = transposed.values()
            self._offsets = torch.searchsorted(rows, torch.arange(len(transposed), device=rows.device))

    def __matmul__(self, columns: Tensor) -> Tensor:
        if self._offsets is None:
            return self.weights @ columns
        return F.embedding_bag(self._columns, columns, self._offsets, mode="sum", per_sample_weights=self.weights)
