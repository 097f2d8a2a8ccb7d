"""Class erasure in the reference setting, through the command line with default settings."""

import shutil
from pathlib import Path

import torch
from harness import Harness, print_row, run_command

import otk


def predict_original(harness: Harness, dataset: str) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    model = otk.Classifier(otk.NetworkSpec(weights=harness.get_checkpoint(dataset))).eval()
    data = harness.create_datamodule(dataset, model.spec)
    with torch.no_grad():
        logits, labels = map(torch.cat, zip(*((model(x), y) for x, y in data.test_dataloader()), strict=True))
    return logits, labels, data.classes


def copy_proxy_file(harness: Harness, dataset: str, recipe: str | None = None) -> Path:
    source = harness.get_proxy_file(dataset, recipe=recipe)
    return shutil.copy(source, source.with_suffix(".edited.otk"))


def measure_accuracies(harness: Harness, dataset: str, proxy: Path, *options: str) -> list[str]:
    metrics = run_command("test", "--proxy", proxy, *harness.get_data_options(dataset), *options)
    return [f"{100 * metrics[f'test/{name}_accuracy']:.2f}" for name in ("erased", "retained")]


def format_percent(is_correct: torch.Tensor) -> str:
    return f"{100 * is_correct.double().mean():.2f}"


def erase_cifar10(harness: Harness) -> None:
    logits, labels, classes = predict_original(harness, "cifar10")
    predictions = run_command(
        "predict", "--proxy", harness.get_proxy_file("cifar10"), *harness.get_data_options("cifar10")
    )
    equal_count = sum(
        classes[index] == entry["class"] for index, entry in zip(logits.argmax(1), predictions, strict=True)
    )
    is_correct = logits.argmax(1) == labels
    print(f"Test accuracy {format_percent(is_correct)}.")
    print(f"Before any request, {equal_count} of {len(predictions)} predictions are the original's.\n")
    print_row("Class", "Original: erased", "retained", "Receipt", "Erased", "Retained", "Erased, unmasked")
    for index, name in enumerate(classes):
        proxy = copy_proxy_file(harness, "cifar10")
        status = run_command("unlearn", "--proxy", proxy, "--classes", name)["status"]
        accuracies = [
            *measure_accuracies(harness, "cifar10", proxy),
            measure_accuracies(harness, "cifar10", proxy, "--switch", "false")[0],
        ]
        print_row(
            name,
            format_percent(is_correct[labels == index]),
            format_percent(is_correct[labels != index]),
            status,
            *accuracies,
        )


def erase_cifar10_paper(harness: Harness) -> None:
    """The same requests in paper mode. It masks no logits, so one pass over the test set serves all ten."""
    path = harness.get_proxy_file("cifar10", recipe="paper")
    initial_model = otk.load(path)
    with torch.no_grad():
        batches = harness.create_datamodule("cifar10", initial_model.spec).test_dataloader()
        features, labels = map(torch.cat, zip(*((initial_model.encoder(x), y) for x, y in batches), strict=True))
    is_correct = initial_model.compute_outputs(initial_model.proxy, features)[1].argmax(1) == labels
    print(f"Test accuracy before: {format_percent(is_correct)}.\n")
    print_row("Class", "Receipt", "Check", "Erased", "Retained")
    for index, name in enumerate(initial_model.classes):
        proxy = copy_proxy_file(harness, "cifar10", "paper")
        receipt = run_command("unlearn", "--proxy", proxy, "--classes", name)
        is_correct = initial_model.compute_outputs(otk.load(proxy).proxy, features)[1].argmax(1) == labels
        print_row(
            name,
            receipt["status"],
            receipt["check"]["forgotten"],
            format_percent(is_correct[labels == index]),
            format_percent(is_correct[labels != index]),
        )


def erase_cifar100(harness: Harness) -> None:
    logits, labels, classes = predict_original(harness, "cifar100")
    order, proxy = torch.randperm(100, generator=torch.Generator().manual_seed(0)), copy_proxy_file(harness, "cifar100")
    print(f"Test accuracy {format_percent(logits.argmax(1) == labels)}.\n")
    print_row("Requests", "Receipts", "Erased", "Retained", "Erased, unmasked", "Original, masked")
    statuses = set()
    for count, index in enumerate(order[:50], initial_model=1):
        statuses.add(run_command("unlearn", "--proxy", proxy, "--classes", classes[index])["status"])
        if count in (15, 50):
            masked = logits.index_fill(1, order[:count], -torch.inf).argmax(1) == labels
            accuracies = [
                *measure_accuracies(harness, "cifar100", proxy),
                measure_accuracies(harness, "cifar100", proxy, "--switch", "false")[0],
            ]
            print_row(
                count, ", ".join(statuses), *accuracies, format_percent(masked[~torch.isin(labels, order[:count])])
            )


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(erase_cifar10, erase_cifar10_paper, erase_cifar100)
