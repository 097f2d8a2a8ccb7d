"""Proxied models as torch modules and as LightningModules. test_language_task.py covers language models."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from blobs import GROUP, TEST_X, TEST_Y, WIDTH, X, Y, create_dataset, create_proxied_model, select_samples
from lightning_fixtures import create_trainer
from torch import nn
from torch.utils.data import DataLoader

import otk
from otk.callbacks import Erasure
from otk.io.storage import read_proxy

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
MODES = ["knockout", "paper", "exact"]
each_model = pytest.mark.parametrize("name", [*MODES, "generator"])


def create_model(name):
    if name in MODES:
        return copy.deepcopy(create_proxied_model(name))
    torch.manual_seed(0)
    return otk.attach(otk.Autoencoder(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), (8,)), create_dataset(X, Y))


def create_edited_model(name):
    otk.forget(model := create_model(name), samples=select_samples((Y == 0) | (GROUP == 4)))
    return model


@each_model
@pytest.mark.parametrize("has_request", [False, True])
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_trainer_loop_reports_values_of_direct_call(name, has_request, stage):
    model, loader = (
        create_model(name),
        DataLoader(create_dataset(TEST_X, TEST_Y), len(TEST_X) if stage == "fit" else 100),
    )
    outputs = (create_edited_model(name) if has_request else model)(TEST_X)
    trainer = create_trainer(*[Erasure(samples=select_samples((Y == 0) | (GROUP == 4)))] * has_request)
    results = getattr(trainer, stage)(model, loader)
    torch.testing.assert_close(model(TEST_X), outputs)
    if stage == "predict":
        torch.testing.assert_close(torch.cat(results), outputs, atol=1e-3, rtol=1e-4)
        return
    is_correct = (outputs.argmax(1) == TEST_Y).float()
    expected = {"loss": F.mse_loss(outputs, TEST_X)} if name == "generator" else {"accuracy": is_correct.mean()}
    if name in MODES and stage != "fit" and has_request:
        expected["erased_accuracy"] = is_correct[TEST_Y == 0].mean()
        expected["retained_accuracy"] = is_correct[TEST_Y != 0].mean()
    elif name in MODES and stage != "fit":
        expected["loss"] = F.cross_entropy(outputs, TEST_Y)
    prefix = {"fit": "train", "validate": "val", "test": "test"}[stage]
    expected = {f"{prefix}/{key}": value for key, value in expected.items()}
    torch.testing.assert_close(trainer.callback_metrics, expected, atol=1e-4, rtol=1e-4)


@each_model
def test_torch_export_matches_eager_and_leaves_model_usable(name):
    model = create_edited_model(name)
    expected = model(TEST_X)
    program = torch.export.export(model, (X[:4],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(TEST_X), expected, atol=1e-3, rtol=1e-4)
    assert type(model(TEST_X)) is torch.Tensor and model(TEST_X).equal(expected)
    assert otk.forget(model, samples=select_samples(Y == 2)).classes_erased == ["cat"]


@each_model
def test_compiled_model_matches_eager_and_follows_requests(name):
    torch.compiler.reset()
    model = create_model(name)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    previous = compiled(TEST_X)
    torch.testing.assert_close(previous, model(TEST_X))
    for target, mask in ((model, Y == 0), (compiled, GROUP == 4), (compiled, Y == 2)):
        assert otk.forget(target, samples=select_samples(mask)).removed == mask.sum()
        outputs = compiled(TEST_X)
        torch.testing.assert_close(outputs, model(TEST_X))
        assert not outputs.equal(previous)
        previous = outputs
    otk.save(compiled, "model.otk")
    assert read_proxy("model.otk").history == model.proxy.history and model.erased_classes == [0, 2]


def test_export_accepts_compiled_model():
    model = create_edited_model("knockout")
    otk.export(torch.compile(model, backend="eager"), "model.pt2", X)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(TEST_X), model(TEST_X))


@each_model
def test_proxy_buffers_follow_device_and_keep_dtype(name):
    model = create_edited_model(name)
    assert model.get_submodule("proxy") is model.proxy
    expected = copy.deepcopy(dict(model.proxy.named_buffers()))
    assert torch.float32 in {buffer.dtype for buffer in expected.values()}
    for dtype in (torch.bfloat16, torch.float64):
        torch.testing.assert_close(dict(model.to(dtype).proxy.named_buffers()), expected, atol=0, rtol=0)
    buffers = dict(model.to("meta", torch.float16).proxy.named_buffers())
    assert all(buffers[key].is_meta and buffers[key].dtype == buffer.dtype for key, buffer in expected.items())
    assert model.proxy.sample_index.fingerprints.is_cpu


def test_with_proxy_keeps_device_of_model_without_weights():
    model = otk.attach(
        (nn.Identity(), None), create_dataset(X, Y), "exact", random_features=8, trained_on_other_data=True
    )
    sibling = model.to("meta").with_proxy(model.proxy)
    assert sibling.proxy.tables.weight.is_meta and model.proxy.tables.weight.is_meta


def test_state_dict_keys_equal_released_keys():
    released = torch.load(FIXTURES / "proxied.ckpt", weights_only=True)["state_dict"]
    shutil.copytree(FIXTURES, Path(), dirs_exist_ok=True)
    for mode in ("knockout", "paper"):
        assert list(otk.load(f"{mode}.otk").state_dict()) == list(released)
