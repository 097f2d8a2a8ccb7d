"""Mode exact: erasure equals retraining."""

import copy
import functools

import numpy as np
import pytest
import timm
import torch
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import otk
from otk.callbacks import Attach
from otk.metrics import membership_auc

attach_exact = functools.partial(otk.attach, mode="exact", trained_on_other_data=True)


def attach_fresh(x, y):
    return attach_exact(get_network(), create_dataset(x, y), random_features=64)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def published_network(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create_model(name, num_classes=2))
    monkeypatch.setattr("otk.networks.provenance._PUBLISHED_DIGESTS", set())
    return otk.NetworkSpec("test_resnet", pretrained=True, classes=["a", "b"]).build()[0]


def test_head_is_linear_discriminant_of_expanded_features():
    model = create_proxied_model("exact")
    features, test = model.features(X).double().numpy(), model.features(TEST_X).double().numpy()
    means = np.stack([features[label == Y].mean(0) for label in range(4)])
    centered = features - means[Y]
    weight = np.linalg.solve((centered.T @ centered + 0.3 * np.eye(len(means.T))) / len(X), means.T)
    expected = test @ weight - (means * weight.T).sum(1) / 2
    assert compute_relative_error(model(TEST_X), torch.from_numpy(expected - expected.mean(1, keepdims=True))) < 1e-4
    assert (model(TEST_X).argmax(1) == TEST_Y).float().mean() > 0.98


@pytest.mark.filterwarnings("ignore:.*were not added")
def test_requests_and_additions_equal_fresh_attach():
    model, random = create_proxied_model("exact"), np.random.default_rng(0)
    x, y = torch.cat([X, TEST_X]), torch.cat([Y, TEST_Y])
    is_held, requested = np.arange(len(x)) < len(X), np.zeros(len(x), bool)
    for _ in range(400):
        selected, is_addition = random.choice(len(x), random.integers(1, 6), replace=False), random.random() < 0.5
        if is_addition:
            assert otk.add(model, TensorDataset(x[selected], y[selected])) == (~is_held & ~requested)[selected].sum()
        else:
            assert otk.forget(model, samples=TensorDataset(x[selected], y[selected])).matched == is_held[selected].sum()
            requested[selected] = True
        is_held[selected] = ~requested[selected]
    retrained = attach_fresh(x[is_held], y[is_held])
    assert (
        compute_relative_error(model(x), retrained(x))
        < 1e-4
        < compute_relative_error(create_proxied_model("exact")(x), retrained(x))
    )


def test_class_request_requires_its_samples():
    model = create_proxied_model("exact")
    with pytest.raises(otk.OTKError, match="through its samples"):
        otk.forget(model, classes=["bee"])
    receipt = otk.forget(model, samples=select_samples(Y == 1))
    assert receipt.classes_erased == ["bee"] and "never trained on these samples" in receipt.message
    assert (
        compute_relative_error(model(TEST_X)[:, [0, 2, 3]], attach_fresh(X[Y != 1], Y[Y != 1])(TEST_X)[:, [0, 2, 3]])
        < 1e-4
    )
    assert not (model(TEST_X).argmax(1) == 1).any()


def test_likelihood_ratio_attack_succeeds_only_before_erasure():
    x, y, encoder = torch.randn(400, 32), torch.randint(4, (400,)), (nn.Identity(), None)

    def attach_members(member_mask):
        return attach_exact(encoder, TensorDataset(x[member_mask], y[member_mask]), random_features=64)

    def compute_margins(model):
        logits, own = model(x), nn.functional.one_hot(y).bool()
        return logits[own] - logits.masked_fill(own, -torch.inf).logsumexp(1)

    member_mask = torch.rand(33, 400) < 0.5
    shadow_margins = torch.stack([compute_margins(attach_members(row)) for row in member_mask[1:]])
    centers = [(shadow_margins * side).sum(0) / side.sum(0) for side in (member_mask[1:], ~member_mask[1:])]
    model, targets = attach_members(member_mask[0]), torch.arange(400) < 200

    def compute_attack_auc():
        score = (compute_margins(model) - centers[1]).square() - (compute_margins(model) - centers[0]).square()
        return float(membership_auc(score[targets], member_mask[0, targets]))

    assert compute_attack_auc() > 0.75
    otk.forget(model, samples=TensorDataset(x[targets & member_mask[0]], y[targets & member_mask[0]]))
    assert compute_attack_auc() == pytest.approx(0.5, abs=0.1)


def test_head_is_optional():
    encoder = get_network()[:-1]
    for net in (encoder, (encoder, None)):
        assert torch.allclose(
            attach_exact(net, create_dataset(X, Y), random_features=64)(TEST_X),
            create_proxied_model("exact")(TEST_X),
            atol=1e-2,
        )
    with pytest.raises(otk.OTKError, match="The head is None"):
        otk.attach((encoder, None), create_dataset(X, Y))


def test_encoder_of_unknown_origin_is_refused():
    for net in (get_network(), (get_network()[:-1], None), (nn.Identity(), None)):
        with pytest.raises(otk.OTKError, match="trained_on_other_data"):
            otk.attach(net, create_dataset(X, Y), "exact")


def test_published_weights_are_accepted_until_modified(published_network):
    data = TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 2)
    assert len(otk.attach(copy.deepcopy(published_network), data, "exact", random_features=0).proxy.sample_index) == 8
    published_network.train()(data.tensors[0])  # updates only BatchNorm's running statistics
    with pytest.raises(otk.OTKError, match="trained_on_other_data"):
        otk.attach(published_network, data, "exact")


def test_attach_callback_refuses_trainable_encoder_before_training(published_network):
    data = DataLoader(TensorDataset(torch.randn(8, 3, 16, 16), torch.arange(8) % 2), 4)
    trainer = Trainer(max_steps=1, barebones=True, callbacks=[Attach("model.otk", "exact")])
    with pytest.raises(otk.OTKError, match="trained_on_other_data"):
        trainer.fit(otk.Classifier(published_network), data)
    assert trainer.global_step == 0


def test_add_requires_exact_mode_and_labels():
    with pytest.raises(otk.OTKError, match="only in exact mode"):
        otk.add(create_proxied_model(), select_samples(GROUP == 0))
    with pytest.raises(otk.OTKError, match="labels from 0 to 3"):
        otk.add(create_proxied_model("exact"), TensorDataset(TEST_X))


def test_erasure_is_exact_with_fewer_samples_than_features():
    model = attach_exact(get_network(), create_dataset(X, Y))
    otk.forget(model, samples=select_samples(slice(100)))
    assert (
        compute_relative_error(model(TEST_X), attach_exact(get_network(), create_dataset(X[100:], Y[100:]))(TEST_X))
        < 1e-4
    )
