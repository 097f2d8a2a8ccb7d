"""How close knockout comes to retraining. Only `measure_five_classes` uses classes that it was tuned on."""

import csv
import logging
import random
import shutil
from pathlib import Path
from statistics import mean

import torch
from harness import Harness, apply_proxy_to_features, print_row, run_command
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import otk
from otk.data import ImageFolder
from otk.data.images import Preprocessing
from otk.unlearn.audit.report import AuditReport

CLASS_LISTS = (("airplane", "deer", "frog"), ("bird", "horse", "ship"))
GROUP_LISTS = (
    "beaver tulip bottle couch castle camel skunk crab turtle bus",
    "dolphin flatfish orchid cup orange telephone table butterfly lion skyscraper cloud "
    "kangaroo fox spider woman crocodile squirrel willow_tree pickup_truck tractor",
)
METRIC_KEYS = ("cka_forget", "cka_retain", "cosine_forget", "probe_forget", "pour_logit", "pour_representation")


def attach_to_features(checkpoint: Path, original: otk.Features) -> otk.ProxiedModel:
    """Attach to cached features, which avoids a second pass through the encoder."""
    classifier = otk.Classifier(otk.NetworkSpec(weights=checkpoint))
    head = [layer for layer in classifier.modules() if isinstance(layer, nn.Linear)][-1]
    data = TensorDataset(original.features[original.member], original.labels[original.member])
    return otk.attach((nn.Identity(), head), data, classes=classifier.spec.classes)


def compare_classes(
    harness: Harness, network: str, dataset: str = "cifar10", class_lists: tuple[tuple[str, ...], ...] = CLASS_LISTS
) -> None:
    """Print a table, with its means, for each list of requests."""
    checkpoint = harness.get_checkpoint(dataset, network)
    original = harness.get_features(checkpoint)
    initial_model = attach_to_features(checkpoint, original)
    print(f"Test accuracy {(original.logits.argmax(1) == original.labels)[~original.member].double().mean():.4f}")

    def audit_erasure(names: list[str]) -> AuditReport:
        model = initial_model.with_proxy(initial_model.proxy)
        otk.forget(model, classes=names)
        reference, ceiling = (
            harness.get_features(harness.get_checkpoint(dataset, network, names, seed)) for seed in (1, 2)
        )
        return otk.audit(
            original,
            {"knockout": apply_proxy_to_features(model, original)},
            reference,
            ceiling=ceiling,
            classes=model.erased_classes,
        )

    for requests in class_lists:
        print()
        print_row("Class", "Model", *METRIC_KEYS, "Gap closed", "Verdict")
        tables = {}
        for name in requests:
            report = audit_erasure(name.split())
            for role in ("original", "knockout", "second retraining", "reference"):
                values = [report[role].figures[key].value for key in METRIC_KEYS] + [
                    report.compute_gap_fraction(role, "cka_forget")
                ]
                tables.setdefault(role, []).append(values)
                print_row(name, role, *values, report[role].verdict)
        for role, table in tables.items():
            print_row("mean", role, *(None if None in column else mean(column) for column in zip(*table, strict=True)))


def measure_resnet(harness: Harness) -> None:
    compare_classes(harness, "resnet")


def measure_cnn(harness: Harness) -> None:
    compare_classes(harness, "cnn")


def measure_vit(harness: Harness) -> None:
    compare_classes(harness, "vit")


def measure_five_classes(harness: Harness) -> None:
    """Five of a hundred classes at once."""
    compare_classes(harness, "resnet", "cifar100", (("rocket baby lamp tiger apple",),))


def print_group_table(results: list[tuple]) -> None:
    """Each result is a name, a receipt's status, and the accuracies by model on the group and on its class's rest."""
    models = list(results[0][2])
    print_row("Group", "Receipt", *models, *(f"Rest: {model}" for model in models[1:]))
    table = []
    for name, status, group_accuracies, rest_accuracies in results:
        table.append(
            [
                *group_accuracies.values(),
                *(rest_accuracies[model] - rest_accuracies["Original"] for model in models[1:]),
            ]
        )
        print_row(name, status, *table[-1])
    print_row("mean", "", *map(mean, zip(*table, strict=True)))
    for model in models[2:]:
        errors = [abs(group_accuracies[model] - group_accuracies["Retrained"]) for _, _, group_accuracies, _ in results]
        close_count = sum(error <= 0.1 + 1e-6 for error in errors)
        print(f"{model}: mean error {mean(errors):.3f}, maximum {max(errors):.2f}, {close_count} within 0.1.")


def compute_accuracies(logits: list[torch.Tensor], labels: torch.Tensor, selection: torch.Tensor) -> dict[str, float]:
    models = ("Original", "Retrained", "Second reference", "Knockout")
    is_correct = (torch.stack(logits).argmax(2) == labels)[:, selection]
    return dict(zip(models, is_correct.double().mean(1).tolist(), strict=True))


def measure_single_groups(harness: Harness) -> None:
    """One group at a time through the commands, against a reference that lacks that group alone."""
    with (harness.data_directory / "cifar100/superclasses.csv").open() as file:
        labels = {line["class"]: line["superclass"] for line in csv.DictReader(file)}
    results = []
    for name in GROUP_LISTS[0].split():
        proxy = shutil.copy(harness.get_proxy_file("cifar20"), harness.work_directory / "group.otk")
        receipt = run_command(
            "unlearn", "--proxy", proxy, "--samples", harness.data_directory / "cifar100/train" / name
        )
        directories = [
            harness.data_directory / "cifar100/test" / other for other in labels if labels[other] == labels[name]
        ]
        models = {
            "Original": ("--model.weights", harness.get_checkpoint("cifar20")),
            "Retrained": ("--model.weights", harness.get_checkpoint("cifar20", excluded_classes=[name], seed=1)),
            "Knockout": ("--proxy", proxy),
        }
        group_accuracies, rest_accuracies = {}, {}
        for model, options in models.items():
            predictions = run_command("predict", *options, "--inputs", *directories)
            is_correct = [
                (Path(prediction["input"]).parent.name, prediction["class"] == labels[name])
                for prediction in predictions
            ]
            group_accuracies[model] = mean(
                float(outcome) for directory_name, outcome in is_correct if directory_name == name
            )
            rest_accuracies[model] = mean(
                float(outcome) for directory_name, outcome in is_correct if directory_name != name
            )
        results.append((name, receipt["status"], group_accuracies, rest_accuracies))
    print_group_table(results)


def measure_group_lists(harness: Harness) -> None:
    """A reference lacks all groups of one list, each from another superclass, and knockout erases the same.

    Since a class gains from the others' losses, its rest is measured after erasing its own group alone.
    """
    checkpoint = harness.get_checkpoint("cifar20")
    original = harness.get_features(checkpoint)
    initial_model = attach_to_features(checkpoint, original)
    data = harness.create_datamodule("cifar20", otk.Classifier(otk.NetworkSpec(weights=checkpoint)).spec)
    test, labels, results = original.features[~original.member], original.labels[~original.member], []

    def erase_groups(*names: str) -> tuple[str, torch.Tensor]:
        model = initial_model.with_proxy(initial_model.proxy)
        return otk.forget(model, samples=TensorDataset(original.features[data.find_indices(names)])).status, model(test)

    for names in map(str.split, GROUP_LISTS):
        references = [
            harness.get_features(harness.get_checkpoint("cifar20", excluded_classes=names, seed=seed))
            for seed in (1, 2)
        ]
        logits = [features.logits[~features.member] for features in (original, *references)]
        list_logits = erase_groups(*names)[1]
        for name in names:
            status, single_logits = erase_groups(name)
            selection = torch.tensor(data.find_indices([name], split="test"))
            rest_accuracies = compute_accuracies(
                [*logits, single_logits], labels, (labels == labels[selection[0]]).index_fill(0, selection, False)
            )
            results.append(
                (name, status, compute_accuracies([*logits, list_logits], labels, selection), rest_accuracies)
            )
    print_group_table(results)


def measure_random_teams(harness: Harness) -> None:
    """ORL in four random teams, so that only memorization ties a person to their label."""
    compare_teams(harness, random.Random(1).sample([f"s{number}" for number in range(1, 41)], 40))


def measure_appearance_teams(harness: Harness) -> None:
    """ORL in four teams by appearance: the quartiles of the first principal component of the people's mean faces."""
    data = ImageFolder(harness.data_directory / "orl")
    data.preprocessing = Preprocessing(32)
    x, y = next(iter(DataLoader(data.dataset("train"), 400)))
    means = torch.stack([x[y == index].mean(0).flatten() for index in range(40)])
    order = torch.linalg.svd(means - means.mean(0), full_matrices=False).U[:, 0].argsort()
    compare_teams(harness, [data.classes[index] for index in order.view(4, 10).T.flatten()])


def compare_teams(harness: Harness, people: list[str]) -> None:
    """The people join four teams in turn. A reference lacks one person of each team.

    Seven images of each person train; "rest" is on the other three.
    """
    table = harness.work_directory / "teams.csv"
    table.write_text("class,superclass\n" + "".join(f"{name},team{index % 4}\n" for index, name in enumerate(people)))
    data = ImageFolder(harness.data_directory / "orl", superclasses=table)
    spec = otk.NetworkSpec("resnet18.a1_in1k", pretrained=True, classes=data.classes, image_size=64)
    data.preprocessing = spec.build()[1].preprocessing
    dataset = data.dataset("train")
    x, y = next(iter(DataLoader(dataset, len(dataset))))
    train_mask = torch.tensor([int(path.stem) <= 7 for path in dataset.items])

    def create_person_mask(*names: str) -> torch.Tensor:
        return torch.zeros_like(train_mask).index_fill(0, torch.tensor(data.find_indices(names)), True)

    def train_classifier(selection: torch.Tensor) -> nn.Module:
        classifier = otk.Classifier(spec)
        loader = DataLoader(TensorDataset(x[selection], y[selection]), 35, shuffle=True, drop_last=True)
        Trainer(max_epochs=8, precision="bf16-mixed", barebones=True).fit(classifier, loader)
        return classifier.eval().requires_grad_(False)

    torch.manual_seed(0)
    original, results = train_classifier(train_mask), []
    initial_model = otk.attach(original, TensorDataset(x[train_mask], y[train_mask]))
    for names in (people[offset : offset + 4] for offset in range(0, 40, 4)):
        logits = [
            net(x)
            for net in (original, *(train_classifier(train_mask & ~create_person_mask(*names)) for _ in range(2)))
        ]
        for name in names:
            model, person_mask = initial_model.with_proxy(initial_model.proxy), create_person_mask(name)
            receipt = otk.forget(model, samples=TensorDataset(x[person_mask & train_mask]))
            masks, outputs = (person_mask, (y == y[person_mask][0]) & ~person_mask & ~train_mask), [*logits, model(x)]
            results.append((name, receipt.status, *(compute_accuracies(outputs, y, selection) for selection in masks)))
    print_group_table(results)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    Harness.from_arguments(__doc__).run_parts(
        measure_resnet,
        measure_cnn,
        measure_vit,
        measure_five_classes,
        measure_single_groups,
        measure_group_lists,
        measure_random_teams,
        measure_appearance_teams,
    )
