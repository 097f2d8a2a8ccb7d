"""The contract that all methods satisfy."""

import pytest
import torch
from blobs import GROUP, TEST_X, X, Y, create_proxied_model, get_network, select_samples
from method_helpers import DATA, FORGET_MASK, RecordingDataset, flatten_state

import otk
from otk.unlearn import methods

FAST_METHODS = [
    methods.Finetune(epochs=1),
    methods.NegGrad(epochs=1),
    methods.NegGradPlus(epochs=1),
    methods.Fisher(samples=10),
    methods.SSD(alpha=2),
    methods.LFSSD(alpha=1.5),
    methods.Lipschitz(copies=2),
    methods.Amnesiac(epochs=1),
    methods.BadTeacher(),
    methods.UNSIR(noise_steps=2),
    methods.SCRUB(),
    methods.BoundaryShrink(epochs=1, mean=(0.5,), std=(0.02,)),
    methods.POURP(),
    methods.POURD(epochs=1),
    methods.SalUn(epochs=1),
    methods.OutputMasking(),
]
parametrize_methods = pytest.mark.parametrize("method", FAST_METHODS, ids=lambda method: type(method).__name__)


@parametrize_methods
def test_method_edits_copy_deterministically(method):
    before, rng_state = flatten_state(get_network()), torch.get_rng_state()
    by_class, by_samples = (
        method(get_network(), DATA, "cat"),
        method(get_network(), DATA, samples=select_samples(FORGET_MASK)),
    )
    assert (
        flatten_state(get_network()).equal(before)
        and not get_network().training
        and torch.get_rng_state().equal(rng_state)
    )
    assert flatten_state(by_class.edited).equal(flatten_state(by_samples.edited)) and not flatten_state(
        by_class.edited
    ).equal(before)
    assert not by_class.model.training and by_class.model(TEST_X).isfinite().all()


@parametrize_methods
def test_method_supports_sample_requests_or_raises(method):
    pair, options = (
        (get_network()[:-1], get_network()[-1]),
        {"samples": select_samples(GROUP == 4), "trainer": {"precision": "bf16-mixed"}},
    )
    if method.classes_only:
        with pytest.raises(otk.OTKError, match="only whole classes"):
            method(pair, DATA, **options)
        options |= {"samples": select_samples(FORGET_MASK)}
    assert method(pair, DATA, **options).model(TEST_X).dtype == torch.float32


@parametrize_methods
def test_method_reads_only_declared_data(method):
    data = RecordingDataset()
    job = methods.Job(get_network(), data, [2], None, {})
    data.read_indices.clear()
    method.edit(job)
    is_forget_sample = FORGET_MASK[list(data.read_indices)]
    assert ("forget data" in method.access, "retained data" in method.access) == (
        bool(is_forget_sample.any()),
        bool((~is_forget_sample).any()),
    )


@pytest.mark.parametrize(
    "method", [methods.NegGrad(lr=1e30), methods.SCRUB(lr=1e30), methods.Fisher(alpha=1e38, samples=2)]
)
def test_divergence_raises_error(method):
    with pytest.raises(otk.OTKError, match="diverged"):
        method(get_network(), DATA, [2])


def test_invalid_requests_raise_error():
    for message, call in {
        "call otk.forget": lambda: methods.SSD()(create_proxied_model(), DATA, [2]),
        "must hold some": lambda: methods.SSD()(get_network(), DATA),
        "mean and std": lambda: methods.BoundaryShrink()(get_network(), DATA, [2]),
        "carries its recipe": lambda: methods.Retrain()(get_network(), DATA, [2]),
    }.items():
        with pytest.raises(otk.OTKError, match=message):
            call()


def test_subsample_reads_fraction_and_reports_full_retain_set():
    class RepeatedDataset(RecordingDataset):
        def __len__(self):
            return 10 * len(X)

        def __getitem__(self, index):
            self.read_indices.add(index)
            return X[index % len(X)], Y[index % len(X)]

    data = RepeatedDataset()
    data.labels *= 10
    result = methods.Finetune(epochs=1, subsample=0.25)(get_network(), data, [2])
    assert len(result.retained) == 3600 and 900 <= len(data.read_indices) < 950


@pytest.mark.parametrize("subsample", [0, 1.5])
def test_invalid_subsample_raises_error(subsample):
    with pytest.raises(otk.OTKError, match=f"`subsample` .* {subsample}"):
        methods.POURP(subsample=subsample)(get_network(), DATA, [2])
