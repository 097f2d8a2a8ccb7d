"""What test_devices.py runs on an accelerator, real or simulated. Each check compares with the CPU."""

import copy
import sys
from dataclasses import replace

import numpy as np
import purge_cases
import torch
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from simulated_device import DeviceMode, install_device, measure_counts
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import otk
from otk.data import Images, Preprocessing
from otk.data.workers import create_loader
from otk.proxy import codebook_initialization
from otk.proxy.serialization import serialize_proxy

OPTIONS = {"random_features": 64, "trained_on_other_data": True}


def attach_on_device(device, mode, batch_size=128):
    net = copy.deepcopy(get_network()).to(device)
    return otk.attach(net, DataLoader(create_dataset(X, Y), batch_size), mode, **OPTIONS)


def check_requests_on_either_device(device):
    for mode in ("knockout", "paper", "exact"):
        otk.save(attach_on_device(device, mode), "device.otk", overwrite=True)
        models = otk.load("device.otk", get_network()), copy.deepcopy(create_proxied_model(mode)).to(device)
        expected = create_proxied_model(mode)
        receipts = [otk.forget(m, samples=select_samples((Y == 0) | (GROUP == 4))) for m in (*models, expected)]
        assert len({(receipt.removed, receipt.status) for receipt in receipts}) == 1, mode
        for model in models:
            outputs, counts = measure_counts(lambda model=model: model(TEST_X))
            assert not counts["waits"] and serialize_proxy(model.proxy), mode
            assert (outputs.cpu().argmax(1) == expected(TEST_X).argmax(1)).float().mean() > 0.98, mode


def check_fitting(device):
    """Here k-means replaces Ward's method, as it does for large data."""
    limit, codebook_initialization.MAX_WARD_SAMPLES = codebook_initialization.MAX_WARD_SAMPLES, 0
    for mode in ("knockout", "exact"):
        (_, few), (_, many) = (measure_counts(lambda: attach_on_device(device, mode, size)) for size in (240, 20))  # noqa: B023
        assert many["waits"] <= few["waits"] + 1 and few["cpu"] <= 0.1 * few[device.type], (mode, few, many)
    codebook_initialization.MAX_WARD_SAMPLES = limit


def check_generator(device):
    net = otk.Autoencoder(nn.Linear(12, 6), nn.Linear(6, 12), [6])
    models = [otk.attach(copy.deepcopy(net).to(where), create_dataset(X, Y)) for where in ("cpu", device)]
    for model in models:
        otk.forget(model, classes=[0])
    assert torch.isclose(models[0](TEST_X), models[1](TEST_X).cpu(), atol=1e-3).all(1).float().mean() > 0.98


def check_audit(device):
    def run_audit(where, batch_size):
        otk.forget(
            model := copy.deepcopy(create_proxied_model()).to(where), samples=select_samples((Y == 0) | (GROUP == 4))
        )
        train_data, test_data = (DataLoader(TensorDataset(*pair), batch_size) for pair in ((X, Y), (TEST_X, TEST_Y)))
        original, samples = copy.deepcopy(get_network()).to(where), (Y == 0) | (GROUP == 4)
        return otk.audit(original, model, original, train_data=train_data, test_data=test_data, samples=samples)

    (report, few), (_, many) = (measure_counts(lambda: run_audit(device, size)) for size in (240, 16))  # noqa: B023
    assert many["waits"] <= few["waits"] + 10 and few["cpu"] <= 0.1 * few[device.type], (few, many)
    expected = run_audit("cpu", 240).figures["unlearned"]
    for name in ("test_accuracy", "cka_forget", "probe_retain", "whitened_probe_features", "sure_representation"):
        assert abs(report.figures["unlearned"][name] - expected[name]) < 0.03, name


def check_purge(device):
    model = copy.deepcopy(purge_cases.create_model(subjects="user-0")).to(device)
    receipt, counts = measure_counts(lambda: otk.purge(model, purge_cases.TRAIN, 4))
    assert receipt.ok and (model(purge_cases.X[:20]).argmax(1).cpu() == purge_cases.Y[:20]).sum() <= 2
    assert counts["waits"] < 256, counts  # the number of steps


def check_images(device):
    pixels = list(np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), np.uint8))
    dataset = Images(pixels, [0] * 64, ["a"], Preprocessing(8))
    (inputs, _), (expected, _) = (
        next(iter(create_loader(dataset, where, batch_size=64))) for where in (device, torch.device("cpu"))
    )
    assert inputs.device == device and inputs.cpu().equal(expected)
    loader = create_loader(replace(dataset, augment=True), device, batch_size=32, shuffle=True)
    batches, counts = measure_counts(lambda: list(loader))
    assert batches[0][0].device == device and not counts["waits"] and counts["uploaded bytes"] < 64 * 8 * 8, counts


CHECKS = [value for name, value in list(vars().items()) if name.startswith("check_")]

if __name__ == "__main__":
    torch.set_num_threads(1)
    simulated_device = install_device()
    create_proxied_model(), purge_cases.create_model()  # their networks train faster outside the mode
    for check in CHECKS:
        if check.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with DeviceMode():
                check(simulated_device)
            print(check.__name__)
