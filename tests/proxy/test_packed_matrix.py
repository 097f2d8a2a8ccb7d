"""The packed symmetric matrix against a dense one."""

import pytest
import torch

from otk.proxy.packed_matrix import PackedSymmetricMatrix


@pytest.mark.parametrize("size", [5, 384, 900])
def test_packed_matrix_matches_dense_matrix(size):
    first, second = torch.randn(2, 7, size).double()
    dense = first.T @ first - second.T @ second
    packed = PackedSymmetricMatrix.from_dense(first.T @ first).add_gram(second, -1)
    assert torch.allclose(packed.to_dense(), dense) and torch.allclose(packed.multiply_rows(first), first @ dense)
