"""The operator's service on the CIFAR-100 model: latency, throughput, and 200 kills."""

import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import torch
from harness import Harness, measure_median_times, print_row
from torch.utils.data import DataLoader

import otk
from otk.io import storage
from otk.serving import protocol
from otk.serving.operator import create_operator_app

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers


def start_server(stack: ExitStack, harness: Harness, is_remote: bool, worker_count: int = 1) -> str:
    path = shutil.copy(harness.get_proxy_file("cifar100"), harness.work_directory / "served.otk")
    options = ["--proxy", path, "--workers", worker_count]
    if is_remote:
        weights = harness.get_checkpoint("cifar100")
        options += [
            "--provider",
            stack.enter_context(servers.serve_in_subprocess("--role", "provider", "--model.weights", weights)),
        ]
    return stack.enter_context(servers.serve_in_subprocess(*options))


def load_images(harness: Harness, count: int) -> torch.Tensor:
    """One of each class, and then a second."""
    data = harness.create_datamodule("cifar100", otk.load(harness.get_proxy_file("cifar100")).spec).dataset("test")
    return next(iter(DataLoader(data, count, sampler=[100 * (n % 100) + n // 100 for n in range(count)])))[0]


def request_logits(client: httpx.Client, inputs: torch.Tensor) -> torch.Tensor:
    response = client.post("/predictions/tensors", content=protocol.pack_tensor("inputs", inputs))
    return protocol.unpack_tensor("outputs", response.raise_for_status().content)


def measure_latency(harness: Harness) -> None:
    """Each client sends batches of 8 without a pause. Any error ends the run."""
    inputs = load_images(harness, 100)
    print_row(
        "Model", "Workers", "Clients predicting", "Median ms", "95th percentile ms", "Batches", "Erased class seen"
    )
    for is_remote, worker_count, client_count in (
        (False, 1, 0),
        (False, 1, 8),
        (False, 2, 8),
        (True, 1, 0),
        (True, 1, 8),
    ):
        with ExitStack() as stack:
            url = start_server(stack, harness, is_remote, worker_count)
            erased_classes, stop_event, durations = [], threading.Event(), []

            def predict_until_stopped(seed: int) -> list[bool]:
                violations, rng = [], random.Random(seed)
                with servers.create_client(url, "see") as client:
                    while not stop_event.is_set():
                        acknowledged_classes = set(erased_classes)
                        predictions = request_logits(client, inputs[rng.sample(range(100), 8)]).argmax(1)
                        violations.append(not acknowledged_classes.isdisjoint(predictions.tolist()))
                return violations

            with ThreadPoolExecutor(8) as pool, servers.create_client(url, "erase") as client:
                time.sleep(10 * (worker_count - 1))  # until all have started
                futures = [pool.submit(predict_until_stopped, seed) for seed in range(client_count)]
                for index in range(0, 100, 2):
                    durations += measure_median_times(
                        1, lambda: client.post("/requests/classes", json={"classes": [index]}).raise_for_status()
                    )
                    erased_classes.append(index)
                    time.sleep(0.05)
                stop_event.set()
            violations = [violation for future in futures for violation in future.result()]
            times = (f"{1000 * value:.0f}" for value in np.percentile(durations, [50, 95]))
            print_row(
                "remote" if is_remote else "local", worker_count, client_count, *times, len(violations), sum(violations)
            )


@torch.no_grad()
def measure_throughput(harness: Harness) -> None:
    inputs, model = load_images(harness, 128), otk.load(harness.get_proxy_file("cifar100"))
    otk.forget(model, classes=[0])
    print_row("Model", "Batch", "In process ms", "HTTP ms", "Fraction of the throughput")
    for is_remote in (False, True):
        with (
            ExitStack() as stack,
            servers.create_client(url := start_server(stack, harness, is_remote), "see") as client,
        ):
            servers.create_client(url, "erase").post("/requests/classes", json={"classes": [0]}).raise_for_status()
            for batch in (inputs[:16], inputs):
                # In runs of five calls, since a process's idle threads spin for a while and slow the next one.
                timings = [
                    [
                        measure_median_times(5, call)[0]
                        for call in (lambda: model(batch), lambda: request_logits(client, batch))
                    ]
                    for _ in range(5)
                ]
                local_seconds, http_seconds = np.median(timings, 0)
                print_row(
                    "remote" if is_remote else "local",
                    len(batch),
                    1000 * local_seconds,
                    1000 * http_seconds,
                    local_seconds / http_seconds,
                )


def check_crash_recovery(harness: Harness) -> None:
    """Each round starts on what the last one left. A proxy is renewed when 70 classes are erased."""
    torch.set_num_threads(1)
    path, rng = harness.work_directory / "killed.otk", random.Random(0)
    initial_model = otk.load(harness.get_proxy_file("cifar100"))
    net, features = otk.Classifier(initial_model.spec).network, initial_model.encoder(load_images(harness, 100))
    expected, counts = None, {"acknowledged": 0, "applied but not acknowledged": 0, "killed while writing": 0}
    for _ in range(200):
        if expected is None or len(expected.erased_classes) >= 70:
            otk.save(expected := initial_model.with_proxy(initial_model.proxy), path, overwrite=True)
        app, first_class = create_operator_app(path, net, delete_token="erase"), len(expected.erased_classes)
        acknowledged = servers.erase_until_killed(lambda: app, range(first_class, 99), rng.uniform(0.02, 0.25))
        stored = storage.read_proxy(path)
        applied = stored.erased_classes[first_class:]
        assert applied in (acknowledged, [*acknowledged, first_class + len(acknowledged)])
        if applied:
            otk.forget(expected, applied)
        assert stored.statistics.counts.equal(expected.proxy.statistics.counts)
        assert len(stored.history) == first_class + len(applied)
        assert initial_model.apply_proxy(stored, features).equal(initial_model.apply_proxy(expected.proxy, features))
        counts["acknowledged"] += len(acknowledged)
        counts["applied but not acknowledged"] += len(applied) - len(acknowledged)
        counts["killed while writing"] += path.with_name(f".{path.name}.tmp").exists()
    print("All 200 files opened intact:", counts)


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(check_crash_recovery, measure_latency, measure_throughput)
