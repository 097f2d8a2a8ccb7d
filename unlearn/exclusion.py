"""`otk.filter_erased`: keep erased data out of later training."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from otk.data.batches import ITEM_KEYS
from otk.data.class_names import find_class_names
from otk.data.identities import Names
from otk.data.loader import BatchReader, Data
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.io.storage import resolve_proxy
from otk.proxy import Proxy
from otk.proxy.sample_index import isin_sorted
from otk.proxy.sample_ledger import NO_NAME, SampleRows
from otk.tasks import TASKS
from otk.tasks.proxied_model import ProxiedModel


def filter_erased(
    model: ProxiedModel | str | Path, dataset: Data, ids: Names | None = None, subjects: Names | None = None
) -> Subset[Any]:
    """Return the samples of `dataset` that no request has named, by class, id, subject or content.

    The result keeps their ids and subjects, so that `otk.attach` finds them.

    Args:
        model: A proxied model, or the path of its file.
        dataset: A map-style Dataset or DataLoader. If it is augmented, or preprocessed otherwise than at attach, its
            samples must have ids.
        ids: As for `otk.attach`.
        subjects: As for `otk.attach`.
    """
    return filter_dataset(resolve_proxy(model), resolve_splits(dataset).train, ids, subjects)


def filter_dataset(proxy: Proxy, dataset: Data, ids: Names | None, subjects: Names | None) -> Subset[Any]:
    """Do what `filter_erased` does, for this state of a proxy."""
    if (reader := BatchReader(dataset)).indices is None:
        raise OTKError("Samples cannot be selected from an iterable dataset. Use a map-style one.")
    items, dataset = reader.dataset, TASKS[proxy.metadata.task].prepare_data(dataset)
    reader = BatchReader(dataset, description="Identifying")
    assert reader.indices is not None
    (scanner := proxy.create_scanner(reader, ids, subjects)).scan_once()
    rows = SampleRows.from_scanner(proxy.sample_index.key, scanner)
    # Deleting a class's directory changes the labels of the other classes, so the data's own names decide.
    names = find_class_names(dataset) or []
    names = names if set(names) & set(proxy.metadata.classes) else proxy.metadata.classes
    _require_identifiable(proxy, rows, reader)
    retained = (~proxy.ledger.find_erased(rows, names)).nonzero().flatten().tolist()
    subset = Subset(items, [reader.indices[index] for index in retained])
    for kind in ITEM_KEYS:
        if sample_names := scanner.get_names(kind):
            setattr(subset, f"sample_{kind}", [sample_names[index] for index in retained])
    return subset


def _require_identifiable(proxy: Proxy, rows: SampleRows, reader: BatchReader) -> None:
    """Refuse augmented data, in which an erased sample without a name would pass as a new one."""
    ledger, listed = proxy.ledger, proxy.ledger.rows
    labels = [label for label, name in enumerate(proxy.metadata.classes) if name in ledger.requested_classes]
    erased = listed.select_rows(ledger.erased_mask & ~torch.isin(listed.labels, torch.tensor(labels)))
    has_ids = (erased.ids != NO_NAME) & bool(rows.ids.all())
    has_subjects = isin_sorted(erased.subjects.contiguous(), ledger.requested_hashes) & bool(rows.subjects.any())
    is_same_data = bool(isin_sorted(rows.contents, listed.contents).any())
    if has_subjects.all() or ((has_ids | has_subjects).all() and torch.isin(rows.ids, listed.ids).any()):
        return
    reader.require_repeatable()
    if not (is_same_data or (has_ids | has_subjects).all()):
        warnings.warn(
            "No sample equals one from attach. If the data is not all new, erased samples have passed the filter: "
            "give it the preprocessing or the `ids` that attach had.",
            stacklevel=4,
        )
