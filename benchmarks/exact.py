"""Exact mode on frozen ImageNet ResNet-18 features at 64×64, beside a tuned logistic probe."""

import shutil
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from harness import Harness, measure_median_times, print_row, run_command
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch.utils.data import Subset, TensorDataset

import otk
from otk import metrics
from otk.data.images import find_images

SPEC = otk.NetworkSpec("resnet18.a1_in1k", pretrained=True, image_size=64, classes=[str(index) for index in range(100)])
IDENTITY_ENCODER = (torch.nn.Identity(), None)


def load_frozen_features(harness: Harness, dataset: str) -> list[torch.Tensor]:
    """Training features and labels, then test features and labels."""
    path = harness.work_directory / f"{dataset}-frozen.npz"
    if not path.exists():
        net = otk.Classifier(SPEC)
        data = harness.create_datamodule(dataset, net.spec)
        with torch.autocast("cpu", torch.bfloat16):
            otk.extract(net, data.dataset("train"), data.dataset("test")).save(path)
    extracted = otk.Features.load(path)
    return [
        column[mask]
        for mask in (extracted.member, ~extracted.member)
        for column in (extracted.features, extracted.labels)
    ]


def compute_margins(model: otk.ProxiedModel, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    logits = model(x)
    label_mask = F.one_hot(y, logits.shape[1]).bool()
    return logits[label_mask] - logits.masked_fill(label_mask, -torch.inf).logsumexp(1)


def compare_with_probe(harness: Harness, dataset: str) -> None:
    print_row(
        "Data",
        "Exact",
        "Tuned probe",
        "Its C",
        "Refit s",
        *(f"{count} samples ms (times faster)" for count in (1, 10, 100)),
    )
    x, y, test_x, test_y = load_frozen_features(harness, dataset)
    model, scaler = (
        otk.attach(IDENTITY_ENCODER, TensorDataset(x, y), "exact", trained_on_other_data=True),
        StandardScaler().fit(x),
    )
    probes = {c: LogisticRegression(C=c, max_iter=1000) for c in (0.003, 0.01, 0.03)}
    times = measure_median_times(
        1, *(lambda probe=probe: probe.fit(scaler.transform(x), y) for probe in probes.values())
    )
    # The probe is tuned on the test set itself, which can only favor it.
    scores = [probe.score(scaler.transform(test_x), test_y) for probe in probes.values()]
    best_index, exact_accuracy = int(np.argmax(scores)), float(metrics.accuracy(model(test_x), test_y))
    order = iter(torch.randperm(len(x)).tolist())
    requests = [
        lambda n=n: otk.forget(model, samples=TensorDataset(x[[next(order) for _ in range(n)]])) for n in (1, 10, 100)
    ]
    speeds = [
        f"{1000 * seconds:.0f} ({times[best_index] / seconds:.0f})" for seconds in measure_median_times(9, *requests)
    ]
    print_row(
        dataset,
        f"{exact_accuracy:.4f}",
        f"{scores[best_index]:.4f}",
        list(probes)[best_index],
        times[best_index],
        *speeds,
    )


def measure_cifar10(harness: Harness) -> None:
    compare_with_probe(harness, "cifar10")


def measure_cifar100(harness: Harness) -> None:
    compare_with_probe(harness, "cifar100")


def measure_equality(harness: Harness) -> None:
    """1,000 requests on real images, so that the encoder's rounding in batches of other sizes counts.

    `add` skips each sample that a request has named, so only the others can become held.
    """
    net = otk.Classifier(replace(SPEC, classes=SPEC.classes[:10])).eval()
    data, rng = harness.create_datamodule("cifar10", net.spec), np.random.default_rng(0)
    pool = Subset(data.dataset("train"), range(0, 50_000, 8))
    held_mask, requested_mask = rng.random(len(pool)) < 0.8, np.zeros(len(pool), bool)
    model = otk.attach(net, Subset(pool, np.flatnonzero(held_mask)), "exact", trained_on_other_data=True)
    for _ in range(1000):
        indices, is_addition = rng.choice(len(pool), rng.choice([1, 2, 5, 20]), replace=False), rng.random() < 0.4
        (otk.add if is_addition else otk.forget)(model, samples=Subset(pool, indices))
        requested_mask[indices] |= not is_addition
        held_mask[indices] = ~requested_mask[indices]
    fresh = otk.attach(net, Subset(pool, np.flatnonzero(held_mask)), "exact", trained_on_other_data=True)
    inputs = torch.stack([data.dataset("test")[index][0] for index in range(0, 10_000, 50)])
    difference = (model(inputs) - fresh(inputs)).abs().max() / fresh(inputs).abs().max()
    print(f"Largest difference of logits, over the largest logit: {difference:.1e}")
    print(f"CKA: {metrics.cka(model.features(inputs), fresh.features(inputs)):.9f}")


def run_likelihood_ratio_attack(harness: Harness) -> None:
    """LiRA with 16 shadow models and pooled variances, on halves of 10,000 CIFAR-100 samples."""
    x, y = (column[::5] for column in load_frozen_features(harness, "cifar100")[:2])
    generator = torch.Generator().manual_seed(0)
    shadow_masks = torch.rand(16, len(x), generator=generator).argsort(0) < 8
    member, targets = (torch.rand(len(x), generator=generator) < fraction for fraction in (0.5, 0.2))

    def fit_head(mask: torch.Tensor) -> otk.ProxiedModel:
        return otk.attach(IDENTITY_ENCODER, TensorDataset(x[mask], y[mask]), "exact", trained_on_other_data=True)

    shadows, model, distributions = (
        torch.stack([compute_margins(fit_head(mask), x, y) for mask in shadow_masks]),
        fit_head(member),
        [],
    )
    for mask in (shadow_masks, ~shadow_masks):
        mean = (shadows * mask).sum(0) / mask.sum(0)
        distributions.append(torch.distributions.Normal(mean, (shadows - mean)[mask].std()))
    print_row("When", "Targets", "AUC", "True positives at 1 % false positives")
    for stage in ("before", "after"):
        score = (
            distributions[0].log_prob(compute_margins(model, x, y))
            - distributions[1].log_prob(compute_margins(model, x, y))
        )[targets]
        values = (
            float(metric(score, member[targets])) for metric in (metrics.membership_auc, metrics.true_positive_rate)
        )
        print_row(stage, len(score), *values)
        otk.forget(model, samples=TensorDataset(x[targets & member]))


def measure_recipe(harness: Harness) -> None:
    """The recipe `exact`, on every tenth training image of CIFAR-10 and on all test images."""
    subset_directory, proxy = (
        harness.work_directory / "cifar10-tenth",
        ["--proxy", harness.work_directory / "recipe.otk"],
    )
    for image_path in find_images(harness.data_directory / "cifar10/train")[::10]:
        (subset_directory / image_path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, subset_directory / image_path.parent.name)
    attach_result = run_command("attach", "--config", "exact", "--data", subset_directory, *proxy, "--overwrite")
    test_metrics = run_command(
        "test", *harness.get_data_options("cifar10"), *proxy, "--trainer.precision", "bf16-mixed"
    )
    print_row("Training samples", attach_result["samples"], "Accuracy", f"{test_metrics['test/accuracy']:.4f}")


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(
        measure_cifar10, measure_cifar100, measure_equality, run_likelihood_ratio_attack, measure_recipe
    )
