import pytest
import torch

from attacks.surrogates.jacobians.transpose import Transpose


@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_a_sparse_transpose_multiplies_as_the_dense_one_does_though_rows_are_empty(density):
    matrix = torch.randn(7, 30) * (torch.rand(7, 30) < density)
    columns = torch.randn(7, 3)
    torch.testing.assert_close(Transpose(matrix.to_sparse()) @ columns, matrix.T @ columns)
