"""`otk.attach`: insert a proxy into a trained model."""

import uuid
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule

from otk.builder import ProxyBuilder
from otk.data.class_names import find_class_names
from otk.data.identities import Names
from otk.data.loader import BatchReader, Data
from otk.data.splits import resolve_splits
from otk.errors import OTKError
from otk.io.storage import resolve_proxy
from otk.networks.provenance import require_published_weights
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network
from otk.proxy import Proxy
from otk.proxy.config import Settings
from otk.proxy.ledger import find_acknowledged, get_request_id, get_timestamp
from otk.proxy.sample_index import create_key
from otk.proxy.sample_ledger import State
from otk.tasks import select_task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import Loss
from otk.tasks.training import TrainingModule
from otk.utilities.distributed import DistributedContext
from otk.utilities.precision import Precision


@torch.inference_mode(False)
@torch.no_grad()
def attach(
    net: Network,
    train_data: Data | LightningDataModule,
    mode: str = "knockout",
    *,
    ids: Names | None = None,
    subjects: Names | None = None,
    previous: ProxiedModel | str | Path | None = None,
    loss: Loss | None = None,
    classes: Sequence[str] | None = None,
    spec: NetworkSpec | None = None,
    trained_on_other_data: bool = False,
    precision: Precision = "32-true",
    distributed: bool = False,
    **options: Any,
) -> ProxiedModel:
    """Return a copy of `net` that can forget. Each training sample goes through the encoder once.

    Args:
        net: A classifier whose last layer is linear, a pair (encoder, head), a `LanguageModel` or an `Autoencoder`.
            It is not changed. In exact mode the head is replaced, and `net` may be an encoder alone.
        train_data: A Dataset, DataLoader or LightningDataModule of (input, label) that `net` was trained on, without
            random augmentation.
        mode: knockout, paper or exact.
        ids: A string or integer for each item of the dataset. Default: the items' key `id` or `sample_id`, or an
            image's path relative to the data directory.
        subjects: Whom each item belongs to, or None. Default: the items' key `subject` or `user_id`.
        previous: An earlier proxied model, or its file, whose ledger and receipts continue here. Erased samples in
            `train_data` count as trained on again, and await a purge.
        loss: For regression, embeddings and other targets: a function of a batch's outputs and targets, with which
            a purge trains and an audit attacks. One logit and several binary labels are recognized without it.
        classes: The class names, in the order of the outputs. Default: those of the data or the network.
        spec: What `NetworkSpec.build` returned with `net`. It is stored in the proxy, which then loads by itself.
        trained_on_other_data: For exact mode, state that the encoder never trained on any of this data. It is
            required unless OTK itself loaded the encoder's published weights.
        precision: For a classifier in knockout mode, bf16-mixed or 16-mixed speeds up this pass on a GPU. All other
            proxies, and all requests, use float32.
        distributed: Shard the work over the initialized process group. Every rank must then make this call, and
            pass all of the data.
        options: The other fields of `Settings`.
    """
    settings, context = Settings(mode, **options), DistributedContext.resolve(distributed)
    if spec is None and isinstance(net, TrainingModule) and net.spec:
        spec = replace(net.spec, weights=None)  # they are its initial weights, not its current ones
    data = resolve_splits(train_data).train
    task = select_task(net, data, loss)
    data = task.prepare_data(data, classes or (spec.classes if spec else None))
    builder = ProxyBuilder(net, data, task, settings, classes, spec, context, loss, precision)
    if builder.proxy_type.replaces_head and not trained_on_other_data:
        require_published_weights(builder.encoder)
    if previous is not None:
        return _continue_ledger(builder, resolve_proxy(previous), ids, subjects)
    return builder.build_model(builder.data, context.run_on_rank_zero(create_key), ids=ids, subjects=subjects)


def _continue_ledger(builder: ProxyBuilder, previous: Proxy, ids: Names | None, subjects: Names | None) -> ProxiedModel:
    """Fit the proxy to the samples that `previous` has not erased, under its key and with its receipts."""
    key, old_names, reader = previous.sample_index.key, previous.metadata.classes, BatchReader(builder.data)
    if previous.metadata.task != builder.task.name:
        raise OTKError(f"`previous` is for the task {previous.metadata.task!r}, and `net` for {builder.task.name!r}.")
    names = builder.classes = list(
        map(str, builder.classes or find_class_names(builder.data, builder.net) or old_names)
    )
    if not set(names) & set(old_names):
        raise OTKError(f"`previous` has the classes {old_names[:5]}, and the data {names[:5]}. Pass `classes`.")
    reader.require_repeatable()
    rows, labels = previous.read_samples(reader, ids, subjects), {name: i for i, name in enumerate(names)}
    ledger = previous.ledger.map_labels(lambda label: labels.get(old_names[label], -1) if label >= 0 else -1)
    is_erased = ledger.find_erased(rows, names)
    ledger = ledger.replace_states(~ledger.erased_mask, State.INHERITED).add_rows(rows.select_rows(~is_erased))
    restored_count = 0 if builder.proxy_type.replaces_head else int(is_erased.sum())
    if restored_count:
        ledger = ledger.restore_erased(rows.select_rows(is_erased))
        warnings.warn(f"{restored_count:,} training samples were erased earlier, so they await a purge.", stacklevel=5)
    if is_erased.all():
        raise OTKError("`previous` has erased all of `train_data`.")
    loader = reader.create_subset_loader((~is_erased).nonzero().flatten().tolist())
    model = builder.build_model(loader, key, ledger, subjects=subjects)
    # Blocking a group takes its samples, so until a purge only the erased classes are blocked in the new model.
    unblocked = [entry for entry in find_acknowledged(previous.unpurged_requests) if entry["samples"]]
    entry = {
        "status": "attached",
        "ok": False,
        "matched": restored_count,
        "undone_requests": list(map(get_request_id, unblocked)),
        **builder.context.run_on_rank_zero(lambda: {"request_id": str(uuid.uuid4()), "time": get_timestamp()}),
    }
    if unblocked:
        warnings.warn(f"The samples of {len(unblocked):,} requests are no longer blocked. Run a purge.", stacklevel=5)
    model.proxy = model.proxy.append_receipt(entry, previous.history)
    return model
