"""Loader workers keep the loader's settings, start once per operation, and do not change any result."""

import gc
import multiprocessing
import sys
from multiprocessing.process import BaseProcess

import pytest
import torch
from blobs import TEST_X, X, Y, create_dataset, get_network
from torch.utils.data import DataLoader, default_collate, get_worker_info

import otk
from otk.data import ImageFolder
from otk.data.loader import BatchReader
from otk.unlearn import methods


@pytest.fixture
def started_processes(monkeypatch):
    """The processes that the test starts. The cycle collector is off, so it cannot be what stops them."""
    processes, start = [], BaseProcess.start
    monkeypatch.setattr(BaseProcess, "start", lambda process: (processes.append(process), start(process))[1])
    gc.disable()
    yield processes
    gc.enable()


@pytest.mark.parametrize(
    ("method", "expected_count"),
    [
        (methods.Amnesiac(epochs=2), 1),
        (methods.BadTeacher(epochs=2), 1),
        (methods.BoundaryShrink(epochs=2, mean=(0.0,), std=(1.0,)), 1),
        (methods.Finetune(epochs=3), 1),
        (methods.Fisher(samples=4), 1),
        (methods.Lipschitz(copies=2), 1),
        (methods.NegGrad(epochs=2), 1),
        (methods.NegGradPlus(epochs=3, batch_size=50), 2),  # reads the retain and forget sets concurrently
        (methods.POURD(epochs=2), 1),
        (methods.SalUn(epochs=2), 1),
        (methods.SCRUB(), 1),
        (methods.SSD(alpha=2), 1),
        (methods.UNSIR(noise_steps=2), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_method_starts_workers_once_and_gives_same_weights(method, expected_count, started_processes):
    expected = method(get_network(), create_dataset(X, Y), [2]).model(TEST_X)
    loader = DataLoader(create_dataset(X, Y), 128, num_workers=1, multiprocessing_context="forkserver")
    assert method(get_network(), loader, [2]).model(TEST_X).equal(expected)
    assert len(started_processes) == expected_count
    assert not any(process.is_alive() for process in started_processes)


def test_extra_inputs_keep_their_targets():
    job = methods.Job(get_network(), create_dataset(X, Y), [2], None, {})
    mixed = job.create_epoch(torch.tensor([5, 9]), 4).append_samples(TEST_X[:2], torch.tensor([2, 3]))
    (inputs, targets), (last_inputs, _) = mixed.read_batches([[3, 1, 0], [2]])
    assert inputs.equal(torch.stack([TEST_X[1], X[9], X[5]])) and targets.tolist() == [3, Y[9], Y[5]]
    assert last_inputs.equal(TEST_X[:1])


def test_attach_starts_workers_once(started_processes):
    model = otk.attach(get_network(), DataLoader(create_dataset(X, Y), 64, num_workers=2))
    assert model.proxy.sample_index.counts.tolist() == Y.bincount().tolist()
    assert [process.is_alive() for process in started_processes] == [False, False]


def test_audit_starts_workers_once_per_dataset(started_processes):
    train_data, test_data = (DataLoader(create_dataset(inputs, Y), 64, num_workers=1) for inputs in (X, TEST_X))
    otk.audit(
        get_network(),
        get_network(),
        train_data=train_data,
        test_data=test_data,
        classes=[2],
        retrain=lambda *_: get_network(),
    )
    assert [process.is_alive() for process in started_processes] == [False, False]


def test_fit_and_retraining_start_workers_once_per_loader(cli, image_directory, started_processes):
    options = ["--model.network", "small_cnn", "--model.image_size", 8, "--trainer.max_epochs", 3]
    cli("fit", *options, "--data", image_directory, "--data.num_workers", 1)
    assert len(started_processes) == 2  # training and validation
    original, data = otk.Classifier(otk.NetworkSpec(weights="model.ckpt")), ImageFolder(image_directory, num_workers=1)
    data.preprocessing = original.spec.preprocessing
    methods.Retrain()(original, data.create_loader(data.dataset("train")), [0])
    assert len(started_processes) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs the fork start method")
def test_loader_settings_reach_workers():
    def collate_samples(samples):  # cannot be pickled, so it needs the loader's multiprocessing_context
        inputs, labels = default_collate(samples)
        return inputs + get_worker_info().dataset.offset, labels

    def initialize_worker(_):
        get_worker_info().dataset.offset = 1

    settings = {"collate_fn": collate_samples, "worker_init_fn": initialize_worker, "prefetch_factor": 5, "timeout": 60}
    settings |= {"num_workers": 2, "multiprocessing_context": multiprocessing.get_context("fork")}
    batches = BatchReader(DataLoader(create_dataset(X, Y), 7, shuffle=True, in_order=False, **settings))
    assert torch.cat([inputs for inputs, _ in batches]).equal(X + 1)
    subset = batches.create_subset_loader([3, 4])
    assert {name: getattr(subset, name) for name in settings} == settings and subset.in_order


def test_interleaved_and_abandoned_passes_read_their_own_samples():
    batches = BatchReader(DataLoader(create_dataset(X, Y), 100, num_workers=1))
    next(iter(batches))
    for (first, _), (second, _), expected in zip(batches, batches, X.split(100), strict=True):
        assert first.equal(expected) and second.equal(expected)
