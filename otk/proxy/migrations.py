"""Convert the entries of a proxy file from each earlier format to the next."""

import math
from dataclasses import replace
from typing import Any

import torch

from otk.proxy.base import Proxy
from otk.proxy.detectors import Detectors
from otk.proxy.images import ImageProxy, normalize_codebook
from otk.proxy.ledger import UNMATCHED_LABEL
from otk.proxy.sample_ledger import State
from otk.proxy.statistics import MIN_GROUP_COUNT
from otk.proxy.triggers import Triggers

_POINTS_PER_TOKEN = 8


def migrate_format_1(entries: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no tombstones and no guards. Its receipts stay as they are, since their hashes cover them."""
    requested = {name for receipt in entries["history"] for name in receipt.get("classes", ())}
    is_requested = torch.tensor([name in requested for name in entries["binding.classes"]])
    is_empty = entries["members.labels"].bincount(minlength=len(is_requested)) == 0
    no_rows = torch.empty(0, len(entries.get("causal", ())), dtype=torch.float32)
    return entries | {
        "version": 2,
        "members.requested_classes": is_requested & is_empty,
        "tombstones.fingerprints": torch.empty(0, dtype=torch.int64),
        "tombstones.labels": torch.empty(0, dtype=torch.int32),
        "guards.classes": torch.empty(0, dtype=torch.int64),
        **{key: no_rows.clone() for key in ("guards.erased", "guards.remaining")},
    }


def migrate_format_2(entries: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has no ledger. It is derived from the fingerprints, without ids and subjects."""
    tombstones, tombstone_labels = entries["tombstones.fingerprints"], entries["tombstones.labels"]
    was_held, held_count = tombstone_labels != UNMATCHED_LABEL, len(entries["members.labels"])
    contents, order = torch.cat([entries["members.fingerprints"], tombstones[was_held]]).sort(stable=True)
    requested = zip(entries["binding.classes"], entries["members.requested_classes"].tolist(), strict=True)
    return entries | {
        **(_convert_language_codebook(entries) if entries["binding.task"] == "language" else {}),
        "version": 3,
        "squared_radius": None,
        "binding.purged_weights": None,
        "binding.is_purged": False,
        "binding.input_shape": None,
        "rows.contents": contents,
        "rows.labels": torch.cat([entries["members.labels"], tombstone_labels[was_held]])[order],
        "rows.names": contents.new_empty(len(contents), 0),
        "ledger.states": torch.where(order < held_count, State.RETAINED, State.ERASED).byte(),
        "ledger.requested_hashes": tombstones.unique(),
        "ledger.requested_classes": sorted(name for name, is_requested in requested if is_requested),
        "ledger.untracked_count": int(entries["members.sealed"].sum()) - len(contents),
    }


def migrate_format_3(entries: dict[str, Any]) -> dict[str, Any]:
    """Format 3 compresses no receipts."""
    return entries | {"version": 4, "history.blocks": torch.empty(0, dtype=torch.uint8), "history.block_sizes": []}


def complete_migration(proxy: Proxy) -> Proxy:
    """Drop the vectors that an earlier format kept of a generator's erased images."""
    if not isinstance(proxy, ImageProxy):
        return proxy
    statistics = replace(proxy.statistics, sums=proxy.statistics.sums[:0].clone(), min_count=math.inf)
    return replace(proxy, codebook=normalize_codebook(proxy.codebook), statistics=statistics).drop_retired_tokens()


@torch.random.fork_rng(devices=[])
def _convert_language_codebook(entries: dict[str, Any]) -> dict[str, Any]:
    """Fit detectors to points around the centroids, which are then dropped, since they decode to parts of values."""
    torch.default_generator.manual_seed(0)
    centroids, cells, classes = (entries[key] for key in ("codebook.addresses", "statistics.cells", "binding.classes"))
    cell_counts = torch.zeros(len(classes), len(centroids)).put_(cells, entries["statistics.sealed_mass"].float())
    counts = entries["members.labels"].bincount(minlength=len(classes))
    # The file does not say which erased class or group a retired token belonged to, so they form one further class.
    is_retired = entries["retired"].index_fill(0, entries["retired_cells"] % len(centroids), True)
    labels = cell_counts.argmax(0).masked_fill(is_retired, len(classes)).repeat(_POINTS_PER_TOKEN)
    variance = entries["codebook.temperature"] / (entries["settings.temperature"] or 0.1) / centroids.shape[1]
    points = centroids.repeat(_POINTS_PER_TOKEN, 1) + torch.randn(len(labels), centroids.shape[1]) * variance**0.5
    replacement = (entries["class_sums"].sum(0) / counts[counts > MIN_GROUP_COUNT].sum().clamp(min=1)).float()
    detectors = Detectors.fit(points, labels, len(classes) + bool(is_retired.any()), replacement)
    weight = entries["codebook.down"] @ detectors.weight
    detectors = replace(detectors, weight=weight, bias=detectors.bias - entries["codebook.centre"] @ weight)
    for receipt in entries["history"]:  # a repeated request reports what the first one measured
        for label in map(classes.index, receipt.get("classes_erased", ())):
            detectors.blocked_fractions[label, label] = receipt["check"]["forgotten"]
    parts = {"detectors": detectors, "triggers": Triggers.create_empty()}
    return {f"{prefix}.{name}": value for prefix, part in parts.items() for name, value in vars(part).items()}
