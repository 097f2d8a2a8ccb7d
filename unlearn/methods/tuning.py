"""Grid search over a method's settings, since published settings rarely transfer to another model."""

import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from otk.data.batches import require_labels
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.metrics import retain_accuracy
from otk.networks.split import Encoder, Network
from otk.unlearn.methods.base import Method
from otk.unlearn.methods.job import Job, sample_indices
from otk.unlearn.request import Classes
from otk.utilities.trainer import create_trainer

_MAX_TEST_SAMPLES, _MAX_FORGET_SAMPLES = 2000, 1000


def tune[M: Method](
    method: M,
    net: Network,
    train_data: Data,
    test_data: Data,
    classes: Classes | None = None,
    samples: Any = None,
    *,
    target: float = 0.0,
    **options: Any,
) -> M:
    """Return `method` with the best settings of its `grid`. Tune on another request than the one you report.

    A setting that was passed to the method's constructor is kept, even if it equals the default.

    The score is the test accuracy on the retained classes, minus the distance of the forget accuracy from `target`,
    which should be a reference's. It is measured on up to 2,000 test and 1,000 forget samples. Settings that diverge
    are skipped. `options` go to the method's call.
    """
    if not (grid := method.get_search_grid()):
        return method
    job, last_error = Job(net, train_data, classes, samples, options.get("trainer") or {}), None
    if (reader := BatchReader(test_data)).indices is not None:
        test_indices = sample_indices(torch.arange(len(reader.indices)), _MAX_TEST_SAMPLES)
        test_data = reader.create_subset_loader(test_indices.tolist())
    forget_indices = sample_indices(job.forget_indices, _MAX_FORGET_SAMPLES)
    forget_data = BatchReader(job.train_data).create_subset_loader(forget_indices.tolist())
    precision = create_trainer(**job.trainer_options).precision_plugin
    scores: dict[M, float] = {}
    with tempfile.TemporaryDirectory() as cache_directory:
        for values in itertools.product(*grid.values()):
            settings = dict(zip(grid, values, strict=True))
            candidate = replace(method, **settings, _implicit=settings)  # a later search may change them again
            try:
                cached_method = replace(candidate, cache=method.cache or Path(cache_directory))
                model = cached_method(net, train_data, samples=job.forget_indices, **options).model
            except OTKError as error:
                last_error = error
                continue
            with precision.forward_context():
                test_accuracy = compute_accuracy(model, test_data, job.classes)
                scores[candidate] = test_accuracy - abs(compute_accuracy(model, forget_data) - target)
    if last_error and not scores:
        raise last_error
    return max(scores, key=lambda candidate: scores[candidate])


@torch.no_grad()
def compute_accuracy(model: nn.Module, data: Data, excluded_classes: Sequence[int] = ()) -> float:
    """Return the accuracy on the samples whose label is not in `excluded_classes`."""
    batches = [
        (Encoder(model)(inputs).argmax(1), require_labels(labels, inputs)) for inputs, labels in BatchReader(data)
    ]
    predictions, labels = (torch.cat(column).flatten().cpu() for column in zip(*batches, strict=True))
    return float(retain_accuracy(predictions, labels, torch.isin(labels, torch.tensor(excluded_classes).long())))
