"""CKA against its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from metric_cases import (
    ORIGINAL,
    UNLEARNED,
    N,
)

from otk import metrics


def compute_gram_cka(x, y, unbiased):
    """Compute CKA from n×n kernels, as in its definition."""

    def compute_hsic(a, b):
        n = len(a)
        if not unbiased:
            centering = np.eye(n) - 1 / n
            return np.trace(a @ centering @ b @ centering)
        a, b = a - np.diag(np.diag(a)), b - np.diag(np.diag(b))
        return np.trace(a @ b) + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * (a @ b).sum() / (n - 2)

    k, l = (matrix.double().numpy() @ matrix.double().numpy().T for matrix in (x, y))  # noqa: E741
    return compute_hsic(k, l) / np.sqrt(compute_hsic(k, k) * compute_hsic(l, l))


@given(st.integers(8, 60), st.integers(1, 70), st.integers(1, 9), st.booleans())
def test_cka_matches_its_definition(n, first, second, unbiased):
    x, y = torch.randn(n, first), torch.randn(n, second)
    assert float(metrics.cka(x, y, unbiased)) == pytest.approx(compute_gram_cka(x, y, unbiased), abs=1e-9)


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(("scale", "offset"), [(1, 2.0**40), (2.0**400, 0), (2.0**-400, 0)])
def test_cka_is_invariant_to_extreme_offset_and_scale(unbiased, scale, offset):
    x, y = (ORIGINAL[:200] * 64).round().double(), UNLEARNED[:200]
    assert float(metrics.cka(x * scale + offset, y, unbiased)) == pytest.approx(
        compute_gram_cka(x, y, unbiased), abs=1e-9
    )


def test_cka_state_size_is_constant():
    metric, sizes = metrics.CKA(), set()
    for rows in torch.arange(N).split(100):
        batch = metric(ORIGINAL[rows], UNLEARNED[rows])
        sizes.add(sum(tensor.numel() for state in metric.metric_state.values() for tensor in state))
    assert len(sizes) == 1
    assert float(batch) == pytest.approx(float(metrics.cka(ORIGINAL[rows], UNLEARNED[rows])))
    assert float(metric.compute()) == pytest.approx(float(metrics.cka(ORIGINAL, UNLEARNED)))
