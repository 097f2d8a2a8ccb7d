"""SSD and SCRUB beside supreme-unlearning 0.1.5, on 8,334 CIFAR-10 images and the CNN of calibration_models.py.

The peer is no dependency of OTK: `pip install --no-deps supreme-unlearning==0.1.5` and `pip install wandb`.
"""

import contextlib
import copy
import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from calibration_models import SETTINGS
from harness import DEVICE, Harness, print_row, read_clock
from lightning import Fabric
from supreme.methods.unlearning_methods.scrub import scrub
from supreme.methods.unlearning_methods.ssd import ssd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from otk.unlearn.methods import SCRUB, SSD, Method
from otk.unlearn.methods.tuning import compute_accuracy

ERASED_LABELS = 9, 2, 5
"""One run for each. `SUBSAMPLES` and the methods' settings were chosen on the ships, which are class 8."""
SUBSAMPLES, PRECISION = {SSD: 0.4, SCRUB: 0.5}, "32-true" if DEVICE == "cpu" else "bf16-mixed"


class Comparison:
    """Both implementations get the same network, in channels-last format, and the same decoded images.

    Both times include copying the network.
    """

    def __init__(self, harness: Harness) -> None:
        directories = {"data_directory": harness.data_directory, "work_directory": harness.work_directory}
        setting = replace(next(setting for setting in SETTINGS if setting.name == "cnn"), **directories)
        self.net = setting.load_model().to(DEVICE, memory_format=torch.channels_last).eval()
        inputs, labels, *test_tensors = setting.data
        self.train_set, self.test_set = TensorDataset(inputs[::3], labels[::3]), TensorDataset(*test_tensors)
        self.labels = labels[::3]

    def create_loader(self, selection: Any, batch_size: int, shuffle: bool = False) -> DataLoader[Any]:
        inputs, labels = (tensor.to(DEVICE) for tensor in self.train_set[selection])
        return DataLoader(TensorDataset(inputs, labels, labels), batch_size, shuffle)

    def run_peer(self, create_method: Callable[[torch.Tensor], Callable], label: int) -> nn.Module:
        torch.manual_seed(label)
        net, fabric = copy.deepcopy(self.net), Fabric(accelerator=DEVICE, devices=1, precision=PRECISION)
        with contextlib.redirect_stdout(io.StringIO()):
            create_method(self.labels == label)(fabric, 1, False, net)
        return net.eval()

    def run_otk(self, method: Method, label: int) -> nn.Module:
        return method(self.net, self.train_set, [label], seed=label, trainer={"precision": PRECISION}).model

    def print_results(self, method: Method, create_peer_method: Callable) -> None:
        runs = {"SUPREME": partial(self.run_peer, create_peer_method), "OTK": partial(self.run_otk, method)}
        subsample = SUBSAMPLES[type(method)]
        runs[f"OTK, {subsample=}"] = partial(self.run_otk, replace(method, subsample=subsample))
        results: dict[str, list[tuple[float, ...]]] = {name: [] for name in runs}
        for label in ERASED_LABELS:
            forget_set = TensorDataset(*self.train_set[self.labels == label])
            for name, run in runs.items():
                start_time, net = read_clock(), run(label)
                seconds = read_clock() - start_time
                accuracies = compute_accuracy(net, forget_set), compute_accuracy(net, self.test_set, [label])
                results[name].append((seconds, *(100 * accuracy for accuracy in accuracies)))
        print_row(type(method).__name__, "Seconds", "Forget accuracy", "Retained test accuracy")
        for name, rows in results.items():
            print_row(name, *(", ".join(f"{value:.1f}" for value in column) for column in zip(*rows, strict=True)))


def compare_ssd(harness: Harness) -> None:
    comparison, method = Comparison(harness), SSD(alpha=5)

    def create_peer_method(forget_mask: torch.Tensor) -> Callable:
        return partial(
            ssd,
            forget_train_dataloader=comparison.create_loader(forget_mask, method.batch_size),
            full_train_dataloader=comparison.create_loader(slice(None), method.batch_size),
            dampening_constant=method.dampening,
            selection_weighting=method.alpha,
        )

    comparison.print_results(method, create_peer_method)


def compare_scrub(harness: Harness) -> None:
    """The authors' settings for small data, for two epochs. The peer's own smoothing term is set to 0."""
    comparison = Comparison(harness)
    method = SCRUB(2, 2, gamma=1, alpha=0.5, temperature=2, optimizer="adam", forget_batch_size=32, batch_size=128)

    def create_peer_method(forget_mask: torch.Tensor) -> Callable:
        return partial(
            scrub,
            retain_train_dataloader=comparison.create_loader(~forget_mask, method.batch_size, True),
            forget_train_dataloader=comparison.create_loader(forget_mask, method.forget_batch_size, True),
            sgda_epochs=method.epochs,
            msteps=method.forget_epochs,
            sgda_weight_decay=method.weight_decay,
            smoothing=0.0,
        )

    comparison.print_results(method, create_peer_method)


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(compare_ssd, compare_scrub)
