"""Time the audit against other implementations in one run. Requires `pip install ckatorch pytorch-cka`."""

import importlib
import resource
import runpy
from pathlib import Path

import timm
import torch
from harness import Harness, measure_median_times, print_row
from torch.utils.data import Subset

import otk
from otk import metrics
from otk.data import ImageFolder, Preprocessing

baseline = runpy.run_path(str(Path(__file__).parents[1] / "tests/plain_pipeline.py"))


def measure_streaming_memory(harness: Harness) -> None:
    """Run this first, because peak memory never decreases."""
    metric, x, y = metrics.CKA(), torch.randn(5000, 512), torch.randn(5000, 512)
    print_row("Samples", "Peak MB")
    for step in range(1, 201):
        metric.update(x.roll(step, 1), y)
        if step in (2, 20, 200):
            metric.compute()
            print_row(5000 * step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def compare_cka(harness: Harness) -> None:
    ckatorch, pytorch_cka = (importlib.import_module(name) for name in ("ckatorch", "cka"))
    models = harness.get_checkpoint("cifar10"), harness.get_checkpoint("cifar10", excluded_classes=["truck"], seed=1)
    x, y = (harness.get_features(path).features[45_000:50_000].double() for path in models)

    implementations = {
        "OTK": lambda: metrics.cka(x, y),
        "ckatorch": lambda: ckatorch.cka_base(x, y),
        "pytorch-cka": lambda: pytorch_cka.cka_from_features(x, y),
        "ckatorch, float32": lambda: ckatorch.cka_base(x.float(), y.float()),
        "pytorch-cka, float32": lambda: pytorch_cka.cka_from_features(x.float(), y.float()),
    }
    times = measure_median_times(3, *implementations.values())
    print_row("Library", "s", "Times OTK's")
    for name, seconds in zip(implementations, times, strict=True):
        print_row(name, seconds, seconds / times[0])
    for unbiased in (False, True):
        difference = metrics.cka(x, y, unbiased) - ckatorch.cka_base(x, y, unbiased=unbiased)
        print(f"Difference from ckatorch, unbiased={unbiased}: {abs(difference):.1e}")


def compare_attacks(harness: Harness) -> None:
    """On an ImageNet ResNet-18's features of every sixth CIFAR-10 image."""
    if not (path := harness.work_directory / "imagenet-features.npz").exists():
        data = ImageFolder(harness.data_directory / "cifar10")
        data.preprocessing = Preprocessing(64)
        splits = (Subset(split, range(0, len(split), 6)) for split in map(data.dataset, ("train", "test")))
        otk.extract(timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), *splits).save(path)
    model = otk.Features.load(path)
    columns = model.labels, model.member, model.member & (model.labels == 9)
    print_row("Metric", "OTK", "scikit-learn", "OTK s", "scikit-learn s", "Speed-up")

    def compare_with_baseline(name, repeats, run_otk, run_baseline) -> None:
        values = {}
        times = measure_median_times(
            repeats, lambda: values.update(otk=float(run_otk())), lambda: values.update(baseline=run_baseline())
        )
        print_row(name, *values.values(), *times, times[1] / times[0])

    for level, values in (("logit", model.logits), ("representation", model.features)):
        for name in ("badt", "pour", "sure"):
            attack = getattr(metrics, f"{name}_attack")
            compare_with_baseline(
                f"{name}, {level}",
                3,
                lambda: attack(values, *columns, level),
                lambda: baseline["compute_attack_rate"](name, level, values, *columns),
            )
    train = [column[model.member] for column in (model.features, model.labels, columns[2])]
    compare_with_baseline(
        "probe", 1, lambda: metrics.linear_probe(*train), lambda: baseline["compute_probe_accuracy"](*train)
    )


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(measure_streaming_memory, compare_cka, compare_attacks)
