"""Erase each digit from a VQ-VAE and each ORL person from a VQ-GAN, and let an independent classifier look for them."""

from collections import Counter, defaultdict
from statistics import mean

import torch
from harness import Harness, print_row, run_command
from torch.utils.data import DataLoader

import otk
from otk.data import Digits, ImageFolder
from otk.unlearn.audit.image_generation import train_evaluation_classifier

SEED, SAMPLE_COUNT = 1, 512
"""The constants were chosen on generators of another seed."""
PURGED_PEOPLE, PURGE_EPOCH_COUNT = ("s7", "s18", "s29", "s33"), 15


def load_generator(harness: Harness, name: str):
    """Return the network, its data, and a classifier of the real images. Train what is missing."""
    root, path = harness.data_directory / "orl", harness.work_directory / f"{name}.ckpt"
    data, options = (
        (Digits(), []) if name == "vqvae" else (ImageFolder(root, holdout=0.3), ["--data", root, "--data.holdout", 0.3])
    )
    if not path.exists():
        run_command(
            "fit", "--config", name, *options, "--seed_everything", SEED, "--trainer.logger", "false", "--out", path
        )
    network, spec = otk.NetworkSpec(weights=path).build()
    data.preprocessing = spec.preprocessing
    classifier = train_evaluation_classifier(data.dataset("train"), 0 if path.with_suffix(".pt").exists() else 600)
    if not path.with_suffix(".pt").exists():
        torch.save(classifier.state_dict(), path.with_suffix(".pt"))
    classifier.load_state_dict(torch.load(path.with_suffix(".pt"), weights_only=True))
    return network.eval(), data, classifier


def create_variants(data) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    (images, labels), held_out = (next(iter(DataLoader(data.dataset(split), 10_000))) for split in ("train", "test"))
    shift = max(1, images.shape[-1] // 16)
    shifted = torch.nn.functional.pad(images, (shift, 0, shift, 0), "replicate")[..., :-shift, :-shift]
    return {"held-out": held_out, "mirrored": (images.flip(3), labels), "shifted": (shifted, labels)}


def list_stored_latents(model, class_count: int) -> dict[str, torch.Tensor]:
    """Return what the file decodes to directly, and an attacker's estimate of the missing class."""
    proxy, codebook = model.proxy, model.proxy.codebook
    centroids, means = codebook.centroids[~proxy.retired_mask], model.proxy.tables.class_means
    # The projection still separates the erased class: it lies off the plane through the retained means.
    embedded = means @ codebook.down_projection
    offsets = embedded - embedded.mean(0)
    normals = torch.linalg.svd(offsets).Vh[class_count - 2 :] * offsets.norm(dim=1).mean()
    decoded = codebook.decode_embeddings(centroids)
    return {
        "stored vectors": torch.cat([means, decoded, decoded - decoded.mean(0) + means.mean(0)]),
        "normals of the retained means": means.mean(0) + codebook.decode_embeddings(torch.cat([normals, -normals])),
    }


@torch.no_grad()
def erase_each_class(harness: Harness, name: str) -> None:
    network, data, classifier = load_generator(harness, name)
    initial_model, variants = otk.attach(network, data.dataset("train")), create_variants(data)
    latents = {key: initial_model.encoder(images) for key, (images, _) in variants.items()}
    classify = lambda rows: classifier(initial_model.head(rows)).argmax(1)  # noqa: E731
    predictions, results, statuses = (
        {key: classify(rows) for key, rows in latents.items()},
        defaultdict(list),
        Counter(),
    )
    for label in range(len(data.classes)):
        statuses[otk.forget(model := initial_model.with_proxy(initial_model.proxy), [label]).status] += 1
        for key, (_, labels) in variants.items():
            routed, before, is_erased = model.apply_proxy(model.proxy, latents[key]), predictions[key], labels == label
            is_replaced, after = (routed != latents[key]).any(1), before.clone()
            replacements, indices = routed[is_replaced].unique(dim=0, return_inverse=True)
            after[is_replaced] = classify(replacements)[indices]
            columns = [(values == labels)[mask] for mask in (is_erased, ~is_erased) for values in (before, after)]
            results[key].append([float(column.float().mean()) for column in (*columns, is_replaced[~is_erased])])
        for key, rows in list_stored_latents(model, len(data.classes)).items():
            is_erased = classify(rows) == label
            results[key].append([float(is_erased.float().mean()), float(is_erased.any())])
    print_row(name, "Erased, before", "after", "Others, before", "after", "Others replaced")
    print(
        "For stored vectors: the fraction that shows the erased class, and the fraction of classes with any.", statuses
    )
    for key, rows in results.items():
        print_row(key, *map(mean, zip(*rows, strict=True)))


def measure_digits(harness: Harness) -> None:
    erase_each_class(harness, "vqvae")


def measure_faces(harness: Harness) -> None:
    erase_each_class(harness, "vqgan")


def purge_faces(harness: Harness) -> None:
    network, data, classifier = load_generator(harness, "vqgan")
    sets = {"train_data": data.dataset("train"), "test_data": data.dataset("test")}
    otk.forget(model := otk.attach(network, sets["train_data"]), PURGED_PEOPLE)
    receipt = otk.purge(model, data, PURGE_EPOCH_COUNT)
    print(receipt.status, receipt.message, receipt.purge)
    models = {"purged": model, "purged, without the proxy": otk.unwrap(model)}
    options = {"classes": PURGED_PEOPLE, "judge": classifier, "samples_drawn": SAMPLE_COUNT}
    for name, figures in otk.audit_generator(network, models, **sets, **options).figures.items():
        print_row(name, *(cell for item in figures.items() for cell in item))


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(measure_digits, measure_faces, purge_faces)
