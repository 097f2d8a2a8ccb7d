"""The selection of codebook tokens."""

import torch

from otk.unlearn.selection import is_causal


def test_causal_token_requires_usage_ratio_above_delta():
    erased, remaining = torch.tensor([4.0, 3.0, 3.0, 0.0]), torch.tensor([10.0, 20.0, 0.0, 0.0])
    assert is_causal(erased, remaining, 10, 100, delta=1.5).tolist() == [True, False, True, False]
