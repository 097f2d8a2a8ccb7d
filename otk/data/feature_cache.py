"""Cache the encoder's features for one pass over the data."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.data.identities import SampleScanner
from otk.errors import OTKError
from otk.utilities.devices import CPU, get_memory_budget
from otk.utilities.precision import full_precision

_MAX_CPU_BYTES = 256 * 2**20
CHUNK_ROW_COUNT = 4096
MAX_FEATURE_COUNT = 16_384


class EncodedBatch(NamedTuple):
    """A batch of encoded rows: one per sample, or one per token position for a language model."""

    digests: list[bytes]
    labels: Tensor
    """-1 for unlabeled samples."""
    features: Tensor = torch.empty(0, 0)


class FeatureCache(ExitStack):
    """The digests, labels and float32 features of one process's samples.

    Features stay on `device` up to its memory budget, or 256 MiB on the CPU. The rest spill to an unnamed temporary
    file, which does not outlive the process.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        super().__init__()
        self.digests: list[bytes] = []
        self.labels = torch.empty(0, dtype=torch.int64)
        self.device, self.feature_count = device, 0
        self._free_bytes = _MAX_CPU_BYTES if device == CPU else get_memory_budget(device)
        self._chunks: list[Tensor] = []
        self._spilled_count, self._remainder = 0, list[Tensor]()
        self._file = self.enter_context(tempfile.SpooledTemporaryFile(1))  # noqa: SIM115

    def __len__(self) -> int:
        return len(self.digests)

    @torch.no_grad()
    def encode_batches(
        self, encoder: nn.Module, batches: SampleScanner, encode_batch: Callable[..., EncodedBatch]
    ) -> None:
        """Cache `encode_batch(encoder, inputs, batch)` for all batches, at full precision so that requests agree."""
        labels = [self.labels]
        with full_precision(encoder):
            for inputs, digests, batch_labels in batches:
                rows = encode_batch(encoder, inputs, EncodedBatch(digests, batch_labels))
                self.digests += rows.digests
                labels.append(rows.labels)
                self._remainder.append(rows.features)
                # The first batch is checked at once. After that, the device is awaited once per chunk.
                if len(self) - self._count_stored_rows() >= CHUNK_ROW_COUNT or len(labels) == 2:
                    self._store_remainder()
            self._store_remainder()
        self.labels = torch.cat(labels)

    def iterate_chunks(self, device: torch.device = CPU) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (features, labels) on `device`, in the order in which they were read. Do not modify them."""
        chunks = itertools.chain(self._chunks, map(self._read_chunk, range(self._spilled_count)), self._remainder)
        for features, labels in zip(chunks, self.labels.to(device).split(CHUNK_ROW_COUNT), strict=False):
            yield features.to(device), labels

    def select_rows(self, indices: Tensor, device: torch.device = CPU) -> Tensor:
        """Return the features with these row indices, which are ascending, on `device`."""
        counts = (indices // CHUNK_ROW_COUNT).bincount().tolist()
        selected = torch.empty(len(indices), self.feature_count, dtype=torch.float32, device=self.device)
        parts = (indices % CHUNK_ROW_COUNT).to(self.device).split(counts), selected.split(counts)
        for (features, _), rows, target in zip(self.iterate_chunks(self.device), *parts, strict=False):
            torch.index_select(features, 0, rows, out=target)
        return selected.to(device)

    def _count_stored_rows(self) -> int:
        return (len(self._chunks) + self._spilled_count) * CHUNK_ROW_COUNT

    def _store_remainder(self) -> None:
        """Check the rows that are in no chunk yet, and move all but the last few into chunks."""
        if not self._remainder:
            return
        features = torch.cat([rows.to(self.device, torch.float32) for rows in self._remainder])
        if not features.sum().isfinite() and len(invalid_rows := (~features.isfinite()).any(1).nonzero()):
            index = self._count_stored_rows() + int(invalid_rows[0])
            raise OTKError(f"The encoder returned non-finite features for sample {index}. Check it and the weights.")
        self.feature_count, self._remainder = features.shape[1], []
        if self.feature_count > MAX_FEATURE_COUNT:
            raise OTKError(f"The encoder returns {self.feature_count:,} features. The limit is {MAX_FEATURE_COUNT:,}.")
        for chunk in features.split(CHUNK_ROW_COUNT) if len(features) else ():
            if len(chunk) < CHUNK_ROW_COUNT:
                self._remainder.append(chunk)
            elif chunk.nbytes <= self._free_bytes:
                self._chunks.append(chunk.clone())
                self._free_bytes -= chunk.nbytes
            else:
                self._spill_chunk(chunk)

    def _spill_chunk(self, chunk: Tensor) -> None:
        try:
            self._file.seek(self._spilled_count * chunk.nbytes)
            self._file.write(chunk.cpu().numpy().data)
        except OSError as error:
            raise OTKError(f"Cannot cache the features in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from error
        self._spilled_count += 1

    def _read_chunk(self, index: int) -> Tensor:
        rows = np.empty((CHUNK_ROW_COUNT, self.feature_count), dtype=np.float32)
        self._file.seek(index * rows.nbytes)
        self._file.readinto(rows.data)
        return torch.from_numpy(rows)


def compute_feature_checksums(features: Tensor) -> Tensor:
    """Return one scalar of order 1 per sample, whose change approximates the relative change of its features."""
    direction = torch.arange(features.shape[1], dtype=torch.float64).square().cos().to(features.device, torch.float32)
    return F.normalize(features, dim=1) @ direction
