"""A class request on several backbones, and what the proxy adds to inference."""

import timm
import torch
from harness import Harness, measure_median_times, print_row
from torch.utils.data import DataLoader, TensorDataset

import otk


def measure_class_requests(harness: Harness) -> None:
    """A request uses only the head, so the other backbones are timed on synthetic features of their width."""
    print_row("Backbone", "Width", "Classes", "Tokens", "Median ms", "Slowest ms")
    models = {f"ResNet-18, {dataset}": otk.load(harness.get_proxy_file(dataset)) for dataset in ("cifar10", "cifar100")}
    for name in ("vit_tiny_patch16_224", "mobilenetv3_large_100", "resnet152"):
        head, labels = timm.create_model(name, num_classes=100).get_classifier(), torch.arange(24_000) % 100
        features = 40 * head.weight.detach()[labels] + torch.randn(len(labels), head.in_features)
        models[name] = otk.attach((torch.nn.Identity(), head), TensorDataset(features, labels), tokens=3000)
    for name, model in models.items():
        durations = sorted(
            measure_median_times(1, lambda: otk.forget(model, classes=[index]))[0]
            for index in range(min(50, len(model.classes) - 1))
        )
        sizes = model.head.in_features, len(model.classes), len(model.proxy.codebook)
        print_row(name, *sizes, f"{1000 * durations[len(durations) // 2]:.1f}", f"{1000 * durations[-1]:.1f}")


@torch.no_grad()
def measure_inference(harness: Harness) -> None:
    model = otk.load(harness.get_proxy_file("cifar100"))
    otk.forget(model, classes=range(0, 100, 7))
    data = harness.create_datamodule("cifar100", model.spec).dataset("test")
    images = next(iter(DataLoader(data, 128, shuffle=True)))[0]
    print_row("Batch", "Image size", "Original ms", "Proxied ms", "Overhead %")
    for batch_size, image_size, repeat_count in ((1, 64, 1000), (128, 64, 40), (1, 224, 200), (16, 224, 20)):
        inputs = torch.nn.functional.interpolate(images[:batch_size], image_size)
        # Both use the same weight tensors, since memory layout would otherwise outweigh the proxy.
        original_seconds, proxied_seconds = measure_median_times(
            repeat_count, lambda: model.head(model.encoder.network(inputs)), lambda: model(inputs)
        )
        print_row(
            batch_size,
            image_size,
            1000 * original_seconds,
            1000 * proxied_seconds,
            f"{100 * (proxied_seconds / original_seconds - 1):.1f}",
        )


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(measure_class_requests, measure_inference)
