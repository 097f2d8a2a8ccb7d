"""Record a request in the ledger, which needs neither the samples nor the statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from otk.proxy import Proxy
from otk.proxy.sample_index import isin
from otk.proxy.sample_ledger import SampleLedger, State
from otk.unlearn.request import Request


class LedgerUpdate(NamedTuple):
    """The ledger after a request. The counts are of samples that it named by id or subject, and not by their data."""

    ledger: SampleLedger
    matched_count: int
    already_erased_count: int
    unmatched_count: int
    unblocked_count: int
    """Those that are still in the weights."""
    labels: list[int]
    subtracted_mask: Tensor
    """The rows that it named by their data or their class."""
    purged_contents: Tensor
    purged_classes: Tensor
    """A mask of the classes that it named, and that are purged."""
    has_purged_data: bool


def update_ledger(proxy: Proxy, request: Request) -> LedgerUpdate:
    """Mark all that `request` names as erased."""
    ledger, names = proxy.ledger, proxy.metadata.classes
    rows, states, classes = ledger.rows, ledger.states, torch.tensor(request.classes, dtype=torch.int32)
    content_rows, class_rows = ledger.find_content_rows(request.contents), isin(rows.labels, classes)
    subtracted_mask = class_rows.index_fill(0, content_rows, True)
    purged_classes = torch.zeros(len(names), dtype=torch.bool)
    if len(class_states := states[class_rows]) and class_states.max() == State.PURGED:
        purged_classes[rows.labels[class_rows].long()] = True
        purged_classes[rows.labels[class_rows][class_states != State.PURGED].long()] = False
    row_mask, named_rows, unmatched_count = subtracted_mask, content_rows[:0], 0
    if len(request.ids) or len(request.subjects) or not proxy.has_statistics:
        named_mask, unmatched_count = ledger.find_named_rows(request.ids, request.subjects)
        row_mask = subtracted_mask | ledger.find_aliases(named_mask)
        # Without statistics nothing is subtracted, so samples that come with their data are only recorded too.
        named_rows = named_mask.index_fill(0, content_rows, not proxy.has_statistics).nonzero().flatten()
        unmatched_count += 0 if proxy.has_statistics else int((~isin(request.contents, rows.contents)).sum())
    named_states, named_labels = states[named_rows], rows.labels[named_rows]
    purged_contents = rows.contents[content_rows[states[content_rows] == State.PURGED]]
    hashes = torch.cat([request.contents, request.ids, request.subjects])
    return LedgerUpdate(
        ledger=ledger.erase_rows(row_mask, hashes, [names[label] for label in request.classes]),
        matched_count=int((named_states < State.ERASED).sum()),
        already_erased_count=int((named_states >= State.ERASED).sum()),
        unmatched_count=unmatched_count,
        unblocked_count=int((named_states != State.PURGED).sum()),
        labels=named_labels[named_labels >= 0].unique().tolist(),
        subtracted_mask=subtracted_mask,
        purged_contents=purged_contents,
        purged_classes=purged_classes,
        has_purged_data=bool(len(purged_contents) or purged_classes.any() or (named_states == State.PURGED).any()),
    )
