"""The targets for a GPU, with ResNet-50 and ViT-B. Without a GPU it runs at a tiny size, to test the script."""

import logging
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import DEVICE, Harness, measure_median_times, print_row, run_command
from timed_features import read_split
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from training_speed import link_images, time_networks

import otk
from otk.data import ImageFolder
from otk.data.loader import BatchReader
from otk.networks.split import Encoder
from otk.proxy.config import Settings
from otk.proxy.exact import ExactProxy

HAS_GPU = DEVICE == "cuda"
NETWORKS = ("resnet50", "vit_base_patch16_224") if HAS_GPU else ("small_cnn",)
IMAGE_SIZE, IMAGE_STEP, FEATURE_ROW_COUNT = (224, 1, 1_000_000) if HAS_GPU else (8, 12, 2000)
PAPER_METRICS = ("forget_accuracy", "test_accuracy", "cka_forget", "cka_retain", "probe_forget", "rho_logit")
PAPER_METRICS += ("rho_representation", "cosine_forget", "cosine_retain", "cka_parallel", "cka_orthogonal", "verdict")
use_bfloat16 = partial(torch.autocast, DEVICE, torch.bfloat16)


def run_tests(harness: Harness) -> None:
    """The whole suite, whose commands use the GPU. Without one, only the tests that need one, which are skipped."""
    options = ["--numprocesses", "auto", "--dist", "loadfile"] if HAS_GPU else ["-m", "gpu"]
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=Path(__file__).parents[1], check=False)


@torch.no_grad()
def time_attach_and_inference(harness: Harness) -> None:
    """Attach on CIFAR-10's image files. Inference follows a request for a class and for a group."""
    root = link_images(harness, IMAGE_STEP)
    print_row("Network", "Forward s", "Attach s", "Ratio", "Inference ms", "Proxied", "Ratio", "As CUDA graphs")
    for name in NETWORKS:
        net, spec = otk.NetworkSpec(name, classes=ImageFolder(root).classes, image_size=IMAGE_SIZE).build()
        net, read_train, models = net.eval().to(DEVICE), read_split(root, spec, "train"), []

        def create_loader() -> DataLoader:
            return DataLoader(read_train(), 128, pin_memory=HAS_GPU)

        def run_forward() -> None:
            with use_bfloat16():
                torch.cat([Encoder(net)(inputs) for inputs, _ in BatchReader(create_loader())])

        inputs = BatchReader(read_train()).read_first_batch(128)[0].to(DEVICE)
        otk.attach(net, Subset(read_train(), range(0, len(read_train()), 10)), precision="bf16-mixed")  # the warm-up
        forward_seconds, attach_seconds = measure_median_times(
            1, run_forward, lambda: models.append(otk.attach(net, create_loader(), precision="bf16-mixed"))
        )
        model = models[0]
        otk.forget(model, classes=[0], samples=Subset(read_train(), range(len(read_train()))[-300:]))
        with use_bfloat16(cache_enabled=False):
            calls = [lambda: model.head(model.encoder(inputs)), lambda: model(inputs)]
            plain, proxied = measure_median_times(50, *calls)
            graph_times = measure_median_times(50, *map(capture_graph, calls)) if HAS_GPU else (1, torch.nan)
        attach_cells = forward_seconds, attach_seconds, attach_seconds / forward_seconds
        print_row(name, *attach_cells, 1000 * plain, 1000 * proxied, proxied / plain, graph_times[1] / graph_times[0])


def capture_graph(call: Callable) -> Callable:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def time_exact_solve(harness: Harness) -> None:
    """The solve runs from the cached features to the head. Attach also reads, hashes and indexes the samples."""
    data = TensorDataset(torch.randn(FEATURE_ROW_COUNT, 768), torch.arange(FEATURE_ROW_COUNT) % 1000)
    batches = list(zip(*(tensor.split(8192) for tensor in data.tensors), strict=True))
    net, fit, solve_times = (nn.LayerNorm(768, device=DEVICE), None), ExactProxy.fit, []

    def time_fit(*args: object, **fields: object) -> ExactProxy:
        proxies = []
        solve_times.extend(measure_median_times(1, lambda: proxies.append(fit(*args, **fields))))
        return proxies[0]

    def compute_gram() -> None:
        for _ in range(10):
            rows.T @ rows

    ExactProxy.fit = time_fit
    rows = torch.randn(FEATURE_ROW_COUNT // 10, 768 + Settings.random_features, dtype=torch.float64, device=DEVICE)
    attach = partial(otk.attach, net, DataLoader(batches, None), "exact", trained_on_other_data=True)
    gram_seconds, attach_seconds = measure_median_times(3 if HAS_GPU else 1, compute_gram, attach)
    solve_seconds = statistics.median(solve_times)
    print_row("Gram product s", "Solve s", "Ratio", "Whole attach s")
    print_row(gram_seconds, solve_seconds, solve_seconds / gram_seconds, attach_seconds)


def time_training(harness: Harness) -> None:
    time_networks(
        harness, [(name, IMAGE_SIZE, tuned) for name in NETWORKS for tuned in (False, True)], IMAGE_STEP // 2 or 1
    )


def get_paper_options(harness: Harness) -> list:
    """Return the options of the audit paper's recipe. It is cut to one epoch of a small network without a GPU."""
    data = ["--data", "ImageFolder", "--data.root", link_images(harness, IMAGE_STEP)]
    options = ["--config", "audit_paper", *data, "--trainer.precision", "bf16-mixed" if HAS_GPU else "32-true"]
    small = ["--model.network", "small_cnn", "--model.image_size", IMAGE_SIZE, "--trainer.max_epochs", 1]
    return [*options, *(["--model.backbone", harness.work_directory / "backbone.ckpt"] if HAS_GPU else small)]


def train_backbone(harness: Harness) -> None:
    """The 30 epochs on CIFAR-100 from which the paper starts."""
    options = ["--model.network", "cifar/resnet18", "--data", harness.data_directory / "cifar100", "--data.augment"]
    options += ["--training.optimizer", "sgd", "--training.lr", 0.1, "--training.weight_decay", 5e-4]
    options += ["--training.schedule", "constant", "--trainer.max_epochs", 30, "--trainer.precision", "bf16-mixed"]
    if HAS_GPU and not (path := harness.work_directory / "backbone.ckpt").exists():
        run_command(
            "fit", *options, "--trainer.logger", "false", "--trainer.enable_checkpointing", "false", "--out", path
        )


def reproduce_paper(harness: Harness) -> None:
    """The paper's methods and knockout. It resumes where it was stopped."""
    results = run_command("benchmark", *get_paper_options(harness), "--out", harness.work_directory / "paper")
    print_row("Method", *PAPER_METRICS, "Seconds")
    for result in results:
        print_row(result["method"], *(result.get(key) for key in (*PAPER_METRICS, "seconds")))


def purge_paper_model(harness: Harness) -> None:
    """The row of a purge, on the original and the references of `reproduce_paper`."""
    directory, root = harness.work_directory / "paper/models", link_images(harness, IMAGE_STEP)
    paths = *directory.glob("original-*.ckpt"), *sorted(directory.glob("reference-*"), key=lambda p: p.stat().st_mtime)
    original, reference, ceiling = (otk.Classifier(otk.NetworkSpec(weights=path)).to(DEVICE) for path in paths)
    data = ImageFolder(root, augment=True)
    data.preprocessing = original.spec.preprocessing
    otk.forget(model := otk.attach(original, data, spec=original.spec), classes=["airplane"])
    initial = harness.work_directory / "backbone.ckpt" if HAS_GPU else None
    receipt = otk.purge(model, data, initial=initial, trainer={"precision": "bf16-mixed" if HAS_GPU else None})
    print(receipt.message)
    if receipt.ok:
        report = otk.audit(
            original, otk.unwrap(model), reference, ceiling=ceiling, train_data=data, classes=["airplane"]
        )
        figures = report.figures["unlearned"] | {"verdict": report["unlearned"].verdict}
        print_row("Purge", *(figures[key] for key in PAPER_METRICS), receipt.seconds)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name() if HAS_GPU else "No GPU")
    parts = run_tests, time_attach_and_inference, time_exact_solve, time_training
    Harness.from_arguments(__doc__).run_parts(*parts, train_backbone, reproduce_paper, purge_paper_model)
