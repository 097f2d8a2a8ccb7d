"""Files that a release wrote open with their recorded outputs, take a further request, and save again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import otk
from otk.callbacks import Attach, Erasure
from otk.data import Digits, Profiles
from otk.proxy.migrations import migrate_format_1, migrate_format_2

FIXTURES = Path(__file__).parents[1] / "fixtures/format_1"
EXPECTED_OUTPUTS = load_file(FIXTURES / "expected_outputs.safetensors")
EXPECTED_RECEIPTS = json.loads((FIXTURES / "expected_receipts.json").read_text())


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)


def load_data(name, spec):
    """Return the data module that the fixture was trained on, and the inputs of its recorded outputs."""
    if name == "language":
        return Profiles(10), EXPECTED_OUTPUTS["language.inputs"]
    data = Digits(superclasses=None if name == "generator" else Path("pairs.csv"))
    data.preprocessing = spec.preprocessing
    return data, next(iter(data.test_dataloader()))[0][: 16 if name == "generator" else None]


def compute_outputs(model, inputs):
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs)


@pytest.mark.parametrize("name", ["classifier", "language", "generator"])
def test_checkpoint_gives_recorded_outputs(name):
    network, spec = otk.NetworkSpec(weights=f"{name}.ckpt").build()
    outputs = compute_outputs(getattr(network.eval(), "model", network), load_data(name, spec)[1])
    torch.testing.assert_close(outputs, EXPECTED_OUTPUTS[f"{name}.ckpt"], atol=1e-3, rtol=1e-3)


def test_checkpoint_recipe_retrains(cli):
    options = ["--model.weights", "classifier.ckpt", "--data", "Digits", "--data.superclasses", "pairs.csv"]
    cli("unlearn", "--method", "Retrain", "--classes", "a", "b", "c", *options)
    assert cli("test", *options[2:], "--model.weights", "unlearned.ckpt")["test/accuracy"] == pytest.approx(
        0.4, abs=0.05
    )


@pytest.mark.parametrize("name", ["knockout", "paper", "exact", "language", "generator"])
def test_proxy_file_opens_takes_a_request_and_saves(name):
    model = otk.load(f"{name}.otk")
    data, inputs = load_data(name, model.spec)
    outputs, expected = compute_outputs(model, inputs), EXPECTED_OUTPUTS[f"{name}.otk"]
    if name == "knockout":  # the logits of an erased group no longer lie on a hyperplane
        assert outputs.argmax(1).equal(expected.argmax(1))
        is_unrouted = (model.features(inputs) == model.encoder(inputs)).all(1)
        outputs, expected = outputs[is_unrouted], expected[is_unrouted]
    elif name in ("language", "generator"):  # the vectors that blocked them are gone, so replaced outputs may differ
        original = EXPECTED_OUTPUTS[f"{name}.ckpt"]
        is_blocked, was_blocked = (
            (values - original).flatten(2 if name == "language" else 1).abs().amax(-1) > 1e-3
            for values in (outputs, expected)
        )
        assert was_blocked.any() and is_blocked[was_blocked].all() and (is_blocked & ~was_blocked).sum() <= 1
        outputs, expected = outputs[~is_blocked], expected[~is_blocked]
    assert len(outputs) > len(inputs) / 3
    torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=1e-3)
    assert model.proxy.history == EXPECTED_RECEIPTS[name]

    class_name = {"language": "password", "generator": "3"}.get(name, "a")
    samples = Subset(data.dataset("train"), data.find_indices([class_name]))
    with otk.editing(f"{name}.otk") as edited:
        receipt = otk.forget(edited, samples=samples)
    assert (receipt.unmatched, receipt.classes_erased) == (0, [class_name])
    reopened = otk.load(f"{name}.otk")
    assert reopened.proxy.history[:-1] == EXPECTED_RECEIPTS[name]
    assert compute_outputs(reopened, inputs).equal(compute_outputs(edited, inputs))
    repeat = otk.forget(reopened, samples=samples)
    assert (repeat.ok, repeat.already_erased) == (receipt.ok, receipt.samples)


@pytest.mark.parametrize("name", ["knockout", "paper", "exact", "language", "generator"])
def test_repeated_class_request_gets_recorded_outcome(name):
    first = next(receipt for receipt in EXPECTED_RECEIPTS[name] if receipt["classes"])
    repeat = otk.forget(otk.load(f"{name}.otk"), first["classes"])
    assert (repeat.status, repeat.ok) == ("unchanged", first["ok"])


def test_migration_keeps_a_failed_check_of_an_attribute():
    tensors = load_file("language.otk")
    entries = json.loads(tensors["otk.json"].numpy().tobytes()) | tensors
    entries["history"][0]["check"]["forgotten"] = 0.25
    label = entries["binding.classes"].index(entries["history"][0]["classes_erased"][0])
    assert migrate_format_2(migrate_format_1(entries))["detectors.blocked_fractions"][label, label] == 0.25


def test_format_1_loses_the_vectors_of_erased_data():
    stored = load_file("generator.otk")
    erased_centroids = stored["codebook.addresses"][stored["retired"]]
    erased_latents = erased_centroids @ stored["codebook.lift"] + stored["codebook.centre"]
    otk.save(model := otk.load("generator.otk"), "new.otk")
    codebook = otk.load("new.otk").proxy.codebook
    distances = torch.cdist(codebook.embed_features(erased_latents).float(), codebook.centroids).square()
    assert len(erased_latents) and distances.min() > model.proxy.squared_radius / 4
    assert torch.allclose(codebook.inverse_projection, codebook.down_projection.pinverse(), atol=1e-4)
    assert not codebook.center.any() and not len(model.proxy.statistics.sums)
    otk.save(otk.load("language.otk"), "new.otk", overwrite=True)
    assert not any(key.startswith(("codebook", "statistics", "class_sums")) for key in load_file("new.otk"))


def test_group_that_format_1_acknowledged_stays_erased():
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 3))
    network.load_state_dict(load_file("group.safetensors"))
    inputs, digits = torch.tensor(load_digits().data / 16).float(), torch.tensor(load_digits().target)
    model = otk.load("group.otk", network)
    assert model(inputs).argmax(1).equal(EXPECTED_OUTPUTS["group.otk"].argmax(1))
    for digit in (1, 4, 5, 8, 3):
        otk.forget(model, samples=TensorDataset(inputs[digits == digit]))
    otk.forget(model, [2])
    assert (model(inputs[digits == 6]).argmax(1) == 0).float().mean() <= 0.01


def test_addition_without_tombstones_requires_a_statement():
    model = otk.load("exact.otk")
    data = load_data("exact", model.spec)[0]
    with pytest.raises(otk.OTKError, match=r"398 samples were erased.*excludes_erased"):
        otk.add(model, data.dataset("train"))
    new_samples = Subset(data.dataset("test"), data.find_indices(["a"], split="test"))
    assert otk.add(model, new_samples, excludes_erased=True) == len(new_samples)


def test_lightning_checkpoint_of_proxied_model_restores_its_erasures():
    network, spec = otk.NetworkSpec(weights="classifier.ckpt").build()
    data, inputs = load_data("classifier", spec)
    model = otk.attach(network, data.dataset("train"), spec=spec, tokens=20)
    model.load_state_dict(torch.load("proxied.ckpt", weights_only=True)["state_dict"])
    assert model(inputs).argmax(1).equal(EXPECTED_OUTPUTS["knockout.otk"].argmax(1))


def test_pending_requests_in_a_checkpoint_are_applied():
    network, spec = otk.NetworkSpec(weights="classifier.ckpt").build()
    erasure, train = Erasure(), load_data("classifier", spec)[0].dataset("train")
    options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = Trainer(max_steps=2, callbacks=[Attach("new.otk", options={"tokens": 20}), erasure], **options)
    module = otk.Classifier(network, otk.Training(lr=0))
    trainer.fit(module, DataLoader(train, 8), ckpt_path="pending_requests.ckpt", weights_only=True)
    assert [(receipt.classes, receipt.matched) for receipt in erasure.receipts] == [(["e"], 136)]
