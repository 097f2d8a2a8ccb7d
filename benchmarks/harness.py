"""Shared by the benchmarks: their directories, the command line, and models that are trained once."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

import otk
from otk.data import ImageFolder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {"resnet": ["reference"], "cnn": ["reference", "small_cnn"], "vit": ["reference", "vit_tiny"]}


@dataclass(frozen=True)
class Harness:
    """`data_directory` holds cifar10/, cifar100/, orl/ and tofu/. `work_directory` caches models between runs."""

    data_directory: Path
    work_directory: Path
    parts: Sequence[str] = ()

    @classmethod
    def from_arguments(cls, description: str | None) -> Self:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument(
            "data_directory", type=Path, help="the directory that holds cifar10/, cifar100/, orl/ and tofu/"
        )
        parser.add_argument("work_directory", type=Path, help="where models are kept between runs")
        parser.add_argument("parts", nargs="*", help="run only these parts")
        arguments = parser.parse_args()
        harness = cls(arguments.data_directory, arguments.work_directory, tuple(arguments.parts))
        harness.work_directory.mkdir(parents=True, exist_ok=True)
        return harness

    def run_parts(self, *parts: Callable[[Self], None]) -> None:
        for part in parts:
            if part.__name__ in self.parts or not self.parts:
                print(f"\n## {part.__name__}\n", flush=True)
                part(self)

    def get_data_options(self, dataset: str) -> list[Any]:
        if dataset == "cifar20":
            return [
                "--data",
                self.data_directory / "cifar100",
                "--data.superclasses",
                self.data_directory / "cifar100/superclasses.csv",
            ]
        return ["--data", self.data_directory / dataset]

    def get_checkpoint(
        self, dataset: str, network: str = "resnet", excluded_classes: Sequence[str] = (), seed: int = 0
    ) -> Path:
        """Return the checkpoint of an original or, with `excluded_classes`, of a reference. Train it if missing."""
        path = self.work_directory / f"{dataset}-{network}-{'+'.join(excluded_classes) or 'all'}-{seed}.ckpt"
        if not path.exists():
            recipes = [argument for recipe in RECIPES[network] for argument in ("--config", recipe)]
            options = ["--data.exclude", *excluded_classes, "--seed_everything", seed, "--trainer.logger", "false"]
            run_command("fit", *recipes, *self.get_data_options(dataset), *options, "--out", path)
        return path

    def get_proxy_file(self, dataset: str, network: str = "resnet", recipe: str | None = None) -> Path:
        """Return a proxy file that has erased nothing. Copy it before editing."""
        path = self.work_directory / f"{dataset}-{network}-{recipe or 'knockout'}.otk"
        if not path.exists():
            options = ["--model.weights", self.get_checkpoint(dataset, network), "--proxy", path]
            run_command("attach", *(["--config", recipe] if recipe else []), *self.get_data_options(dataset), *options)
        return path

    def create_datamodule(self, dataset: str, spec: Any) -> ImageFolder:
        """Return a data set, prepared for a built network."""
        superclass_file = self.data_directory / "cifar100/superclasses.csv" if dataset == "cifar20" else None
        data = ImageFolder(self.data_directory / dataset.replace("20", "100"), superclasses=superclass_file)
        data.preprocessing = spec.preprocessing
        return data

    def get_features(self, checkpoint: Path) -> otk.Features:
        """Return a model's features, taken in bfloat16, the precision that it was trained in."""
        path = checkpoint.with_suffix(".npz")
        if not path.exists():
            model = otk.Classifier(otk.NetworkSpec(weights=checkpoint))
            data = self.create_datamodule(checkpoint.name.split("-")[0], model.spec)
            with torch.autocast("cpu", torch.bfloat16):
                otk.extract(model, data.dataset("train"), data.dataset("test")).save(path)
        return otk.Features.load(path)


def apply_proxy_to_features(model: otk.ProxiedModel, original: otk.Features) -> otk.Features:
    """Return the proxied model's features and logits, from the cached features of its encoder."""
    with torch.no_grad():
        parts = [model.compute_outputs(model.proxy, rows) for rows in original.features.split(512)]
    features, logits = map(torch.cat, zip(*parts, strict=True))
    return replace(original, features=features, logits=model.proxy.mask_logits(logits))


def run_command(*args: Any) -> Any:
    """Run a command as a user would, and return its JSON."""
    process = subprocess.run(
        [sys.executable, "-m", "otk", *map(str, args), "--json"], stdout=subprocess.PIPE, check=False
    )
    if process.returncode not in (0, 3):
        raise SystemExit(f"otk {args[0]} failed with status {process.returncode}")
    return json.loads(process.stdout)


class Seconds(float):
    """What a function returns if only this part of its time counts."""


def read_clock() -> float:
    """Return the time in seconds, once the device has finished its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_median_times(repeat_count: int, *functions: Callable[[], Any]) -> list[float]:
    """Return each function's median time in seconds. The calls are interleaved, so that drift affects all equally."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(repeat_count):
        for function, durations in zip(functions, times, strict=True):
            start = read_clock()
            result = function()
            durations.append(result if isinstance(result, Seconds) else read_clock() - start)
    return [statistics.median(durations) for durations in times]


def print_row(*cells: Any) -> None:
    """Print a row of a Markdown table."""
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
