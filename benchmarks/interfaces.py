"""Time each feature through each interface, on small and large inputs, beside its lower bound.

The peer of peer_methods.py is timed too, if it is installed. It runs on a CUDA device if there is one.
"""

import copy
import logging
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Harness, measure_median_times, print_row, run_command
from lightning import Trainer
from sustained_load import time_concurrent_clients, time_request_sequence
from timed_features import (
    IMAGE_SIZE,
    ClassifierWorkload,
    Feature,
    create_erased_copy,
    create_generator_features,
    create_language_features,
    read_split,
    run_forward,
    save_untrained_network,
    write_images,
)
from torch.utils.data import DataLoader
from training_speed import time_training

import otk
from otk.callbacks import Attach
from otk.data import ImageFolder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

SIZES = ((8000, 1000), (400, 10))
"""Pairs of the number of training images and the number in a request."""
REPEAT_COUNT, LANGUAGE_PROFILE_COUNT = 7, 920


class FeatureTimer:
    """Times one feature. Each method returns a table cell, which is empty if its interface lacks the feature."""

    def __init__(self, feature: Feature, proxy_path: Path) -> None:
        self.feature, self.proxy_path, self.initial_path = feature, proxy_path, proxy_path.with_suffix(".initial")
        otk.save(feature.model, self.initial_path, overwrite=True)
        self.client: Any = None
        self.reset_state()

    def time_python(self) -> str:
        return self.time_interface(
            lambda: self.feature.run_python(self.model), lambda: None, self.reset_state, slow_count=3
        )

    def time_callback(self) -> str:
        if not (create_callback := self.feature.create_callback):
            return ""
        stage = "fit" if isinstance(create_callback(), Attach) else "test"
        return self.time_interface(
            lambda: self.run_trainer(stage, create_callback()), lambda: self.run_trainer(stage), self.reset_state
        )

    def time_command(self) -> str:
        if not (arguments := self.feature.cli_arguments):
            return ""
        script = f"import torch, {self.feature.library}; torch.load({str(self.feature.model.spec.weights)!r})"
        return self.time_interface(
            lambda: run_command(*arguments, "--unlearned" if "audit" in arguments else "--proxy", self.proxy_path),
            lambda: subprocess.run([sys.executable, "-c", script], check=True),
            self.reset_state,
        )

    def time_http(self) -> str:
        if not self.feature.http_call:
            return ""
        path, create_content = self.feature.http_call
        is_erasure = path.startswith("/requests")

        def send_request(**options: Any) -> None:
            self.client.post(path, **create_content(), **options).raise_for_status()

        def restart_server() -> None:
            """A running server keeps its erasures when its file is replaced. A dry run warms up the new one."""
            if self.client and not is_erasure:
                return
            stack.close()
            self.reset_state()
            url = stack.enter_context(servers.serve_in_subprocess("--proxy", self.proxy_path))
            token = servers.TOKENS["OTK_DELETE_TOKEN" if is_erasure else "OTK_PREDICT_TOKEN"]
            self.client = stack.enter_context(servers.create_client(url, token))
            send_request(params={"dry_run": True} if is_erasure else None)

        def run_overhead() -> None:
            self.client.get("/health")
            if is_erasure:
                with self.proxy_path.with_suffix(".written").open("wb") as file:
                    file.write(bytes(self.initial_path.stat().st_size))
                    os.fsync(file)

        with ExitStack() as stack:
            return self.time_interface(send_request, run_overhead, restart_server, 3 if is_erasure else REPEAT_COUNT)

    def time_peer(self) -> str:
        return format_duration(measure_median_times(1, self.feature.run_peer)[0]) if self.feature.run_peer else ""

    def time_interface(
        self, run: Callable, run_overhead: Callable, reset: Callable, count: int = REPEAT_COUNT, slow_count: int = 1
    ) -> str:
        """Format the median time of `run`, and its ratio to the baseline plus the interface's overhead.

        It is timed `count` times if it takes under a second, `slow_count` times under 40 seconds, and else once.
        """
        functions = reset, run, run_overhead, self.feature.run_baseline
        rows = [measure_median_times(1, *functions)]
        count = count if rows[0][1] < 1 else slow_count if rows[0][1] < 40 else 1
        rows += [measure_median_times(1, *functions) for _ in range(count - 1)]
        _, seconds, *baseline_times = np.median(rows, 0)
        return f"{format_duration(seconds)} ({seconds / sum(baseline_times):.2f})"

    def reset_state(self) -> None:
        self.model = self.feature.model.with_proxy(self.feature.model.proxy)
        shutil.copy(self.initial_path, self.proxy_path)
        os.sync()

    def run_trainer(self, stage: str, *callbacks: Any) -> None:
        """Run `stage` on one batch."""
        options: dict[str, Any] = {
            f"enable_{name}": False for name in ("checkpointing", "progress_bar", "model_summary")
        }
        trainer = Trainer(devices=1, logger=False, callbacks=[*callbacks], max_epochs=1, limit_val_batches=0, **options)
        module = self.model if self.feature.module is None else copy.deepcopy(self.feature.module)
        loader = DataLoader([(torch.rand(3, IMAGE_SIZE, IMAGE_SIZE), 1)] * 2, 2)
        trainer.fit(module, loader) if stage == "fit" else trainer.test(module, loader, verbose=False)


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def print_timings(harness: Harness, feature_lists: Iterable[Iterable[Feature]]) -> None:
    print_row("Feature", "Samples", "Python", "Callback", "Command", "HTTP", "Peer")
    for feature in (feature for features in feature_lists for feature in features):
        timer = FeatureTimer(feature, harness.work_directory / "timed.otk")
        cells = timer.time_python(), timer.time_callback(), timer.time_command(), timer.time_http(), timer.time_peer()
        print_row(feature.name, f"{feature.size:,}", *cells)


def time_knockout(harness: Harness) -> None:
    print_timings(harness, (ClassifierWorkload(harness, *sizes).create_knockout_features() for sizes in SIZES))


def time_larger_network(harness: Harness) -> None:
    """Attach and the audit from Python, on a ResNet-18 at 64 pixels with its initial weights."""
    root = write_images(harness.work_directory / f"crops-{SIZES[0][0]}", SIZES[0][0])
    spec = otk.NetworkSpec("resnet18", classes=ImageFolder(root).classes, image_size=64)
    net, spec = save_untrained_network(harness, spec, "resnet.ckpt")
    (read_train, read_test), models = (read_split(root, spec, split) for split in ("train", "test")), []
    attach_seconds, train_seconds, test_seconds, audit_seconds = measure_median_times(
        2,
        lambda: models.append(create_erased_copy(otk.attach(net, read_train()), classes=[0])),
        lambda: run_forward(net, read_train()),
        lambda: run_forward(net, read_test()),
        lambda: otk.audit(net, models[-1], train_data=read_train(), test_data=read_test()),
    )
    print_row("Attach s", "Ratio", "Audit s", "Ratio")
    print_row(
        attach_seconds, attach_seconds / train_seconds, audit_seconds, audit_seconds / (train_seconds + test_seconds)
    )


def time_exact(harness: Harness) -> None:
    print_timings(harness, (ClassifierWorkload(harness, *sizes).create_exact_features() for sizes in SIZES))


def time_method(harness: Harness) -> None:
    print_timings(harness, (ClassifierWorkload(harness, *sizes).create_method_features() for sizes in SIZES))


def time_generative(harness: Harness) -> None:
    print_timings(harness, (create_language_features(harness, count) for count in (LANGUAGE_PROFILE_COUNT, 20)))
    print_timings(harness, (create_generator_features(harness, count) for count, _ in SIZES))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    parts = time_knockout, time_larger_network, time_exact, time_method, time_generative
    Harness.from_arguments(__doc__).run_parts(*parts, time_training, time_request_sequence, time_concurrent_clients)
