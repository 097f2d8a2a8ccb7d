"""Split a network, encode its data, and fit a proxy to the features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.data.batches import unpack_batch
from otk.data.class_names import find_class_names
from otk.data.feature_cache import FeatureCache, compute_feature_checksums
from otk.data.identities import Names, SampleScanner
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError, create_unknown_name_error
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network, compute_head_logits, forward_in_chunks, hash_weights
from otk.proxy import FitInputs, get_proxy_type
from otk.proxy.codebook_initialization import create_secret_generator
from otk.proxy.config import ModelMetadata, Settings
from otk.proxy.ledger import Tombstones
from otk.proxy.sample_index import SampleIndex, compute_fingerprints
from otk.proxy.sample_ledger import SampleLedger, SampleRows
from otk.tasks import Task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import Loss
from otk.utilities.devices import get_device, select_compute_device
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import AUTOCAST_DTYPES, Precision, full_precision, get_feature_tolerance

MAX_SAMPLES, MAX_CLASSES = 50_000_000, 10_000
MAX_ROUNDING_ERROR, _PROBE_COUNT = 0.05, 32
"""An encoder whose features change by more under mixed precision runs in float32."""


class ProxyBuilder:
    """Splits a network, and fits a proxy for it. The arguments are those of `attach`."""

    def __init__(
        self,
        net: Network,
        data: Data,
        task: Task,
        settings: Settings,
        classes: Sequence[str] | None,
        spec: NetworkSpec | None,
        context: DistributedContext,
        loss: Loss | None,
        precision: Precision,
    ) -> None:
        if precision not in get_args(Precision):
            raise create_unknown_name_error("`precision`", str(precision), get_args(Precision))
        self.net, self.data, self.settings, self.spec, self.context = net, data, settings, spec, context
        self.task, self.classes, self.loss = task, classes or (spec.classes if spec else None), loss
        self.proxy_type = get_proxy_type(settings.mode, self.task.name)
        self.layers = self.task.find_head(net, data, optional=self.proxy_type.replaces_head)
        self.encoder, head = self.task.split_network(net, self.layers)
        self.head = nn.Identity() if self.proxy_type.replaces_head else head
        self.autocast_dtype = AUTOCAST_DTYPES.get(precision) if self.proxy_type.allows_mixed_precision else None
        self.device = get_device(nn.ModuleList([self.encoder, self.head]))

    def build_model(
        self,
        data: Data,
        key: str,
        ledger: SampleLedger | None = None,
        ids: Names | None = None,
        subjects: Names | None = None,
        subject_fields: Mapping[str, Any] | None = None,
    ) -> ProxiedModel:
        """Fit the proxy to `data`. A `ledger` must list all of `data` as retained; by default one is started.

        `subject_fields` replaces the result of `Task.index_subjects`.
        """
        task, context, head = self.task, self.context, partial(compute_head_logits, self.head)
        known_names = self.classes or find_class_names(data, self.net)
        name_count = len(known_names or ())
        class_count = getattr(self.head, "out_features", name_count) if task.predicts_classes else name_count
        _require_within_limits(len(BatchReader(data).indices or ()), class_count)
        with FeatureCache(select_compute_device(self.device)) as cache, full_precision(self.encoder):
            encoder, tolerance = self._select_encoder(data)
            create_scanner = partial(
                SampleScanner, ids=ids, subjects=subjects, reads_labels=self.proxy_type.has_statistics
            )
            digests, labels, checksums, rows = _encode_data(
                cache, task, encoder, data, context, key, create_scanner, name_count == 1
            )
            if subject_fields is None:
                subject_fields = task.index_subjects(self.encoder, create_scanner(BatchReader(data)), key)
            output_count = None if self.proxy_type.replaces_head else task.count_classes(head, cache.feature_count)
            class_count = (
                output_count or task.count_outputs(self.encoder, self.head, data) or name_count or int(labels.max()) + 1
            )
            _require_within_limits(len(labels), class_count)
            if self.proxy_type.has_statistics:
                _require_class_labels(labels, class_count, self.proxy_type.min_class_count)
            if self.classes and len(self.classes) != class_count:
                raise OTKError(f"Got {len(self.classes)} class names for a model with {class_count} outputs.")
            names = list(map(str, known_names if known_names and name_count == class_count else range(class_count)))
            names = task.resolve_class_names(names)
            if output_count:
                task.check_accuracy(head, cache, context)
            index = SampleIndex.create_empty(class_count, key)
            index = index.add_rows(compute_fingerprints(key, digests), labels, checksums)
            generator = create_secret_generator(digests, self.settings.seed)
            spec = self.spec.to_dict() if self.spec else None
            digest, is_rounded = hash_weights(self.encoder, self.head), encoder is not self.encoder
            inputs = BatchReader(data).read_first_inputs()
            input_shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) and inputs.is_floating_point() else None
            encode_variants = partial(task.encode_variants, self.encoder, data, digests)
            proxy = self.proxy_type.fit(
                FitInputs(
                    cache, digests, head, task.compute_consistency_loss, context, generator, encode_variants, is_rounded
                ),
                settings=self.settings,
                metadata=ModelMetadata(names, digest, tolerance, self.layers, spec, task.name, input_shape=input_shape),
                sample_index=_mark_erased_classes(index, ledger, names) if ledger else index,
                tombstones=ledger.create_tombstones(index) if ledger else Tombstones.create_empty(),
                ledger=ledger or SampleLedger.create_empty().add_rows(rows),
                history=[],
                **subject_fields,
            )
            model = task.proxied_model_type(self.encoder, self.head, proxy)
        model._loss = (self.loss,)
        return model

    def _select_encoder(self, data: Data) -> tuple[nn.Module, float]:
        """Return the encoder in the precision to use, and how far its features may be from a request's."""
        tolerance = get_feature_tolerance(self.encoder)
        if self.autocast_dtype is None:
            return self.encoder, tolerance
        mixed, reader = _AutocastEncoder(self.encoder, self.autocast_dtype), BatchReader(data)
        inputs = unpack_batch(reader.read_first_batch(_PROBE_COUNT))[0]
        expected, actual = (
            F.normalize(forward_in_chunks(encoder, inputs).float()) for encoder in (self.encoder, mixed)
        )
        error = self.context.run_on_rank_zero(lambda: float((actual - expected).norm(dim=1).max()))
        if not error <= MAX_ROUNDING_ERROR:
            return self.encoder, tolerance
        return mixed, max(tolerance, 8 * error, 8 * torch.finfo(self.autocast_dtype).eps)


class _AutocastEncoder(nn.Module):
    def __init__(self, encoder: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoder, self.dtype, self.device_type = encoder, dtype, get_device(encoder).type

    def forward(self, inputs: Any) -> Tensor:
        with torch.autocast(self.device_type, self.dtype):
            return self.encoder(inputs)


def _mark_erased_classes(index: SampleIndex, ledger: SampleLedger, names: Sequence[str]) -> SampleIndex:
    """Keep the classes erased that were requested, or that have lost all of their samples."""
    labels = torch.arange(len(names))
    was_erased, is_retained = (
        torch.isin(labels, ledger.rows.labels[m]) for m in (ledger.erased_mask, ~ledger.erased_mask)
    )
    requested = torch.tensor([name in ledger.requested_classes for name in names])
    return replace(
        index, requested_classes=requested, initial_counts=index.initial_counts + (was_erased & ~is_retained)
    )


def _require_within_limits(sample_count: int, class_count: int) -> None:
    for count, limit, name in ((sample_count, MAX_SAMPLES, "samples"), (class_count, MAX_CLASSES, "classes")):
        if count > limit:
            raise OTKError(f"A proxy takes at most {limit:,} {name}, and there are {count:,}.")


def _encode_data(
    cache: FeatureCache,
    task: Task,
    encoder: nn.Module,
    data: Data,
    context: DistributedContext,
    key: str,
    create_scanner: Callable[[BatchReader], SampleScanner],
    has_single_class: bool,
) -> tuple[list[bytes], Tensor, Tensor, SampleRows]:
    """Fill `cache` with this rank's shard. Return the digests, labels, feature checksums and samples of all ranks."""

    def encode_shard() -> tuple[list[bytes], Tensor, Tensor, SampleRows, int]:
        scanner = create_scanner(reader := BatchReader(data, context, "Encoding"))
        reader.require_repeatable()
        background_data = () if has_single_class else task.create_background_data(encoder, data)
        encode_batch = partial(task.list_rows if has_single_class else task.encode_batch, is_request=False)
        for source in (scanner, *(SampleScanner(BatchReader(other, context)) for other in background_data)):
            cache.encode_batches(encoder, source, encode_batch)
        if reader.indices is None:
            reader.require_repeatable(scanner.digests)
        # As Python floats: small tensors that outlive large ones keep the allocator from reusing gigabytes.
        chunks = cache.iterate_chunks(cache.device)
        checksums = [value for rows, _ in chunks for value in compute_feature_checksums(rows).tolist()]
        rows = SampleRows.from_scanner(key, scanner)
        return cache.digests, cache.labels, torch.tensor(checksums), rows, cache.feature_count

    digests, labels, checksums, rows, widths = zip(*context.gather_results(encode_shard), strict=True)
    cache.feature_count = widths[0]  # a rank without samples does not know it
    all_digests = [digest for shard in digests for digest in shard]
    return all_digests, torch.cat(labels), torch.cat(checksums), SampleRows.concatenate(rows)


def _require_class_labels(labels: Tensor, count: int, min_count: int) -> None:
    if labels.min() < 0 or labels.max() >= count:
        cause = "some are missing or negative" if labels.min() < 0 else f"they reach {int(labels.max())}"
        raise OTKError(f"The data must give (input, label), with labels below the {count} outputs, but {cause}.")
    if count < min_count:
        raise OTKError(f"The model must give one logit per class, for at least two classes, but gives {count}.")
