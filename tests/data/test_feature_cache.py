"""Features come back as they went in, from memory and from the file."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from otk.data import feature_cache
from otk.data.identities import SampleScanner
from otk.data.loader import BatchReader


@pytest.mark.parametrize("batch_size", [3, 25])
@pytest.mark.parametrize("max_bytes", [0, 200, 10_000])
def test_chunks_and_rows_equal_the_features(batch_size, max_bytes, monkeypatch):
    monkeypatch.setattr(feature_cache, "CHUNK_ROW_COUNT", 8)
    monkeypatch.setattr(feature_cache, "_MAX_CPU_BYTES", max_bytes)
    features, labels, indices = torch.randn(45, 3), torch.arange(45), torch.tensor([0, 7, 8, 30, 44])
    with feature_cache.FeatureCache() as cache:
        for rows in (slice(20), slice(20, None)):
            scanner = SampleScanner(BatchReader(DataLoader(TensorDataset(features[rows], labels[rows]), batch_size)))
            cache.encode_batches(nn.Identity(), scanner, lambda _, inputs, batch: batch._replace(features=inputs))
        actual_features, actual_labels = map(torch.cat, zip(*cache.iterate_chunks(), strict=True))
        assert actual_features.equal(features) and actual_labels.equal(labels)
        assert cache.select_rows(indices).equal(features[indices])
