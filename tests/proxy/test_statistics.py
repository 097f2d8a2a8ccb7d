"""Subtraction against sums over the retained samples."""

from dataclasses import replace

import pytest
import torch
from blobs import GROUP, TEST_X, X, Y, compute_statistics, create_proxied_model, get_stored_statistics, select_samples
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

import otk
from otk.proxy import codebook_initialization


@pytest.mark.parametrize("mode", ["knockout", "paper"])
@given(data=st.data())
def test_statistics_equal_retained_data_for_any_order_and_partition(mode, data):
    selected = data.draw(st.sets(st.integers(0, len(X) - 1), max_size=30))
    selected |= set((GROUP == data.draw(st.integers(0, 11))).nonzero().flatten().tolist())
    classes = data.draw(st.sets(st.integers(0, 3), max_size=2))
    chunks = torch.tensor(data.draw(st.permutations(sorted(selected)))).tensor_split(data.draw(st.integers(1, 5)))
    requests = [{"samples": select_samples(chunk)} for chunk in chunks] + [{"classes": [index]} for index in classes]
    model, batched = create_proxied_model(mode), create_proxied_model(mode)
    for request in data.draw(st.permutations(requests)):
        otk.forget(model, **request)
    otk.forget(batched, classes, select_samples(sorted(selected)))

    retained = torch.tensor([i not in selected and int(Y[i]) not in classes for i in range(len(X))])
    (counts, sums), (expected_counts, expected_sums) = (
        get_stored_statistics(model.proxy),
        compute_statistics(model, X[retained], Y[retained]),
    )
    assert torch.allclose(counts, expected_counts, atol=1e-3)
    assert torch.allclose(sums, expected_sums * (counts > model.proxy.statistics.min_count)[..., None], atol=1e-3)
    assert model.proxy.sample_index.fingerprints.equal(batched.proxy.sample_index.fingerprints)
    assert model.proxy.causal_mask.equal(batched.proxy.causal_mask)
    if mode == "knockout":  # a guard records which request was acknowledged, so it does depend on the partition
        for candidate in (model, batched):
            candidate.proxy = candidate.prepare_proxy(
                replace(candidate.proxy, guards=create_proxied_model().proxy.guards)
            )
    assert torch.allclose(model(TEST_X), batched(TEST_X), atol=1e-2)
    if mode == "knockout":
        for index in set(range(4)) - classes:
            expected = model.encoder(X[retained & (Y == index)]).double().sum(0)
            assert torch.allclose(model.proxy.class_sums[index], expected, atol=1e-3)


def test_k_means_is_as_tight_as_scikit_learn():
    points = torch.randn(40, 8).repeat(125, 1) * 3 + torch.randn(5000, 8)
    centroids = codebook_initialization._cluster_embeddings(points, 500, seed=0)
    expected = KMeans(500, init="random", n_init=1, random_state=0).fit(points).inertia_
    assert torch.cdist(points, centroids).amin(1).square().sum() < 1.05 * expected
