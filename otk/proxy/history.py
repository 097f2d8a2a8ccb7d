"""The hash chain of a proxy's receipts. Adding one, and saving it, takes about as long however many there are."""

import json
import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Self

from blake3 import blake3

Entry = dict[str, Any]
BLOCK_LENGTH = 32
"""The number of receipts that are compressed together, once."""


class History(list[Entry]):
    """The receipts, oldest first. Neither it nor an entry is ever modified.

    Attributes:
        blocks: All but the last few receipts, compressed.
        purges: The receipts of purges. Only those that succeeded are recorded.
        attempts: The receipts of requests, by the request's digest.
    """

    def __init__(self, entries: Iterable[Entry] = (), blocks: Sequence[bytes] = ()) -> None:
        super().__init__(entries)
        self.blocks, self.purges, self.attempts = tuple(blocks), tuple[Entry, ...](), dict[str, tuple[Entry, ...]]()
        self._index_entries(self)

    @classmethod
    def from_parts(cls, blocks: Sequence[bytes], tail: Sequence[Entry], key: str) -> Self:
        """Decompress, and raise a ValueError that names the first receipt which was altered, moved or follows a gap."""
        entries: list[Entry] = []
        for block in blocks:
            entries += _read_block(block, entries[-1]["hash"] if entries else key, len(entries))
        _verify_entries(tail, entries[-1]["hash"] if entries else key, len(entries))
        return cls([*entries, *tail], blocks)

    @property
    def tail(self) -> list[Entry]:
        """The receipts that are in no block. They include the last one."""
        return self[BLOCK_LENGTH * len(self.blocks) :]

    def append_receipt(self, entry: Entry, key: str) -> Self:
        """Return a history with one more entry, whose hash covers all earlier ones. The chain starts from `key`."""
        history = type(self)()
        history.extend(self)
        history.append(entry | {"hash": _hash_entry(self[-1]["hash"] if self else key, entry)})
        history.blocks, history.purges, history.attempts = self.blocks, self.purges, self.attempts.copy()
        history._index_entries(history[-1:])
        return history

    def starts_with(self, length: int, last_entries: Sequence[Entry]) -> bool:
        """Whether it continues the history of this `length` that ends with `last_entries`."""
        return not length or (length <= len(self) and self[length - 1]["hash"] == last_entries[-1]["hash"])

    def _index_entries(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if "digest" in entry:
                self.attempts[entry["digest"]] = (*self.attempts.get(entry["digest"], ()), entry)
            if entry.get("purge"):
                self.purges += (entry,)
        for start in range(BLOCK_LENGTH * len(self.blocks), len(self) - BLOCK_LENGTH, BLOCK_LENGTH):
            *others, last = self[start : start + BLOCK_LENGTH]  # the last hash covers the others, which are omitted
            self.blocks += (zlib.compress(json.dumps([*map(_remove_hash, others), last]).encode()),)


@lru_cache(1024)  # a server reads its file again after each request that another process has served
def _read_block(block: bytes, previous_hash: str, start: int) -> list[Entry]:
    *others, last = json.loads(zlib.decompress(block))
    for entry in others:
        entry["hash"] = previous_hash = _hash_entry(previous_hash, entry)
    _verify_entries([last], previous_hash, start + len(others))
    return [*others, last]


def _verify_entries(entries: Sequence[Entry], previous_hash: str, start: int) -> None:
    for number, entry in enumerate(entries, start + 1):
        if entry.get("hash") != _hash_entry(previous_hash, entry):
            raise ValueError(f"receipt {number} does not follow from those before it")
        previous_hash = entry["hash"]


def _hash_entry(previous_hash: str, entry: Entry) -> str:
    return blake3((previous_hash + json.dumps(_remove_hash(entry), sort_keys=True)).encode()).hexdigest()


def _remove_hash(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if key != "hash"}
