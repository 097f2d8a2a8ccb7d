"""Every command in a shipped recipe runs for one step, on synthetic images and without downloads."""

import json
import re
import shlex
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import otk
from otk import data
from otk.cli import main
from otk.unlearn.audit.classification_report import ClassificationFormatter
from otk.unlearn.methods import Job, Method

RECIPES = {file.name: file.read_text() for file in files("otk.configs").iterdir() if file.name.endswith(".yaml")}
NON_IMAGE_CLASSIFIER_RECIPES = {
    "exact_text.yaml",
    "language.yaml",
    "vqvae.yaml",
    "vqgan.yaml",
}  # tested with their tasks
SEQUENCE_CLASSES = yaml.safe_load(RECIPES["cifar100_sequence.yaml"])["scenarios"][0]["classes"]
CLASSES = ["airplane", "truck", "ship", "n01443537", "rocket", *SEQUENCE_CLASSES[:2]]
SMALL_NETWORK = ["--model.network", "small_cnn", "--model.options", '{"width": 2}', "--model.image_size", 8]
ONE_STEP = ["--model.pretrained", "false", "--trainer.max_steps", 1]


def parametrize_commands(subcommand):
    commands = [
        shlex.split(command.replace("DIRECTORY", "."))
        for name, text in sorted(RECIPES.items())
        for command in re.findall(rf"#   otk ({subcommand} .*)", text)
        if name not in NON_IMAGE_CLASSIFIER_RECIPES
    ]
    assert commands
    return pytest.mark.parametrize("command", commands, ids=" ".join)


def list_samples(self, split):
    rng = np.random.default_rng(len(split))
    return [(rng.integers(0, 255, (8, 8, 3), np.uint8), name) for name in CLASSES * 2]


@pytest.fixture(autouse=True)
def _use_synthetic_data(monkeypatch):
    for dataset_type in (data.CIFAR10, data.Pets, data.TinyImageNet, data.ImageFolder):
        monkeypatch.setattr(dataset_type, "list_samples", list_samples)
    digit_samples = [(np.full((8, 8, 3), index, np.uint8), "037"[index % 3]) for index in range(12)]
    monkeypatch.setattr(data.Digits, "list_samples", lambda self, split: digit_samples)


def save_checkpoint(path, spec):
    torch.save({"state_dict": spec.build()[0].state_dict(), "otk": {"spec": spec.to_dict()}}, path)


@parametrize_commands("fit")
def test_fit_command_runs(cli, command):
    assert cli(*command, *ONE_STEP, "--model.image_size", 64 if "vit_tiny" in command else 16)["train/loss"] > 0


@parametrize_commands("attach")
def test_attach_command_runs(cli, command):
    torch.save(otk.NetworkSpec("small_cnn", classes=CLASSES).build()[0].state_dict(), "model.ckpt")
    options = ["--model.network", "small_cnn", "--model.weights", "model.ckpt", "--trained_on_other_data"]
    assert cli(*command, *options, "--tokens", 2)["mode"] == command[2]


@parametrize_commands("benchmark")
def test_benchmark_command_runs(cli, command, capsys, monkeypatch):
    """The recipe's network runs one forward pass. The runner gets a small one, and one seed, epoch and grid point."""
    with pytest.raises(SystemExit):
        main([*command, "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    network, options, size = (config["model"][key] for key in ("network", "options", "image_size"))
    net = otk.NetworkSpec(network, options=options, classes=CLASSES, image_size=size).build()[0]
    assert net(torch.zeros(2, 3, size or 32, size or 32)).shape == (2, len(CLASSES))

    train_network, get_search_grid = Job.train_network, Method.get_search_grid
    monkeypatch.setattr(
        Job,
        "train_network",
        lambda job, optimizer, epochs, **kwargs: train_network(job, optimizer, epochs[:1], **kwargs),
    )
    monkeypatch.setattr(
        Method, "get_search_grid", lambda method: {name: values[:1] for name, values in get_search_grid(method).items()}
    )
    monkeypatch.setattr(ClassificationFormatter, "_render_html", lambda *_: "")  # its plots take seconds
    save_checkpoint("backbone.ckpt", otk.NetworkSpec("small_cnn", options={"width": 2}, classes=["a", "b"]))
    overrides, (scenario,) = [*ONE_STEP, *SMALL_NETWORK, "--seeds", "[0]"], config["scenarios"]
    if scenario.get("sequential"):
        scenario |= {"draw": 2} if "draw" in scenario else {"classes": scenario["classes"][:2]}
        overrides += ["--scenarios", json.dumps([scenario])]
    results = cli(*command, *overrides)

    methods = [method if isinstance(method, str) else method["class_path"] for method in config["methods"] or []]
    assert [result["method"] for result in results if result["access"]] == [*config["modes"], *methods]
    assert [result for result in results if "error" in result or not 0 <= result["forget_accuracy"] <= 1] == []
    assert Path("benchmark/benchmark.html").exists()


def test_backbone_initializes_all_layers_except_head(checkpoint):
    source_net = otk.NetworkSpec(weights=checkpoint).build()[0]
    spec = otk.NetworkSpec("small_cnn", options={"width": 4}, classes=list("abcde"), backbone=str(checkpoint))
    net, inputs = spec.build()[0].eval(), torch.randn(2, 3, 8, 8)
    assert net[:-1](inputs).equal(source_net.eval()[:-1](inputs)) and net(inputs).shape == (2, 5)


def test_training_stops_early_when_validation_loss_plateaus(cli):
    options = ["--model.network", "small_cnn", "--model.image_size", 8, "--training.schedule", "constant"]
    cli("fit", *options, "--training.patience", 2, "--training.lr", 0.05, "--trainer.max_epochs", 50, "--out", "m.ckpt")
    assert 2 <= torch.load("m.ckpt", weights_only=True)["epoch"] < 49
