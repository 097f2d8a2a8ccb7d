"""`tune` searches the omitted settings of a method's grid."""

from copy import deepcopy
from dataclasses import dataclass, replace

import pytest
import torch
from blobs import TEST_X, TEST_Y, create_dataset, get_network
from method_helpers import DATA

from otk.unlearn import methods


def test_tune_selects_best_setting_and_skips_divergent_ones():
    @dataclass(frozen=True)
    class LowerBias(methods.Method):
        offset: float = 0.0
        access, grid = ("weights",), {"offset": (0.0, torch.inf, 100.0, -100.0)}

        def edit(self, job):
            job.head.bias.data[job.classes] -= self.offset

    assert methods.tune(LowerBias(), get_network(), DATA, create_dataset(TEST_X, TEST_Y), ["bee"]) == LowerBias(100.0)


@dataclass(frozen=True)
class ScaledLowerBias(methods.Method):
    offset: float = 0.0
    scale: float = 0.0

    access, grid = ("weights",), {"offset": (0.0, 100.0), "scale": (0.0, 1.0)}

    def edit(self, job):
        job.head.bias.data[job.classes] -= self.offset * self.scale


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (ScaledLowerBias(), ScaledLowerBias(100, 1)),
        (ScaledLowerBias(offset=50), ScaledLowerBias(50, 1)),
        (ScaledLowerBias(50), ScaledLowerBias(50, 1)),
        (ScaledLowerBias(offset=0.0), ScaledLowerBias(0, 0)),
        (ScaledLowerBias(1, 2), ScaledLowerBias(1, 2)),
        (replace(ScaledLowerBias(), offset=50), ScaledLowerBias(50, 1)),
        (replace(ScaledLowerBias(offset=0.0), subsample=0.5), ScaledLowerBias(0, 0, subsample=0.5)),
        (replace(deepcopy(ScaledLowerBias()), subsample=0.5), ScaledLowerBias(100, 1, subsample=0.5)),
    ],
)
def test_tune_searches_only_omitted_settings(method, expected):
    network, samples = torch.nn.Linear(3, 3), torch.utils.data.TensorDataset(torch.eye(3), torch.arange(3))
    network.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    tuned = methods.tune(method, network, samples, samples, [0])
    assert tuned == expected and tuned.get_search_grid() == method.get_search_grid()
