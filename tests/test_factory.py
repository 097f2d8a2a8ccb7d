"""`otk.attach` on data in each supported format."""

import copy
import tempfile

import pytest
import torch
from blobs import (
    TEST_X,
    TEST_Y,
    X,
    Y,
    create_dataset,
    create_proxied_model,
    get_network,
    get_stored_statistics,
    select_samples,
)
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import otk
from otk.data import feature_cache as cache


class ShuffledStream(IterableDataset):
    def __init__(self, noise=0.0):
        self.noise = noise

    def __iter__(self):
        return ((X[i] + self.noise * torch.randn(12), Y[i]) for i in torch.randperm(len(X)))


class RandomFlipDataset(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index].flip(0) if torch.rand(()) < 0.5 else X[index], Y[index]


DATA_FORMATS = {
    "shuffled, dropping the last batch": lambda: DataLoader(create_dataset(X, Y), 77, shuffle=True, drop_last=True),
    "weighted": lambda: DataLoader(create_dataset(X, Y), 50, sampler=WeightedRandomSampler(torch.rand(len(X)), 100)),
    "subset sampler": lambda: DataLoader(
        create_dataset(torch.cat([X, TEST_X]), Y.repeat(2)), 50, sampler=SubsetRandomSampler(range(len(X)))
    ),
    "batch sampler": lambda: DataLoader(
        create_dataset(X, Y), batch_sampler=[part.tolist() for part in torch.arange(len(X)).split(7)]
    ),
    "workers": lambda: DataLoader(create_dataset(X, Y), 100, num_workers=2),
    "dicts": lambda: [{"pixel_values": x, "labels": y} for x, y in zip(X, Y, strict=True)],
    "extra fields": lambda: TensorDataset(X, Y[:, None], torch.arange(len(X))),
    "stream": ShuffledStream,
}


@pytest.mark.parametrize("data_format", DATA_FORMATS)
def test_all_data_formats_give_same_proxy(data_format):
    model = otk.attach(get_network(), DATA_FORMATS[data_format]())
    assert len(model.proxy.sample_index) == len(X)
    for actual, expected in zip(
        get_stored_statistics(model.proxy), get_stored_statistics(create_proxied_model().proxy), strict=True
    ):
        assert torch.allclose(actual, expected, atol=1e-2)
    assert otk.forget(model, samples=select_samples(slice(9))).removed == 9


def test_each_sample_is_encoded_once():
    observed, encoder = [], nn.Identity()
    encoder.register_forward_hook(lambda _, inputs, __: observed.append(inputs[0]))
    otk.attach((encoder, nn.Linear(12, 4)), create_dataset(X, Y), "paper", epochs=3)
    assert torch.cat(observed).equal(X)


def test_large_batch_is_encoded_in_chunks(monkeypatch):
    monkeypatch.setattr("otk.networks.split._BYTES_PER_THREAD", 50 * X[0].nbytes)
    net, sizes = copy.deepcopy(get_network()), []
    net[0].register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    model = otk.attach(net, DataLoader(create_dataset(X, Y), len(X)))
    assert max(sizes) == 50 and otk.forget(model, samples=create_dataset(X[:99], Y[:99])).removed == 99


def test_spilled_feature_cache_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_MAX_CPU_BYTES", 1000)
    monkeypatch.setattr(cache, "CHUNK_ROW_COUNT", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert torch.allclose(
        get_stored_statistics(otk.attach(get_network(), create_dataset(X, Y)).proxy)[1],
        get_stored_statistics(create_proxied_model().proxy)[1],
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RandomFlipDataset(), {}, "random augmentation"),
        (ShuffledStream(noise=0.1), {}, "random augmentation"),
        (iter([(X[0], Y[0])]), {}, "more than once"),
        (select_samples(slice(0)), {}, "no samples"),
        (select_samples(slice(4)), {}, "fewer samples"),
        (select_samples(slice(None)), {"tokens": 500}, "fewer samples than 500 tokens"),
        (TensorDataset(X.index_fill(0, torch.tensor(130), torch.inf), Y), {}, "non-finite.*sample 130"),
        (TensorDataset(X), {}, "missing"),
        (TensorDataset(X, Y + 1), {}, "reach 4"),
        (TensorDataset(X, Y + 0.5), {}, "whole number"),
        (TensorDataset(X[:, :5], Y), {}, "cannot run"),
        (select_samples(slice(None)), {"mode": "knokout"}, "Did you mean 'knockout'"),
        (select_samples(slice(None)), {"temperature": 0}, "`temperature` must be positive"),
        (select_samples(slice(None)), {"classes": ["a"]}, "1 class names"),
    ],
)
def test_invalid_input_raises(data, options, message):
    with pytest.raises(otk.OTKError, match=message):
        otk.attach(get_network(), data, **options)


def test_mismatched_labels_warn():
    with pytest.warns(UserWarning, match="right on only 0%"):
        otk.attach(get_network(), create_dataset(X, (Y + 1) % 4))


def test_request_refuses_augmented_samples():
    with pytest.raises(otk.OTKError, match="random augmentation"):
        otk.forget(create_proxied_model(), samples=RandomFlipDataset())


def test_size_limits_are_checked_before_encoding():
    identity, wide = torch.nn.Identity(), torch.utils.data.TensorDataset(torch.zeros(9, 16_385), torch.zeros(9))
    oversized = torch.utils.data.TensorDataset(X[:1].expand(50_000_001, -1), Y[:1].expand(50_000_001))
    for head, data, message in (
        (identity, wide, "The limit is 16,384"),
        (torch.nn.Linear(X.shape[1], 10_001), oversized, "50,000,000 samples"),
        (torch.nn.Linear(X.shape[1], 10_001), create_dataset(X, Y), "10,000 classes"),
    ):
        with pytest.raises(otk.OTKError, match=message):
            otk.attach((identity, head), data)


def test_result_is_invariant_to_feature_scale():
    for scale in (1e-4, 1e4):
        head = nn.Linear(24, 4)
        head.load_state_dict({"weight": get_network()[-1].weight / scale, "bias": get_network()[-1].bias})
        model = otk.attach((nn.Identity(), head), TensorDataset(create_proxied_model().encoder(X) * scale, Y))
        assert otk.forget(model, classes=[1]).ok
        features = create_proxied_model().encoder(TEST_X) * scale
        is_rerouted = (model.features(features) != features).any(1)
        assert is_rerouted[TEST_Y == 1].all() and is_rerouted[TEST_Y != 1].float().mean() < 0.03
