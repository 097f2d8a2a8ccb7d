"""The steps of `otk fit` and `otk purge` from image files, beside a bare loop on tensors that are on the device."""

import copy
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from harness import DEVICE, Harness, measure_median_times, print_row, read_clock
from lightning import Callback, LightningModule, Trainer

import otk
from otk.cli import main
from otk.data import ImageFolder

BLOCK_COUNT, BLOCK_LENGTH = 5, 4 if DEVICE == "cpu" else 24


class TimingFinished(Exception):
    """Ends a command once it has been timed."""


class StepTimer(Callback):
    """Alternates blocks of the run's own steps with blocks of bare ones, so that drift affects both equally."""

    result: ClassVar[tuple[int, float, float]]
    """The batch size, and the median seconds per step of the run and of the bare loop."""

    def __init__(self, first_epoch: int = 0) -> None:
        self.first_epoch, self.step_count, self.times = first_epoch, 0, list[tuple[float, float]]()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, _: Any, batch: Any, index: int) -> None:
        if trainer.current_epoch < self.first_epoch:
            return
        if not self.step_count:
            self.network = copy.deepcopy(module.network)
            self.optimizer = torch.optim.AdamW(self.network.parameters(), 1e-4, fused=True)
        elif self.step_count % BLOCK_LENGTH == 0:
            seconds = read_clock() - self.start_time
            self.times.append((seconds, *measure_median_times(1, lambda: self.run_bare_steps(*batch))))
        if len(self.times) > BLOCK_COUNT:  # the first pair is the warm-up
            medians = (statistics.median(column[1:]) / BLOCK_LENGTH for column in zip(*self.times, strict=True))
            StepTimer.result = len(batch[0]), *medians
            raise TimingFinished
        if self.step_count % BLOCK_LENGTH == 0:
            self.start_time = read_clock()
        self.step_count += 1

    def run_bare_steps(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        for _ in range(BLOCK_LENGTH):
            self.optimizer.zero_grad()
            F.cross_entropy(self.network(inputs), labels).backward()
            self.optimizer.step()


def time_steps(name: str, *arguments: Any, first_epoch: int = 0) -> None:
    timer = {"class_path": f"{__name__}.StepTimer", "init_args": {"first_epoch": first_epoch}}
    with suppress(TimingFinished):
        main([*map(str, arguments), f"--trainer.callbacks+={timer}"])
        raise SystemExit(f"otk {arguments[0]} ended before it was timed")
    batch_size, seconds, bare_seconds = StepTimer.result
    print_row(
        name, arguments[0], batch_size, f"{1000 * seconds:.1f}", f"{1000 * bare_seconds:.1f}", seconds / bare_seconds
    )


def link_images(harness: Harness, step: int) -> Path:
    """Return a directory with every `step`-th image of CIFAR-10."""
    source, root = (harness.data_directory / "cifar10").absolute(), harness.work_directory / f"cifar10-{step}"
    for path in () if step == 1 or root.exists() else sorted(source.glob("*/*/*"))[::step]:
        (link := root / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return source if step == 1 else root


def time_networks(harness: Harness, networks: Sequence[tuple[str, int, bool]], step: int) -> None:
    """Each network has an image size, and whether the purge has `initial` weights. Their values cost nothing."""
    root, directory = link_images(harness, step), harness.work_directory
    print_row("Network", "Command", "Batch", "Step ms", "Bare step ms", "Ratio")
    for network, size, is_fine_tuned in networks:
        data, name = ImageFolder(root), f"{network} at {size}" + ", fine-tuned" * is_fine_tuned
        for seed, filename in enumerate(("initial.ckpt", "untrained.ckpt")):
            net, spec = otk.NetworkSpec(network, classes=data.classes, image_size=size, seed=seed).build()
            torch.save({"state_dict": net.state_dict(), "otk": {"spec": spec.to_dict()}}, directory / filename)
        weights, proxy = ("--model.weights", directory / "untrained.ckpt"), ("--proxy", directory / "untrained.otk")
        if not is_fine_tuned:
            outputs = "--trainer.default_root_dir", directory, "--out", directory / "fitted.ckpt"
            time_steps(name, "fit", *weights, "--data", root, *outputs, first_epoch=1)
        data.preprocessing = spec.preprocessing
        net, spec = otk.NetworkSpec(weights=weights[1]).build()
        model = otk.attach(net.to(DEVICE), data, spec=spec, precision="32-true" if DEVICE == "cpu" else "bf16-mixed")
        otk.forget(model, ids=data.dataset("train").sample_ids[::20])
        otk.save(model, proxy[1], overwrite=True)
        initial = ("--initial", directory / "initial.ckpt") * is_fine_tuned
        time_steps(name, "purge", *proxy, "--data", root, *initial)


def time_training(harness: Harness) -> None:
    networks = [("small_cnn", 32, False), ("mobilenetv3_small_100", 96, False)]
    time_networks(harness, [*networks, ("resnet18", 64, False), ("resnet18", 64, True)], 6)
