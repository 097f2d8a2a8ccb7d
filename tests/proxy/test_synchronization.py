"""No hot path synchronizes with a GPU once per batch. A tensor subclass detects that without a GPU."""

import pytest
import torch
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from metric_cases import METRIC_CASES, N, update_metric
from torch import nn
from torch.utils.data import DataLoader

import otk
from otk.unlearn.audit.extraction import extract

SYNCHRONIZING_OPERATIONS = {
    "cpu",
    "numpy",
    "tolist",
    "item",
    "__bool__",
    "__int__",
    "__float__",
    "nonzero",
    "unique",
    "bincount",
}


class FakeCudaTensor(torch.Tensor):
    """Counts the calls that would synchronize with a GPU."""

    synchronization_count = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        name = function.__name__
        masked = name == "__getitem__" and isinstance(args[1], cls) and args[1].dtype == torch.bool
        cls.synchronization_count += name in SYNCHRONIZING_OPERATIONS or masked
        result = super().__torch_function__(function, types, args, kwargs)
        return torch.Tensor.as_subclass(result, torch.Tensor) if name == "cpu" else result


class ToFakeCuda(nn.Module):
    def forward(self, inputs):
        return inputs.as_subclass(FakeCudaTensor)


def count_synchronizations(operation):
    FakeCudaTensor.synchronization_count = 0
    operation()
    return FakeCudaTensor.synchronization_count


def test_counter_detects_synchronization():
    assert (
        count_synchronizations(
            lambda: (
                bool(ToFakeCuda()(X).sum()),
                ToFakeCuda()(X)[ToFakeCuda()(Y) == 0],
                ToFakeCuda()(X).cpu().sum().item(),
            )
        )
        == 3
    )


@pytest.mark.parametrize("operation", ["attach", "request", "extract"])
def test_synchronization_count_is_independent_of_batch_count(operation):
    net = nn.Sequential(ToFakeCuda(), *get_network()[:-1]), get_network()[-1]
    model = otk.attach(net, create_dataset(X, Y))
    run = {
        "attach": lambda data: otk.attach(net, data),
        "request": lambda data: otk.forget(model, samples=data, dry_run=True),
        "extract": lambda data: extract(net, data, create_dataset(TEST_X, TEST_Y)),
    }[operation]
    large_batch_count, small_batch_count = (
        count_synchronizations(lambda size=size: run(DataLoader(create_dataset(X[10:], Y[10:]), size)))
        for size in (120, 8)
    )
    assert large_batch_count > 0 and small_batch_count <= large_batch_count + 1


@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
def test_inference_never_synchronizes(mode):
    otk.forget(model := create_proxied_model(mode), samples=select_samples((Y == 0) | (GROUP == 4)))
    assert count_synchronizations(lambda: model(ToFakeCuda()(TEST_X))) == 0


@pytest.mark.parametrize("name", METRIC_CASES)
def test_metric_update_never_synchronizes(name):
    metric_type, _, columns = METRIC_CASES[name]
    metric, columns = metric_type(), [ToFakeCuda()(column) for column in columns]
    assert (
        count_synchronizations(lambda: [update_metric(metric, columns, batch) for batch in torch.arange(N).split(1000)])
        == 0
    )
