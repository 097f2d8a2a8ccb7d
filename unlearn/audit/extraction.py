"""Run models over the data, decoding each batch once and passing it once through each distinct encoder."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from otk.data.batches import Inputs, hash_inputs, require_labels
from otk.data.loader import BatchReader, Data, create_pooled_loader
from otk.errors import OTKError
from otk.networks import split
from otk.networks.split import Network
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.audit.activations import HEAD_INPUT, OUTPUT, ActivationRecorder, find_head_module, require_logits
from otk.unlearn.audit.features import Features, share_equal_tensors
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import full_precision

UNMASKED_SUFFIX, ENCODER_ONLY_SUFFIX = ", switch off", ", encoder only"
_BATCHES_PER_TRANSFER, _CHUNK_SIZE, _ROWS_PER_COLLECTIVE = 64, 512, 2**14
_DIGEST_SIZE, _MODELS_PER_PASS = 32, 8
_TRAINING_TIMEOUT = timedelta(days=30)
Activations = dict[str, Tensor]
Views = dict[str, tuple[Tensor, Tensor, Activations]]
"""Features, logits and intermediate activations, by the suffix of the entry's name."""


@dataclass
class EncoderRunner:
    """Collects an encoder's outputs, and synchronizes with its device once per `_BATCHES_PER_TRANSFER` batches."""

    recorder: ActivationRecorder
    probe_output: Tensor
    cpu_outputs: list[Tensor] = field(default_factory=list)
    device_outputs: list[Tensor] = field(default_factory=list)

    def encode_batch(self, inputs: Inputs) -> None:
        if len(self.device_outputs) == _BATCHES_PER_TRANSFER:
            self._transfer_outputs()
        self.device_outputs.append(split.forward_in_chunks(self.recorder, inputs))

    def pop_outputs(self) -> Tensor:
        self._transfer_outputs()
        outputs = torch.cat([self.probe_output[:0], *self.cpu_outputs])  # a rank may have no batch
        self.cpu_outputs.clear()
        return outputs

    def _transfer_outputs(self) -> None:
        if self.device_outputs:
            self.cpu_outputs.append(torch.cat(self.device_outputs).cpu())
            self.device_outputs.clear()


def extract(model: Network, train_data: Data, test_data: Data) -> Features:
    """Return the features and logits of one model, which can be saved and audited later."""
    return extract_features({"": model}, train_data, test_data)[0][""]


@torch.no_grad()
def extract_features(
    models: Mapping[str, Network], train_data: Data, test_data: Data, context: DistributedContext = DistributedContext()
) -> tuple[dict[str, Features], list[bytes]]:
    """Return each model's features, and the digests of the training samples, on every rank of `context`.

    A proxied model has up to three entries: as served, without logit masking, and with its encoder's features.
    Entries with equal features, logits or intermediate activations refer to the same tensor.
    """
    first_inputs = BatchReader(train_data).read_first_inputs()
    probe_inputs = split.create_probe_inputs(first_inputs)
    runners: dict[str, EncoderRunner] = {}
    view_factories = {}
    for name, model in models.items():
        recorder, create_views = _split_model(model, probe_inputs)
        runner, key = EncoderRunner(recorder, recorder(probe_inputs).cpu()), split.hash_weights(recorder)
        if not (isinstance(model, ProxiedModel) and model.proxy.replaces_head):
            for _, logits, _ in create_views(recorder.split_columns(runner.probe_output)).values():
                require_logits(logits, f"The model {name!r}" if name else "The model")
        # Encoders with equal weights can still differ in an operation without parameters.
        is_reusable = key not in runners or runners[key].probe_output.equal(runner.probe_output)
        key += name if HEAD_INPUT in recorder.widths or not is_reusable else ""
        runners.setdefault(key, runner)
        view_factories[name] = key, create_views
    if len(set(context.gather_results(lambda: tuple(runners)))) > 1:
        raise OTKError(f"With distributed=True, every rank must pass the same weights for {list(models)}.")

    train_labels, digests, train_ranks = _encode_data(train_data, runners.values(), context, needs_digests=True)
    test_labels, _, test_ranks = _encode_data(test_data, runners.values(), context, needs_digests=False)
    labels, row_ranks = [train_labels, test_labels], [train_ranks, test_ranks]
    gather_rows = partial(_gather_rows, row_ranks=torch.cat(row_ranks), context=context)
    outputs = {key: runner.recorder.split_columns(gather_rows(runner.pop_outputs())) for key, runner in runners.items()}
    columns = torch.cat(labels), torch.arange(sum(map(len, labels))) < len(labels[0])
    features: dict[str, Features] = {}
    with full_precision():
        for name, (key, create_views) in view_factories.items():
            for suffix, (values, logits, intermediate) in create_views(outputs[key]).items():
                features[name + suffix] = Features(values, logits, *columns, intermediate)
    return share_equal_tensors(features), digests


def train_and_extract(
    train_model: Callable[[str, DistributedContext], Network],
    names: Sequence[str],
    train_data: Data,
    test_data: Data,
    context: DistributedContext,
    can_share: bool,
) -> dict[str, Features]:
    """Train and extract each named model, and return the features of all of them on every rank.

    Each rank trains whole models while there is one for every rank. If `can_share`, all ranks train the rest together.
    """
    whole_count = len(names) - len(names) % context.world_size * can_share
    # Ranks that finish early wait on the CPU, and for longer than the default group's timeout allows.
    group: Any = dist.new_group(timeout=_TRAINING_TIMEOUT, backend="gloo") if context.world_size > 1 else None

    def extract_models(selected: Sequence[str], context: DistributedContext) -> dict[str, Features]:
        views: dict[str, Features] = {}
        for batch in itertools.batched(selected, _MODELS_PER_PASS):
            models = {name: train_model(name, context) for name in batch}
            views |= extract_features(models, train_data, test_data, context)[0]
        return views

    def extract_shard() -> dict[str, Features]:
        try:
            return extract_models(names[context.rank : whole_count : context.world_size], DistributedContext())
        finally:
            if group is not None:
                dist.monitored_barrier(group, _TRAINING_TIMEOUT)
                dist.destroy_process_group(group)

    views = ChainMap(*context.gather_results(extract_shard), extract_models(names[whole_count:], context))
    return {name: views[name] for name in names}


def _encode_data(
    data: Data, runners: Iterable[EncoderRunner], context: DistributedContext, needs_digests: bool
) -> tuple[Tensor, list[bytes], Tensor]:
    """Encode this rank's batches. Return the labels, the digests and the encoding rank of all samples."""
    labels = [torch.empty(0, dtype=torch.long)]
    digests: list[bytes] = []

    def encode_shard() -> list[int]:
        (reader := _create_shard_reader(data, context)).require_repeatable()
        for inputs, batch_labels in reader:
            digests.extend(hash_inputs(inputs) if needs_digests else ())
            labels.append(require_labels(batch_labels, inputs).cpu())
            for runner in runners:
                runner.encode_batch(inputs)
        return [len(batch_labels) for batch_labels in labels[1:]]

    sizes_by_rank = context.gather_results(encode_shard)
    batch_ranks = torch.arange(sum(map(len, sizes_by_rank))) % context.world_size
    batch_sizes = [sizes_by_rank[rank][index // context.world_size] for index, rank in enumerate(batch_ranks.tolist())]
    row_ranks = batch_ranks.repeat_interleave(torch.tensor(batch_sizes, dtype=torch.long))
    if needs_digests and context.world_size > 1:
        rows = torch.tensor(bytearray().join(digests), dtype=torch.uint8).view(-1, _DIGEST_SIZE)
        digests = [row.tobytes() for row in _gather_rows(rows, row_ranks, context).numpy()]
    return _gather_rows(torch.cat(labels), row_ranks, context), digests, row_ranks


def _create_shard_reader(data: Data, context: DistributedContext) -> BatchReader:
    """Shard whole batches, because a sample's rounding errors depend on its batch, and ranks must not change them."""
    reader = BatchReader(loader := create_pooled_loader(data), context, "Auditing")
    if context.world_size > 1:
        batch_size = loader.batch_size or 1
        indices = enumerate(loader.sampler)
        reader.indices = [index for row, index in indices if row // batch_size % context.world_size == context.rank]
    return reader


def _gather_rows(rows: Tensor, row_ranks: Tensor, context: DistributedContext) -> Tensor:
    """Return the rows of all ranks in the data's order. Each row is summed with zeros only, which is exact."""
    if context.world_size == 1:
        return rows
    gathered = rows.new_zeros(len(row_ranks), *rows.shape[1:])
    gathered[row_ranks == context.rank] = rows
    for chunk in gathered.split(_ROWS_PER_COLLECTIVE):
        chunk.copy_(context.all_reduce(chunk.byte() if chunk.dtype == torch.bool else chunk))
    return gathered


def _split_model(model: Network, probe_inputs: Inputs) -> tuple[ActivationRecorder, Callable[[Activations], Views]]:
    """Return the recorder of the model's encoder, and the function from its outputs to the model's views."""
    if isinstance(model, ProxiedModel):
        return ActivationRecorder(model.encoder, probe_inputs), partial(_create_proxied_views, model)
    try:
        encoder, head = split.split_network(model, split.find_head(model, probe_inputs))
    except OTKError:
        if not isinstance(model, nn.Module):
            raise
        network = split.Encoder(split.create_frozen_copy(model))
        recorder = ActivationRecorder(network, probe_inputs, find_head_module(network, probe_inputs))
        return recorder, lambda outputs: {"": (outputs[HEAD_INPUT], outputs[OUTPUT], _get_intermediate(outputs))}
    return ActivationRecorder(encoder, probe_inputs), lambda outputs: {
        "": (outputs[OUTPUT], split.compute_head_logits(head, outputs[OUTPUT]), _get_intermediate(outputs))
    }


def _get_intermediate(outputs: Activations) -> Activations:
    return {name: values for name, values in outputs.items() if name not in (OUTPUT, HEAD_INPUT)}


def _create_proxied_views(model: ProxiedModel, activations: Activations) -> Views:
    proxy, encoded, intermediate = model.proxy, activations[OUTPUT], _get_intermediate(activations)
    outputs = (model.compute_outputs(proxy, chunk) for chunk in encoded.split(_CHUNK_SIZE))
    if proxy.replaces_head:  # its features are a fixed function of the encoder's, so they add no information
        return {"": (encoded, proxy.mask_logits(torch.cat([logits for _, logits in outputs])), intermediate)}
    features, logits = map(torch.cat, zip(*outputs, strict=True))
    masked_logits, with_encoder = proxy.mask_logits(logits), intermediate | {"encoder": encoded}
    views = {"": (features, masked_logits, with_encoder)}
    if masked_logits is not logits:
        views[UNMASKED_SUFFIX] = features, logits, with_encoder
    return views | {ENCODER_ONLY_SUFFIX: (encoded, masked_logits, intermediate)}
