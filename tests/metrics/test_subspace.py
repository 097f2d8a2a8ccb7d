"""The subspace residuals on features with a known residual."""

import pytest
import torch
from metric_cases import (
    ATTACK_COLUMNS,
    ORIGINAL,
    N,
)

from otk import metrics


def test_residual_along_retraining_shift_lowers_only_parallel_cka():
    direction = torch.eye(8)[0]
    reference = ORIGINAL + 5 * direction
    residuals = metrics.subspace_residuals(
        ORIGINAL, reference + 3 * torch.randn(N, 1) * direction, reference, *ATTACK_COLUMNS
    )
    assert residuals["cka_parallel"] < 0.3 and float(residuals["cka_orthogonal"]) == pytest.approx(1)
    assert residuals["cka_parallel_ratio"] < 1 < residuals["cka_orthogonal_ratio"]
    assert residuals["attack_gap_orthogonal"] <= 0.01
