"""Validate what a request names, and resolve it to class indices and encoded samples."""

import numbers
import operator
import time
import unicodedata
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from otk.data.feature_cache import EncodedBatch, FeatureCache
from otk.data.identities import normalize_names
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError, create_unknown_name_error
from otk.proxy.sample_index import compute_fingerprints, isin_sorted
from otk.proxy.sample_ledger import SampleRows, hash_folded_subjects, hash_names
from otk.tasks import get_task, unwrap_network
from otk.tasks.proxied_model import ProxiedModel
from otk.utilities.devices import get_device, select_compute_device
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import get_feature_tolerance

Classes = Iterable[int | str] | int | str
MAX_REFERENCE_LENGTH = 200
EMPTY_REQUEST_MESSAGE = "The request is empty: name classes, ids or subjects, or give samples."
_NO_HASHES = torch.empty(0, dtype=torch.int64)
_NO_SAMPLES = EncodedBatch([], _NO_HASHES)


class RequestArguments(NamedTuple):
    """What a caller passed to `forget`."""

    classes: Classes | None = None
    samples: Data | None = None
    reference: str | None = None
    ids: Any = None
    subjects: Any = None

    def normalize(self) -> Self:
        """Validate what needs no model, and convert `ids` and `subjects` to lists of strings."""
        validate_reference(self.reference)
        names = {"ids": self.ids, "subjects": self.subjects}
        return self._replace(**{k: [] if v is None else normalize_names(k, v) for k, v in names.items()})  # type: ignore[arg-type]

    @property
    def is_empty(self) -> bool:
        """Whether these normalized arguments name nothing."""
        return self.classes is None and self.samples is None and not (self.ids or self.subjects)


@dataclass(frozen=True, eq=False)
class Request:
    """A validated request, with its samples encoded. It is identical on every rank."""

    classes: list[int] = field(default_factory=list)
    samples: EncodedBatch = _NO_SAMPLES
    reference: str | None = None
    missing_count: int = 0
    """The number of further samples that it named, and that are known not to be in the training data."""
    contents: Tensor = _NO_HASHES
    """The fingerprint of each input behind `samples`, which for a language model has a row per position."""
    ids: Tensor = _NO_HASHES
    subjects: Tensor = _NO_HASHES
    """Both are distinct hashes."""
    start_time: float = field(default_factory=time.perf_counter)

    @classmethod
    @torch.inference_mode(False)
    def from_arguments(cls, model: Any, arguments: RequestArguments, context: DistributedContext) -> Self:
        """Validate the arguments of `forget`, and encode the samples."""
        start_time = time.perf_counter()
        require_proxied(model)
        classes, data, reference, ids, subjects = arguments.normalize()
        indices = [] if classes is None else resolve_class_indices(classes, model.classes)
        if not (indices or ids or subjects) and data is None:
            raise OTKError(EMPTY_REQUEST_MESSAGE)
        get_task(model).require_erasable(indices)
        ledger, key = model.proxy.ledger, model.proxy.sample_index.key
        hashes = {"ids": _NO_HASHES, "subjects": _NO_HASHES}
        for kind, names in (("ids", ids), ("subjects", subjects)):
            if names and not getattr(ledger.rows, kind).any():
                raise OTKError(f"The samples had no {kind} at attach. Attach again with `{kind}` and `previous`.")
            hashes[kind] = hash_names(key, kind, names).unique() if names else _NO_HASHES
        if subjects:
            ledger.require_unambiguous(hashes["subjects"], hash_folded_subjects(key, subjects))
        if data is None:
            return cls(indices, reference=reference, start_time=start_time, **hashes)  # type: ignore[arg-type]
        samples, rows = encode_samples(model, data, context)
        # The statistics cannot tell two users' equal inputs apart, so only a purge can remove one of them.
        if len(samples.digests) == len(rows.contents) and (is_shared := ledger.find_shared_ids(rows)).any():
            hashes["ids"] = torch.cat([hashes["ids"], rows.ids[is_shared]]).unique()
            digests = list(compress(samples.digests, (~is_shared).tolist()))
            samples = EncodedBatch(digests, samples.labels[~is_shared], samples.features[~is_shared])
            rows = rows.select_rows(~is_shared)
        return cls(indices, samples, reference, 0, rows.contents, hashes["ids"], hashes["subjects"], start_time)

    def compute_digest(self, key: str) -> str:
        """Return a keyed hash that is equal for requests which name the same classes and samples."""
        content = repr((self.classes, self.missing_count)).encode() + b"".join(sorted(set(self.samples.digests)))
        content += b"" if self.samples.digests else self.contents.unique().numpy().tobytes()
        content += self.ids.numpy().tobytes() + self.subjects.numpy().tobytes()
        return blake3(content, key=bytes.fromhex(key)).hexdigest(16)


def require_proxied(model: Any) -> None:
    """Refuse anything but a proxied model."""
    if not isinstance(unwrap_network(model), ProxiedModel):
        raise OTKError(f"{type(model).__name__} has no proxy. Call otk.attach(net, train_data) first.")


def validate_reference(reference: Any) -> None:
    """Refuse a reference that cannot be shown as one line of text."""
    is_valid = isinstance(reference, str) and reference.isprintable() and len(reference) <= MAX_REFERENCE_LENGTH
    if reference is not None and not is_valid:
        raise OTKError(f"`reference` must be at most {MAX_REFERENCE_LENGTH} printable characters: {reference!r:.60}.")


def normalize_classes(classes: Classes) -> list[int | str]:
    """Convert one class or many, in any container, to a list of plain indices and names."""
    value: Any = classes.tolist() if hasattr(classes, "tolist") else classes
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    for item in items:
        if isinstance(item, bool) or not (isinstance(item, str) or hasattr(item, "__index__")):
            raise OTKError(f"A class is a name or an index, but got {item!r}.")
    return [str(item) if isinstance(item, str) else operator.index(item) for item in items]


def resolve_class_indices(classes: Classes, names: Sequence[str]) -> list[int]:
    """Resolve classes. An integer is an index; a string is a name or, if no class has that name, an index."""
    names = [unicodedata.normalize("NFC", name) for name in names]
    indices = {item if isinstance(item, int) else _find_class(item, names) for item in normalize_classes(classes)}
    for index in indices:
        if not 0 <= index < len(names):
            raise OTKError(f"There is no class {index}: the indices run from 0 to {len(names) - 1}.")
    return sorted(indices)


def create_forget_mask(
    labels: Tensor,
    classes: Sequence[int],
    samples: Any,
    get_digests: Callable[[], Sequence[bytes]],
    needs_retained_data: bool = True,
) -> Tensor:
    """Return a mask of the training samples in `classes` and `samples`: indices, a mask, or data to match by digest."""
    forget_mask = torch.isin(labels, torch.tensor(classes).long())
    if (indices := convert_indices(samples, len(labels))) is not None:
        forget_mask[indices] = True
    elif samples is not None and (requested := set(BatchReader(samples).compute_digests())):
        if unmatched := requested.difference(train_digests := get_digests()):
            raise OTKError(f"{len(unmatched):,} of the samples are not in train_data. Saved features take indices.")
        forget_mask |= torch.tensor([digest in requested for digest in train_digests], dtype=torch.bool)
    if (forget_mask.all() and needs_retained_data) or not forget_mask.any():
        raise OTKError("The forget set must hold some of the training samples, and not all of them.")
    return forget_mask


def convert_indices(samples: Any, count: int) -> Tensor | None:
    """Return the indices that `samples` holds in any container, or as a mask. Return None if it is data."""
    if isinstance(samples, Tensor) or hasattr(samples, "__array__"):
        values = np.asarray(samples.cpu() if isinstance(samples, Tensor) else samples)
    elif isinstance(samples, list | tuple | range | Set) and all(
        isinstance(i, numbers.Number | np.bool_) or getattr(i, "ndim", 1) == 0 for i in samples
    ):
        values = np.array(list(samples)) if samples else np.empty(0, int)
    else:
        return None
    if values.dtype == bool and values.shape == (count,):
        return torch.from_numpy(np.flatnonzero(values))
    # A row of 0 and 1 for each sample is a mask with the wrong dtype, and not the indices 0 and 1.
    is_mask = values.shape == (count,) and count > 2 and np.isin(values, (0, 1)).all()
    if values.dtype.kind not in "iu" or values.shape[1:] not in ((), (1,)) or is_mask:
        raise OTKError(
            f"`samples` must be data, indices or a boolean mask of {count:,}, not {values.dtype} {values.shape}."
        )
    if ((values < -count) | (values >= count)).any():
        raise OTKError(f"The indices in `samples` do not fit the {count:,} training samples.")
    return torch.from_numpy(values.astype(np.int64).flatten())


def encode_samples(model: ProxiedModel, data: Data, context: DistributedContext) -> tuple[EncodedBatch, SampleRows]:
    """Return the features of the samples of a request or an addition, and what identifies them."""
    if get_feature_tolerance(model.encoder) > model.proxy.metadata.tolerance:
        raise OTKError(
            "The encoder's weights were cast to a lower precision than at attach, so it no longer gives samples "
            "the same features. Load the model as it was, and use mixed precision, which does not cast the weights."
        )
    data = get_task(model).prepare_data(data, model.classes)

    def encode_shard() -> tuple[list[bytes], Tensor, Tensor, SampleRows]:
        scanner, index = model.proxy.create_scanner(BatchReader(data, context, "Encoding")), model.proxy.sample_index
        with FeatureCache(select_compute_device(get_device(model.encoder))) as cache:
            cache.encode_batches(model.encoder, scanner, partial(get_task(model).encode_batch, is_request=True))
            if not isin_sorted(compute_fingerprints(index.key, cache.digests), index.fingerprints).all():
                scanner.reader.require_repeatable(scanner.digests)
            rows = SampleRows.from_scanner(index.key, scanner)
            return cache.digests, cache.labels, cache.select_rows(torch.arange(len(cache))), rows

    if not (shards := [shard for shard in context.gather_results(encode_shard) if len(shard[3].contents)]):
        raise OTKError("The request is empty: its data holds no samples.")
    digests, labels, features, rows = zip(*shards, strict=True)
    samples = EncodedBatch([digest for shard in digests for digest in shard], torch.cat(labels), torch.cat(features))
    return samples, SampleRows.concatenate(rows)


def _find_class(name: str, names: Sequence[str]) -> int:
    matches = [index for index, other in enumerate(names) if other == unicodedata.normalize("NFC", name)]
    if len(matches) > 1:
        raise OTKError(f"The classes {matches} are all called {name!r}. Give the index.")
    # Where names are numbers, a number that is no name is more likely a mistake than an index.
    if not matches and (not name.isdecimal() or any(other.isdecimal() for other in names)):
        raise create_unknown_name_error("class", name, names)
    return matches[0] if matches else int(name)
