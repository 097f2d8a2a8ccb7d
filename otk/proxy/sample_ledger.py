"""The ledger of every sample that the weights may hold: who it belongs to, and whether it is erased."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from otk.data.identities import SampleScanner
from otk.data.spellings import fold_name, normalize_name
from otk.errors import OTKError
from otk.proxy.ledger import Tombstones
from otk.proxy.sample_index import SampleIndex, compute_fingerprints, find_rows, isin, isin_sorted

NO_NAME = 0
"""The hash of a missing id or subject."""
_PAIR_MULTIPLIER = 0x2545F4914F6CDD1D


class State(IntEnum):
    """What has happened to a sample."""

    RETAINED = 0
    CONTROL = 1
    """Retained, but left out of the last purge for its check."""
    INHERITED = 2
    """Retained, but absent from the data of the last attach. Earlier weights were trained on it."""
    ERASED = 3
    """Named by a request, and still in the weights."""
    PURGED = 4


def hash_names(key: str, kind: str, names: Sequence[str]) -> Tensor:
    """Hash normalized "ids" or "subjects" to 64 bits. Equal names of two kinds get different hashes."""
    hashes = compute_fingerprints(key, [f"{kind}:{name}".encode(errors="surrogatepass") for name in names])
    return hashes.where(torch.tensor(list(map(bool, names)), dtype=torch.bool), NO_NAME)


def hash_folded_subjects(key: str, subjects: Sequence[str]) -> Tensor:
    """Hash subjects so that spellings which differ only in case, spacing or character variants are equal."""
    folded = {name: fold_name(name) for name in set(subjects)}
    return hash_names(key, "folded subjects", [folded[name] for name in subjects])


class SampleRows(NamedTuple):
    """What identifies each of some samples, as keyed hashes."""

    contents: Tensor
    labels: Tensor
    names: Tensor
    """Three columns: the id, the subject and the folded subject. No columns if no sample has any."""

    @classmethod
    def from_scanner(cls, key: str, scanner: SampleScanner) -> Self:
        """Hash what `scanner` recorded in one pass."""
        ids, subjects, count = scanner.get_names("ids"), scanner.get_names("subjects"), len(scanner.digests)
        names = torch.zeros(count, 3 * bool(ids or subjects), dtype=torch.int64)
        if {len(ids), len(subjects)} - {0, count}:
            raise OTKError("Some batches have an id or a subject and others have none. Give every item the same keys.")
        if ids:
            names[:, 0] = hash_names(key, "ids", ids)
        if subjects:
            names[:, 1], names[:, 2] = hash_names(key, "subjects", subjects), hash_folded_subjects(key, subjects)
        return cls(compute_fingerprints(key, scanner.digests), scanner.labels.int(), names)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of several parts."""
        width = max(part.names.shape[1] for part in parts)
        names = [torch.nn.functional.pad(part.names, (0, width - part.names.shape[1])) for part in parts]
        contents, labels, _ = zip(*parts, strict=True)
        return cls(torch.cat(contents), torch.cat(labels), torch.cat(names))

    def hash_rows(self) -> Tensor:
        """Combine the content, id and subject of each sample."""
        return _hash_columns(self.contents, self.ids, self.subjects)

    def drop_names(self) -> Self:
        """Return these samples without ids and subjects."""
        return self._replace(names=self.names[:, :0])

    def select_rows(self, selection: Tensor) -> Self:
        """Index every column by a mask or by indices."""
        return type(self)(*(column[selection] for column in self))

    @property
    def ids(self) -> Tensor:
        """The hash of each id."""
        return self.names[:, 0] if self.names.shape[1] else torch.zeros_like(self.contents)

    @property
    def subjects(self) -> Tensor:
        """The hash of each subject."""
        return self.names[:, 1] if self.names.shape[1] else torch.zeros_like(self.contents)


@dataclass(frozen=True, eq=False)
class SampleLedger:
    """It outlives the statistics and the weights: a purge and `attach(previous=...)` carry it over."""

    rows: SampleRows
    """In ascending order of content."""
    states: Tensor
    requested_hashes: Tensor
    """The ids, subjects and contents that requests named, whether or not they matched, in ascending order."""
    requested_classes: list[str]
    untracked_count: int
    """The number of samples that were erased in file format 1, which left no trace of them."""

    @classmethod
    def create_empty(cls) -> Self:
        """Return a ledger without samples."""
        empty = torch.empty(0, dtype=torch.int64)
        return cls(SampleRows(empty, empty.int(), empty.view(0, 0)), empty.byte(), empty, [], 0)

    @property
    def erased_mask(self) -> Tensor:
        """A mask of the rows that a request has named, purged or not."""
        return self.states >= State.ERASED.value

    @property
    def has_named_requests(self) -> bool:
        """Whether a request named an id or a subject."""
        return not isin_sorted(self.requested_hashes, self.rows.contents).all()

    def add_rows(self, rows: SampleRows) -> Self:
        """Return a ledger that lists these samples as retained, unless it lists them as erased."""
        own, states = self.rows, self.states
        if len(states):
            is_named = rows.names.any(1)
            is_listed = isin(own.hash_rows(), rows.hash_rows()) | isin(own.contents, rows.contents[~is_named])
            states = states.masked_fill(is_listed & ~self.erased_mask, State.RETAINED)
            is_new = ~isin(rows.hash_rows(), own.hash_rows()) & (is_named | ~isin(rows.contents, own.contents))
            rows = rows.select_rows(is_new)
        merged = SampleRows.concatenate([own, rows])
        order = merged.contents.argsort(stable=True)
        states = torch.cat([states, states.new_zeros(len(rows.contents))])
        return replace(self, rows=merged.select_rows(order), states=states[order])

    def replace_states(self, row_mask: Tensor, state: State) -> Self:
        """Return a ledger in which the rows in `row_mask` have this state."""
        return replace(self, states=self.states.masked_fill(row_mask, state))

    def find_named_rows(self, ids: Tensor, subjects: Tensor) -> tuple[Tensor, int]:
        """Return a mask of the rows with these distinct hashes, and how many of the hashes match no row."""
        rows, mask, unmatched_count = self.rows, torch.zeros_like(self.states, dtype=torch.bool), 0
        for hashes, name in ((ids, "ids"), (subjects, "subjects")):
            if len(hashes):
                mask |= (is_match := isin(column := getattr(rows, name), hashes))
                unmatched_count += len(hashes) - len(column[is_match].unique())
        return mask, unmatched_count

    def find_path_ids(self, key: str, paths: Sequence[Path]) -> list[str | None]:
        """Return for each path its longest suffix that is the id of a sample, if any is."""
        if not self.rows.ids.any():
            return [None] * len(paths)
        parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
        suffixes = [
            (index, normalize_name("/".join(p[-n:]))) for index, p in enumerate(parts) for n in range(1, len(p))
        ]
        is_known = isin(hash_names(key, "ids", [suffix for _, suffix in suffixes]), self.rows.ids)
        return list(map(dict(compress(suffixes, is_known.tolist())).get, range(len(paths))))

    def find_aliases(self, row_mask: Tensor) -> Tensor:
        """Extend `row_mask` to the rows that list the same sample, from before it got an id or another subject."""
        candidates = self.find_content_rows(self.rows.contents[row_mask])
        rows, selected = self.rows.select_rows(candidates), self.rows.select_rows(row_mask)
        is_alias = isin(*(_hash_columns(part.contents, part.ids) for part in (rows, selected))) & (rows.ids != NO_NAME)
        return row_mask.index_fill(0, candidates[is_alias], True)

    def require_unambiguous(self, subjects: Tensor, folded_subjects: Tensor) -> None:
        """Refuse subjects that the ledger also has in another spelling, unless that is requested too."""
        if len(subjects) and self.rows.names.shape[1]:
            spellings = self.rows.subjects[isin(self.rows.names[:, 2], folded_subjects) & ~self.erased_mask]
            if not isin(spellings, subjects).all():
                raise OTKError(
                    "The training data has a subject that differs from one in `subjects` only in case, spacing or "
                    "character variants. Request each spelling that the data has, or name the samples by `ids`."
                )

    def find_shared_ids(self, rows: SampleRows) -> Tensor:
        """Return a mask of the listed samples whose input equals that of another subject's retained sample."""
        indices = self.find_content_rows(rows.contents)
        listed = self.rows.select_rows(indices)
        is_other = (self.states[indices] < State.INHERITED.value) & (listed.subjects != NO_NAME)
        is_other &= ~isin(listed.subjects, listed.subjects[isin(listed.ids, rows.ids)])
        is_listed = isin(*(_hash_columns(part.contents, part.ids) for part in (rows, listed))) & (rows.ids != NO_NAME)
        return is_listed & isin(rows.contents, listed.contents[is_other])

    def find_content_rows(self, contents: Tensor) -> Tensor:
        """Return the indices of the rows with these contents."""
        return find_rows(self.rows.contents, contents)[0]

    def erase_rows(self, row_mask: Tensor, hashes: Tensor, classes: Sequence[str]) -> Self:
        """Return the ledger after a request that named `hashes` and `classes`, and so the rows in `row_mask`."""
        new_hashes = hashes[~isin_sorted(hashes, self.requested_hashes)].unique()
        indices = torch.searchsorted(self.requested_hashes, new_hashes).numpy()
        return replace(
            self,
            states=self.states.maximum(row_mask.byte() * State.ERASED.value),
            requested_hashes=torch.from_numpy(np.insert(self.requested_hashes.numpy(), indices, new_hashes.numpy())),
            requested_classes=sorted({*self.requested_classes, *classes}),
        )

    def map_labels(self, get_label: Callable[[int], int]) -> Self:
        """Return the ledger for a model whose classes have other indices."""
        labels, inverse = self.rows.labels.unique(return_inverse=True)
        mapped = torch.tensor([get_label(label) for label in labels.tolist()], dtype=torch.int32)
        return replace(self, rows=self.rows._replace(labels=mapped[inverse]))

    def find_erased(self, rows: SampleRows, class_names: Sequence[str]) -> Tensor:
        """Return a mask of the samples that must not be trained on. `class_names` names their labels."""
        erased, retained = (self.rows.select_rows(mask) for mask in (self.erased_mask, self.states < State.INHERITED))
        labels = [label for label, name in enumerate(class_names) if name in self.requested_classes]
        mask = isin(rows.labels, torch.tensor(labels, dtype=torch.int32))
        for column in (rows.contents, rows.ids, rows.subjects):
            mask |= isin_sorted(column.contiguous(), self.requested_hashes)
        # An equal input is another sample if the ledger retains its id, if it has another subject, or while the ledger
        # retains more anonymous copies.
        is_distinct = isin(*(_hash_columns(part.contents, part.ids) for part in (rows, retained)))
        is_distinct &= rows.ids != NO_NAME
        mask |= isin(rows.ids, erased.ids[erased.ids != NO_NAME]) & ~is_distinct
        was_subject_request = isin_sorted(erased.subjects.contiguous(), self.requested_hashes)
        is_distinct |= (rows.subjects != NO_NAME) & ~isin(rows.contents, erased.contents[~was_subject_request])
        is_anonymous = ~mask & ~rows.names.any(1) if self.rows.names.shape[1] else ~mask
        is_distinct[is_anonymous] = _is_within_count(rows.select_rows(is_anonymous), retained)
        return mask | (isin(rows.contents, erased.contents) & ~is_distinct)

    def count_relabeled(self, rows: SampleRows) -> int:
        """Count the samples that the ledger lists only with another label."""
        has_label = isin(*(_hash_columns(part.contents, part.labels) for part in (rows, self.rows)))
        return int((isin_sorted(rows.contents, self.rows.contents) & ~has_label).sum())

    def restore_erased(self, rows: SampleRows) -> Self:
        """Return the ledger after the weights were trained on these erased samples, purged or not."""
        ledger = self.add_rows(rows)
        mask = isin(ledger.rows.hash_rows(), rows.hash_rows())
        return ledger.replace_states(
            mask | ledger.erased_mask & isin(ledger.rows.contents, rows.contents), State.ERASED
        )

    def create_tombstones(self, index: SampleIndex) -> Tombstones:
        """Return the tombstones for a proxy that was fitted without the erased samples."""
        mask = self.erased_mask & ~isin_sorted(self.rows.contents, index.fingerprints)
        return Tombstones(self.rows.contents[mask], self.rows.labels[mask])

    def includes_erasures(self, other: Self) -> bool:
        """Whether all that is erased in `other`, which has the same key, is erased here too."""
        own, others = (part.rows.hash_rows()[part.erased_mask] for part in (self, other))
        has_hashes = isin_sorted(other.requested_hashes, self.requested_hashes).all()
        return bool(has_hashes and isin(others, own).all())


def _hash_columns(*columns: Tensor) -> Tensor:
    combined = columns[0]
    for column in columns[1:]:
        combined = combined * _PAIR_MULTIPLIER + column
    return combined


def _is_within_count(rows: SampleRows, allowed: SampleRows) -> Tensor:
    """Mark the first n copies of each input and label, where `allowed` has n of them."""
    (keys, order), allowed_keys = (
        _hash_columns(part.contents, part.labels).sort(stable=True) for part in (rows, allowed)
    )
    counts = torch.searchsorted(allowed_keys.values, keys, right=True) - torch.searchsorted(allowed_keys.values, keys)
    is_within = torch.arange(len(keys)) - torch.searchsorted(keys, keys) < counts
    return torch.empty_like(is_within).index_copy_(0, order, is_within)
