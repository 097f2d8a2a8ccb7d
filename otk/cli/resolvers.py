"""Resolve options into the specs, datasets and models that the commands share."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress, count
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning import LightningDataModule, Trainer

import otk
from otk.data import Images, LabelledData, Records, Texts, TextTable
from otk.data.class_names import find_class_names
from otk.data.identities import SampleScanner, normalize_names
from otk.data.loader import BatchReader, Data
from otk.data.spellings import match_spellings
from otk.data.splits import resolve_audit_data, resolve_splits
from otk.errors import OTKError, create_unknown_name_error
from otk.io.storage import editing, load
from otk.networks.registry import resolve_network
from otk.networks.spec import NetworkSpec
from otk.proxy.sample_index import isin
from otk.proxy.sample_ledger import hash_names
from otk.tasks import TASKS
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.request_samples import ForgetSet
from otk.unlearn.request import Request, RequestArguments
from otk.utilities.distributed import DistributedContext
from otk.utilities.trainer import run_on_devices

DEFAULT_PROXY_PATH = Path("model.otk")


def complete_spec(spec: NetworkSpec, data: LightningDataModule | None) -> NetworkSpec:
    """Complete a spec from its checkpoint and, for class names that are still missing, from its model or the data."""
    spec = spec.merge_checkpoint_spec()
    data_names = data.classes if isinstance(data, LabelledData) and not spec.classes else None
    entry, name = resolve_network(spec.network)
    if not spec.classes and spec.pretrained and entry.read_classes:
        # A model that was fine-tuned on these classes has its own order. Any other gets a new head.
        names = entry.read_classes(name)
        if names and (entry.takes_text or not data_names or set(data_names) <= set(names)):
            return replace(spec, classes=names)
    if not (spec.classes or spec.is_module_class or data_names) and data is not None:
        data_names = find_class_names(resolve_splits(data).train)
    return replace(spec, classes=spec.classes or data_names)


def resolve_source(spec: NetworkSpec, provider: str | None) -> Any:
    """Return the network argument of `otk.load`."""
    return spec if provider is None else otk.connect(provider)


def resolve_loss(name: str | None) -> Any:
    """Import the function that --loss names."""
    try:
        return resolve_name(name) if name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise OTKError(f"Cannot import the --loss {name!r}: {error}") from error


def configure_data(data: LightningDataModule, spec: NetworkSpec | None) -> None:
    """Give one of OTK's data modules the preprocessing and class order of a built network."""
    if not isinstance(data, LabelledData):
        return
    spec = _require_spec(spec)
    if (spec.takes_text, TASKS[spec.task].takes_text) != (isinstance(data, TextTable), isinstance(data, Records)):
        raise OTKError("A network for texts requires --data TextTable, and lm/NAME requires Records or Profiles.")
    data.preprocessing, data.classes = spec.preprocessing, spec.classes or data.classes


def read_unlabeled(spec: NetworkSpec | None, forget_set: ForgetSet, is_request: bool = True) -> Images | Texts:
    """Read the samples that `forget_set` names into a dataset for the network of `spec`."""
    spec = _require_spec(spec)
    if not (items := TASKS[spec.task].read_samples(spec, forget_set, is_request)):
        raise OTKError(f"The paths {list(map(str, forget_set.samples))} hold no samples.")
    labels, classes = [-1] * len(items), spec.classes or []
    return Texts(items, labels, classes) if spec.takes_text else Images(items, labels, classes, spec.preprocessing)


def read_request(model: ProxiedModel, forget_set: ForgetSet, reference: str | None) -> Request:
    """Return the request for a proxy. A file that has been deleted is named by its id."""
    ledger, key = model.proxy.ledger, model.proxy.sample_index.key
    ids, subjects, samples, missing_count = list(forget_set.ids), list(forget_set.subjects), None, 0
    if forget_set.manifest:  # the manifest decides who is known, and the ledger adds what it has of them
        hashes = hash_names(key, "subjects", normalize_names("subjects", subjects))
        subjects = (
            [] if forget_set.attributes else list(compress(subjects, isin(hashes, ledger.rows.subjects).tolist()))
        )
    if forget_set.has_samples:
        samples = read_unlabeled(model.spec, forget_set)
    if isinstance(samples, Images):
        paths: Any = samples.items
        rows: list[Any] = list(zip(paths, ledger.find_path_ids(key, paths), map(Path.is_file, paths), strict=True))
        ids += [sample_id for _, sample_id, exists in rows if sample_id and not exists]
        missing_count = sum(not (sample_id or exists) for _, sample_id, exists in rows)
        items, sample_ids = ([row[column] for row in rows if row[2]] for column in (0, 1))
        samples = replace(samples, items=items, labels=[-1] * len(items), sample_ids=sample_ids) if items else None
        if missing_count and not (samples or ids or subjects or forget_set.classes):
            raise OTKError(f"{paths[0]} does not exist, and is not the id of a training sample. Name samples by --ids.")
    arguments = RequestArguments(forget_set.classes, samples, reference, ids, subjects)
    request = Request.from_arguments(model, arguments, DistributedContext.resolve(distributed=True))
    return replace(request, missing_count=missing_count)


def resolve_request(spec: NetworkSpec | None, data: LightningDataModule, forget_set: ForgetSet) -> dict[str, Any]:
    """Return the training data and the request as arguments of an audit or a method. Groups become samples."""
    loader, classes = resolve_splits(data).train, list(forget_set.classes)
    indices = _find_named_samples(loader, forget_set)
    if not isinstance(data, LabelledData):
        if forget_set.has_samples:
            raise OTKError(f"With {type(data).__name__}, name samples by --ids or --subjects, and not by files.")
        return {"train_data": loader, "classes": classes or None, "samples": indices or None}
    train_data = data.dataset("train")
    groups = [
        str(name) for name in forget_set.classes if str(name) in data.superclass_by_class.keys() - set(data.classes)
    ]
    for name in groups:
        if not data.find_indices([name]):
            raise OTKError(f"The group {name!r} has no training samples. Remove it from --classes.")
    indices += data.find_indices(groups)
    items = [train_data.items[index] for index in indices]
    items += read_unlabeled(spec, forget_set).items if forget_set.has_samples else []
    return {
        "train_data": loader,
        "classes": [name for name in forget_set.classes if str(name) not in groups] or None,
        "samples": data.create_dataset(items, [-1] * len(items)) if items else None,
    }


def _find_named_samples(data: Data, forget_set: ForgetSet) -> list[int]:
    scanner, indices = SampleScanner(BatchReader(data), reads_labels=False), []
    for kind, names in (("ids", forget_set.ids), ("subjects", () if forget_set.manifest else forget_set.subjects)):
        if names:
            scanner.scan_once()
            known = scanner.get_names(kind)
            matches = match_spellings(kind[:-1], names, known) - {""}
            for name in sorted(set(normalize_names(kind, names)) - matches):
                raise create_unknown_name_error(f"{kind[:-1]} in the training data:", name, set(known) - {""})
            indices += [index for index, name in enumerate(known) if name in matches]
    return indices


def create_test_loader(data: LightningDataModule) -> Data:
    """Return the test data, which for an audit must not be the training data."""
    if not isinstance(data, LabelledData):
        return resolve_audit_data(data, None)[1]
    test_data = data.dataset(data.test_split)
    train_items = {item for item in data.dataset("train").items if isinstance(item, Path | str)}
    if all(isinstance(item, Path | str) and item in train_items for item in test_data.items):
        raise OTKError(f"An audit needs test samples apart from the training ones, and {data.root} has none.")
    return data.create_loader(test_data)


def find_unused_path(stem: str) -> Path:
    """Return a new checkpoint path, so that no default overwrites the weights that a proxy is bound to."""
    paths = (Path(f"{stem}-v{version}.ckpt" if version else f"{stem}.ckpt") for version in count())
    return next(path for path in paths if not path.exists())


def edit_proxy_file[T](trainer: Trainer, path: Path, source: Any, edit: Callable[[ProxiedModel], T]) -> T:
    """Run `edit` on a proxy file's model in each of the Trainer's processes. Rank 0 holds the lock, and saves."""

    def edit_in_process(context: DistributedContext) -> T:
        with ExitStack() as stack:
            locked_models = []
            context.run_on_rank_zero(lambda: locked_models.append(stack.enter_context(editing(path, source))))
            return edit((locked_models[0] if locked_models else load(path, source)).to(trainer.strategy.root_device))

    return run_on_devices(trainer, edit_in_process)


def _require_spec(spec: NetworkSpec | None) -> NetworkSpec:
    if spec is None:
        raise OTKError("The proxy does not name its preprocessing, so it cannot read files. Use it from Python.")
    return spec
