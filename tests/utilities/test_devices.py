"""Work runs on the model's device, and does not wait for it once per batch."""

import copy
from pathlib import Path

import pytest
import torch
from blobs import GROUP, TEST_X, Y, create_proxied_model, select_samples
from device_checks import CHECKS
from test_distributed import run_python

import otk


def test_checks_pass_on_simulated_device():
    assert run_python(Path(__file__).with_name("device_checks.py")).split() == [check.__name__ for check in CHECKS]


@pytest.mark.gpu
@pytest.mark.parametrize("check", CHECKS)
def test_check_passes_on_gpu(check):
    check(torch.device("cuda", 0))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
@torch.no_grad()
def test_cuda_graph_gives_same_outputs(mode):
    model, inputs = copy.deepcopy(create_proxied_model(mode)).cuda(), torch.zeros_like(TEST_X, device="cuda")
    otk.forget(model, samples=select_samples((Y == 0) | (GROUP == 4)))
    expected = model(TEST_X)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = model(inputs)
    inputs.copy_(TEST_X)
    graph.replay()
    assert torch.allclose(outputs, expected, atol=1e-4)
