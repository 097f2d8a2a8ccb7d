"""The commands, with a LightningModule and a LightningDataModule that know nothing of OTK."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

SOURCE = """
import torch
from lightning import LightningDataModule, LightningModule
from torch import nn
from torch.utils.data import DataLoader

print("imported")


class Module(LightningModule):
    def __init__(self, width: int, activation: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters(ignore="activation")
        self.layers = nn.Sequential(nn.Linear(4, width), activation or nn.ReLU(), nn.Linear(width, 3))

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch["x"]), batch["y"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Data(LightningDataModule):
    def __init__(self, count: int = 90):
        super().__init__()
        print("constructed")
        noise = torch.randn(2 * count, 4, generator=torch.Generator().manual_seed(0))
        self.items = [{"x": row + 5 * torch.eye(4)[i % 3], "y": i % 3, "id": i} for i, row in enumerate(noise)]
        self.count = count

    def train_dataloader(self):
        return DataLoader(self.items[: self.count], 30, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.items[self.count :], 90)
"""
CLASSES = ["--model", "own.Module", "--data", "own.Data"]


@pytest.fixture(autouse=True)
def _write_module(monkeypatch):
    Path("own.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", [*sys.path])
    importlib.invalidate_caches()
    yield
    sys.modules.pop("own", None)


def test_every_command_takes_class_paths(cli):
    cli("fit", *CLASSES, "--model.width", 8, "--trainer.logger", "false", "--out", "a.ckpt")
    assert cli("test", *CLASSES, "--ckpt_path", "a.ckpt")["test/accuracy"] > 0.95
    assert cli("attach", *CLASSES, "--ckpt_path", "a.ckpt")["samples"] == 90
    assert "never run" in cli("unlearn", "--classes", 2, code=2)
    assert cli("unlearn", *CLASSES[:2], "--classes", 2)["ok"]
    assert {row["class"] for row in cli("predict", *CLASSES, "--proxy", "model.otk")} == {"0", "1"}
    audit = cli("audit", *CLASSES, "--retrain")
    assert audit["models"]["reference"]["figures"]["forget_accuracy"]["value"] == 0
    cli("export", *CLASSES[:2], "--out", "a.pt2")
    assert torch.export.load("a.pt2").module()(torch.eye(4)[:2] * 5).argmax(1).tolist() == [0, 1]

    cli("unlearn", *CLASSES, "--ckpt_path", "a.ckpt", "--method", "Finetune", "--ids", 3, 4, "--out", "b.ckpt")
    before, after = (sys.modules["own"].Module.load_from_checkpoint(path) for path in ("a.ckpt", "b.ckpt"))
    assert after.hparams.width == 8 and not after.layers[0].weight.equal(before.layers[0].weight)


def test_yaml_may_name_further_classes_but_a_proxy_file_may_not(cli):
    model = "model:\n  class_path: own.Module\n  init_args: {width: 5, activation: {class_path: torch.nn.Tanh}}\n"
    Path("model.yaml").write_text(model, encoding="utf-16")
    Path("data.yaml").write_text("data: {class_path: own.Data, init_args: {count: 60}}")
    configs = ["--config", "model.yaml", "--config", "data.yaml"]
    cli("fit", *configs, "--trainer.logger", "false", "--out", "a.ckpt")
    assert cli("attach", *configs, "--ckpt_path", "a.ckpt")["samples"] == 60
    assert "never run" in cli("unlearn", *CLASSES[:2], "--classes", 2, code=2)
    assert cli("unlearn", *configs[:2], "--classes", 2)["ok"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--model", "own.Missing"], "Cannot import"),
        (["--model", "resnet18"], "class path"),
        (["--model", "own.Module"], "width"),
        (["--model", "own.Module", "--model.width", 4, "--training.lr", 1], "own optimizer"),
    ],
)
def test_bad_model_is_refused(cli, args, message):
    assert message in cli("fit", *args, *CLASSES[2:], code=2)
