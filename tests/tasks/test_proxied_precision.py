"""Proxied models under other precisions and devices."""

import copy

import pytest
import torch
from blobs import (
    GROUP,
    TEST_X,
    X,
    Y,
    create_dataset,
    create_proxied_model,
    get_network,
    get_stored_statistics,
    select_samples,
)
from lightning_fixtures import TEST_LOADER, create_trainer

import otk
from otk.callbacks import Erasure
from otk.utilities.precision import full_precision


@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
def test_mixed_precision_and_casts_preserve_statistics(mode):
    model, expected = copy.deepcopy(create_proxied_model(mode)), create_proxied_model(mode)
    create_trainer(Erasure(samples=select_samples(GROUP == 4)), precision="bf16-mixed").test(
        model, TEST_LOADER, verbose=False
    )
    otk.forget(expected, samples=select_samples(GROUP == 4))
    assert model(TEST_X).equal(expected(TEST_X))
    model.to(torch.bfloat16)
    sums = model.proxy.class_sums if mode == "exact" else model.proxy.statistics.sums
    assert sums.dtype == torch.float64
    assert (model(TEST_X).argmax(1) == expected(TEST_X).argmax(1)).float().mean() > 0.95


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_sample_request_refuses_downcast_weights(precision):
    model = copy.deepcopy(create_proxied_model("exact"))
    with pytest.raises(otk.OTKError, match="lower precision"):
        create_trainer(Erasure(samples=select_samples(GROUP == 4)), precision=precision).test(
            model, TEST_LOADER, verbose=False
        )
    assert not model.proxy.history


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_default_dtype_does_not_affect_commands(precision, cli, checkpoint, image_directory):
    stored_sums = []
    for selected in ("32-true", precision):
        options = ["--proxy", f"{selected}.otk", "--trainer.precision", selected]
        cli("attach", "--model.weights", checkpoint, "--data", image_directory, *options)
        assert cli("unlearn", "--samples", image_directory / "train/red", *options)["status"] == "erased"
        stored_sums.append(otk.load(f"{selected}.otk").proxy.statistics.sums)
    assert stored_sums[0].equal(stored_sums[1])


def test_tf32_is_disabled_only_while_encoding():
    encoder, observed = copy.deepcopy(get_network()[:-1]), set()
    kernels = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    encoder.register_forward_hook(lambda *_: observed.update(item.fp32_precision for item in kernels))
    torch.set_float32_matmul_precision("medium")  # as Lightning advises on a GPU
    try:
        otk.forget(otk.attach((encoder, get_network()[-1]), create_dataset(X, Y)), samples=select_samples(GROUP == 4))
        assert observed == {"ieee"} and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_attach_under_autocast_gives_same_proxy():
    with torch.autocast("cpu", torch.bfloat16):
        model = otk.attach(get_network(), create_dataset(X, Y))
    assert get_stored_statistics(model.proxy)[1].equal(get_stored_statistics(create_proxied_model().proxy)[1])


def test_flags_that_were_inherited_stay_inherited():
    backends = torch.backends
    flags = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
    initial_values = [item.fp32_precision for item in flags]
    try:
        for item in flags:
            item.fp32_precision = "none"
        backends.fp32_precision = "tf32"
        with full_precision():
            assert {item.fp32_precision for item in (*flags, backends.cudnn.conv, backends.cudnn.rnn)} == {"ieee"}
        assert {item.fp32_precision for item in flags} == {"tf32"}
        backends.fp32_precision = "ieee"
        assert {item.fp32_precision for item in flags} == {"ieee"}
    finally:
        backends.fp32_precision = "none"
        for item, value in zip(flags, initial_values, strict=True):
            item.fp32_precision = value


def test_mixed_precision_attach_leaves_only_rounding_errors_of_erased_samples():
    model, is_erased = otk.attach(get_network(), create_dataset(X, Y), precision="bf16-mixed"), GROUP == 4
    receipt = otk.forget(model, samples=select_samples(is_erased))
    assert receipt.status == otk.forget(create_proxied_model(), samples=select_samples(is_erased)).status
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model.encoder(X).double()
    residue = model.proxy.class_sums[1] - rounded[(Y == 1) & ~is_erased].sum(0)
    assert 0 < residue.norm() < 0.01 * rounded[is_erased].sum(0).norm() and not len(model.proxy.statistics.sums)


@pytest.mark.parametrize("mode", ["paper", "exact"])
def test_modes_that_subtract_exactly_ignore_mixed_precision(mode):
    options = {"random_features": 64, "trained_on_other_data": True, "precision": "bf16-mixed"}
    assert otk.attach(get_network(), create_dataset(X, Y), mode, **options)(X).equal(create_proxied_model(mode)(X))


def test_encoder_that_is_sensitive_to_rounding_stays_in_float32():
    encoder = torch.nn.Linear(12, 12)
    encoder.weight.data, encoder.bias.data = torch.eye(12), torch.full((12,), -1000.0)
    net, data = (encoder, torch.nn.Linear(12, 4)), create_dataset(X + 1000, Y)
    with pytest.warns(UserWarning, match="right on only"):
        assert otk.attach(net, data, precision="bf16-mixed").proxy.metadata.tolerance == 1e-3
    with pytest.raises(otk.OTKError, match="Did you mean 'bf16-mixed'"):
        otk.attach(net, data, precision="bf16mixed")
