"""The members of `Job` on which custom methods rely."""

from dataclasses import replace

import pytest
import torch
from blobs import X, get_network
from method_helpers import DATA, FORGET_MASK, RecordingDataset, create_job, flatten_state

from otk.unlearn import methods


@pytest.mark.parametrize(("samples", "is_class_request"), [(None, True), ([0], False)])
def test_job_splits_data_by_request(samples, is_class_request):
    job, forget_mask = create_job(samples=samples), FORGET_MASK.clone()
    forget_mask[samples or []] = True
    assert job.forget_indices.equal(forget_mask.nonzero().flatten())
    assert job.retain_indices.equal((~forget_mask).nonzero().flatten())
    assert (job.classes, job.is_class_request, job.class_count) == ([2], is_class_request, 4)


def test_map_batches_preserves_order_of_indices():
    indices = torch.randperm(len(X))
    assert torch.allclose(create_job().compute_teacher_logits(indices), get_network()(X[indices]), atol=1e-5)


def test_cache_gives_same_weights_without_reading_retain_set(tmp_path):
    uncached, cached, data = methods.SSD(alpha=2), methods.SSD(alpha=2, cache=tmp_path), RecordingDataset()
    cached(get_network(), data, [0])
    data.read_indices.clear()
    assert flatten_state(cached(get_network(), data, [2]).edited).equal(
        flatten_state(uncached(get_network(), DATA, [2]).edited)
    )
    assert len(data.read_indices) < len(X) / 2
    methods.SCRUB(cache=tmp_path)(get_network(), data, [0])
    networks = (method(get_network(), data, [2]).edited for method in (methods.SCRUB(), methods.SCRUB(cache=tmp_path)))
    assert torch.allclose(*map(flatten_state, networks), atol=1e-5)
    for method, net in ((methods.LFSSD(alpha=2), get_network()), (uncached, uncached(get_network(), DATA, [0]).edited)):
        assert flatten_state(replace(method, cache=tmp_path)(net, data, [2]).edited).equal(
            flatten_state(method(net, data, [2]).edited)
        )
