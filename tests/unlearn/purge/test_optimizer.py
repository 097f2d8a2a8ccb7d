"""Grouping and batching do not change the purge's steps."""

import copy

import pytest
import torch
from torch import nn

from otk.unlearn.purge import optimizer


@pytest.mark.parametrize("shape", [(6, 20, 3, 3), (300, 900), (257, 40)])
def test_each_block_approaches_its_polar_factor(shape):
    tensors = [torch.randn(shape) * scale for scale in (1, 100)]
    tensors = [
        tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor for tensor in tensors
    ]
    for tensor, result in zip(tensors, optimizer.orthogonalize_matrices(tensors), strict=True):
        left, _, right = torch.linalg.svd(tensor.flatten(1)[: 100 if shape[0] == 300 else None], full_matrices=False)
        block = result.flatten(1)[: len(left)]
        assert torch.cosine_similarity(block.flatten(), (left @ right).flatten(), 0) > 0.97
        assert 0.6 < torch.linalg.svdvals(block).min() < torch.linalg.svdvals(block).max() < 1.25


@pytest.mark.parametrize("has_anchors", [False, True])
def test_group_size_does_not_change_the_weights(has_anchors, monkeypatch):
    initial, inputs, results = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))), torch.randn(32, 8), []
    anchors = {name: weight.detach() / 2 for name, weight in initial[:3].named_parameters() if has_anchors}
    for group_size in (1, 2**30):
        monkeypatch.setattr(optimizer, "_MAX_CPU_GROUP_SIZE", group_size)
        network = copy.deepcopy(initial)
        rotation = optimizer.RotationOptimizer(network, optimizer.RotationPlan(10, 0.2, ["3.weight"], anchors))
        for _ in range(10):
            rotation.zero_grad()
            (network(inputs) - inputs).square().mean().backward()
            rotation.step()
        results.append((len(rotation.groups), nn.utils.parameters_to_vector(network.parameters())))
    assert results[0][0] == 8 > results[1][0] and torch.allclose(results[0][1], results[1][1], atol=1e-4)
