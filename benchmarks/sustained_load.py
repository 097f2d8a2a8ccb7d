"""Ten thousand requests on one file, and predictions for concurrent HTTP clients."""

import http.client
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import DEVICE, Harness, measure_median_times, print_row
from timed_features import save_untrained_network
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.serving import protocol

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import servers

REQUEST_COUNT, COMPARED_COUNT = 10_000, 60
CLIENT_COUNT, CALLS_PER_CLIENT, BATCH_SIZE = 4, 12, 16


def time_request_sequence(harness: Harness) -> None:
    """Each request names one of 20,000 samples, and is saved. The last ones alternate with a new model's first ones."""
    labels, head = torch.arange(20_000) % 10, nn.Linear(128, 10)
    features = 10 * head.weight.detach()[labels] + torch.randn(len(labels), 128)
    initial_model = otk.attach(
        (nn.Identity(), head.to(DEVICE)), TensorDataset(features, labels), ids=range(len(labels))
    )
    print_row("Request", "First ms", "10,000th ms", "Ratio", "File MB: first", "10,000th")
    for kind in ("ids", "samples"):
        models = {harness.work_directory / f"{age}.otk": initial_model.with_proxy(initial_model.proxy) for age in "ab"}

        def send_request(path: Path, is_saved: bool = True) -> None:
            row = [len(models[path].proxy.history)]
            otk.forget(models[path], **{kind: row if kind == "ids" else TensorDataset(features[row], labels[row])})
            if is_saved:
                otk.save(models[path], path)

        new_path, old_path = models
        for _ in range(REQUEST_COUNT - COMPARED_COUNT):
            send_request(old_path, is_saved=False)
        for path, model in models.items():
            otk.save(model, path, overwrite=True)
        first, last = measure_median_times(
            COMPARED_COUNT, lambda: send_request(new_path), lambda: send_request(old_path)
        )
        sizes = (f"{path.stat().st_size / 1e6:.1f}" for path in models)
        print_row(kind, f"{1000 * first:.1f}", f"{1000 * last:.1f}", last / first, *sizes)


@torch.no_grad()
def time_concurrent_clients(harness: Harness) -> None:
    """The clients share the server's cores, so they are the standard library's, which takes the least time."""
    print_row("Network", "In process: images/s", "HTTP", "Fraction")
    for network, size in (("resnet18", 64), ("mobilenetv3_small_100", 96)):
        spec = otk.NetworkSpec(network, classes=list("abcdefghij"), image_size=size)
        net, spec = save_untrained_network(harness, spec, "served.ckpt")
        images, path = torch.randn(400, 3, size, size), harness.work_directory / "served.otk"
        model = otk.attach(net, TensorDataset(images, torch.arange(400) % 10), spec=spec)
        otk.forget(model, classes=[0])
        otk.save(model, path, overwrite=True)
        body, headers = protocol.pack_tensor("inputs", images[:BATCH_SIZE]), {"Authorization": "Bearer see"}

        def run_client(_: int) -> None:
            connection = http.client.HTTPConnection(url.removeprefix("http://"))
            for _ in range(CALLS_PER_CLIENT):
                connection.request("POST", "/predictions/tensors", body, headers)
                protocol.unpack_tensor("outputs", connection.getresponse().read())
            connection.close()

        def run_in_process() -> None:
            for _ in range(CLIENT_COUNT * CALLS_PER_CLIENT):
                model(images[:BATCH_SIZE]).cpu()

        with servers.serve_in_subprocess("--proxy", path) as url, ThreadPoolExecutor(CLIENT_COUNT) as pool:
            times = measure_median_times(7, run_in_process, lambda: list(pool.map(run_client, range(CLIENT_COUNT))))
        rates = [CLIENT_COUNT * CALLS_PER_CLIENT * BATCH_SIZE / seconds for seconds in times]
        print_row(f"{network} at {size}", *(f"{rate:,.0f}" for rate in rates), rates[1] / rates[0])
