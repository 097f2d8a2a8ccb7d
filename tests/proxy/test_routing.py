"""The class and group routes against independent references."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from scipy.linalg import orth
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.proxy import discriminants, routing


def test_linearly_inseparable_group_is_erased():
    centers = torch.tensor([[-6.0, 3], [0, 3], [6, 3], [-6, -3], [0, -3], [6, -3]])
    group = torch.arange(6).repeat(100)
    (x, test_inputs), y, head = centers[group] + 0.4 * torch.randn(2, 600, 2), group // 3, nn.Linear(2, 2, bias=False)
    head.weight.data = torch.tensor([[0.0, 1], [0, -1]])
    model = otk.attach((nn.Identity(), head), TensorDataset(x, y))
    otk.forget(model, samples=TensorDataset(x[group == 1]))
    is_correct = (model(test_inputs).argmax(1) == y).float()
    assert is_correct[group == 1].mean() < 0.05 and is_correct[group != 1].mean() == 1


@pytest.mark.parametrize("temperature", [1 / 32, 32])
def test_group_erasure_is_invariant_to_head_temperature(temperature):
    """The groups overlap here, so that some of the erased one is still recognized."""
    (x, test_inputs), predictions = X + 1.5 * torch.randn(2, *X.shape), []
    for scale in (1, temperature):
        net = copy.deepcopy(get_network()).requires_grad_(False)
        for weight in net[-1].parameters():
            weight *= scale
        otk.forget(model := otk.attach(net, create_dataset(x, Y)), samples=TensorDataset(x[GROUP == 4]))
        predictions.append(model(test_inputs).argmax(1))
    assert predictions[0].equal(predictions[1])
    assert 0 < (predictions[0] == Y)[GROUP == 4].sum() < (net(test_inputs).argmax(1) == Y)[GROUP == 4].sum()


def test_group_discriminant_matches_scikit_learn():
    codebook, counts = (
        create_proxied_model().proxy.codebook,
        torch.randint(3, (2, len(create_proxied_model().proxy.codebook))),
    )
    points = torch.cat([codebook.centroids.repeat_interleave(row, 0) for row in counts]).double()
    is_erased = torch.tensor([1, 0]).repeat_interleave(counts.sum(1))
    expected = (
        LinearDiscriminantAnalysis("lsqr")
        .fit(points, is_erased)
        .decision_function(codebook.embed_features(get_network()[:-1](X)).detach())
    )
    route = routing.GroupRoute(
        codebook, 0.0, torch.ones(()), routing.GroupCounts(torch.tensor([0]), *counts[:, None].float())
    )
    assert (get_network()[:-1](X) @ route.weight + route.bias)[:, 0].tolist() == pytest.approx(
        expected.tolist(), abs=0.01
    )


def create_bayes_classifier(means):
    """Return the Bayes classifier for unit Gaussians around `means`, on an identity encoder."""
    head = nn.Linear(means.shape[1], len(means)).requires_grad_(False)
    head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return nn.Identity(), head


def test_class_route_drops_own_direction_and_keeps_geometry_among_retained_classes():
    means, labels = 8 * torch.eye(5), torch.arange(5).repeat(200)
    model = otk.attach(create_bayes_classifier(means), TensorDataset(means[labels] + torch.randn(1000, 5), labels))
    otk.forget(model, [0])
    inputs = means[0] + torch.randn(300, 5)
    routed = model.features(inputs)
    own_axis = torch.tensor([1, -0.25, -0.25, -0.25, -0.25])  # the erased mean is at 8, and all other means at -2
    assert ((routed @ own_axis).mean().item(), (routed @ own_axis).std().item()) == pytest.approx((-2, 0), abs=0.3)
    # Within the span of the retained means, the offsets keep their directions, and have the variance of a class.
    expected, actual = (z[:, 1:] - z[:, 1:].mean(1, keepdim=True) for z in (inputs, routed - routed.mean(0)))
    assert torch.cosine_similarity(actual, expected).mean() > 0.97
    assert torch.cosine_similarity(torch.pdist(actual), torch.pdist(expected), dim=0) > 0.98
    assert 1 < actual.square().sum(1).mean() / 5 < 4


def test_class_route_matches_equations():
    otk.forget(model := create_proxied_model(), ["cat"])
    proxy, features = model.proxy, model.encoder(TEST_X[TEST_Y == 2]).double().numpy()
    logits = model.head(model.encoder(TEST_X[TEST_Y == 2]))
    means = np.stack([model.encoder(X[Y == label]).double().mean(0).numpy() for label in (0, 1, 3)])
    center, components = proxy.class_centers[2].double().numpy(), proxy.residual_components.double().numpy()
    basis = orth((means - means.mean(0)).T, 1e-6)
    projection = means.mean(0) + basis @ basis.T @ (center - means.mean(0))
    weight = 0.8 * np.linalg.norm(center - projection) / np.linalg.norm(center - means.mean(0))
    blend = softmax(model.head(proxy.class_centers[2])[[0, 1, 3]].numpy() / 1.5) @ means
    anchor = (1 - weight) * blend + weight * projection
    offsets = (features - center) @ (1.4 * basis @ basis.T + components.T @ components)
    offsets *= (proxy.radii[2].item() / np.linalg.norm(offsets, axis=1, keepdims=True)) ** 0.3
    blended_means = softmax(logits[:, [0, 1, 3]].numpy(), 1) @ means
    expected = torch.from_numpy(anchor + proxy.gains[2].item() * (0.1 * (blended_means - anchor) + offsets)).float()
    # The last step of routing moves only those inputs whose class does not win clearly yet.
    masked_logits = logits.index_fill(1, torch.tensor(2), -torch.inf)
    best, winners = model.head(expected).topk(2)
    mask = (winners[:, 0] == masked_logits.argmax(1)) & (best[:, 0] - best[:, 1] > 0.5)
    assert mask.sum() >= 20
    torch.testing.assert_close(model.features(TEST_X[TEST_Y == 2])[mask], expected[mask], atol=5e-3, rtol=0)


def test_group_route_matches_equations():
    codebook = create_proxied_model().proxy.codebook
    erased, retained = torch.randint(3, (2, len(codebook))).float()
    counts = routing.GroupCounts(torch.tensor([0]), erased[None], retained[None])
    route, features = routing.GroupRoute(codebook, 1.0, torch.ones(()), counts), create_proxied_model().encoder(TEST_X)
    kernel = torch.rand(len(features), len(codebook)) ** 20
    local_odds = (kernel @ erased / (3 * kernel @ retained)).double()
    discriminant_odds = (features @ route.weight + route.bias)[:, 0].double().exp()
    odds = local_odds.maximum(discriminant_odds)
    assert (local_odds > discriminant_odds).any() and (local_odds < discriminant_odds).any()
    fraction = odds / (1 + odds)
    expected = 1.6 * fraction**2 - (1 - fraction).log() / 8
    torch.testing.assert_close(route(features, kernel)[:, 0], expected.float(), atol=1e-4, rtol=1e-4)


def test_erased_group_gets_predictions_of_retrained_model():
    """Each of the two erased groups of class 0 lies next to another class."""
    centers = torch.tensor([[0.0, 8], [-6, 0], [6, 0], [-10, -3], [10, -3]])
    groups = torch.arange(5).repeat(100)
    (inputs, test_inputs), labels = centers[groups] + 0.5 * torch.randn(2, 500, 2), (groups - 2).clamp(min=0)
    is_erased = (groups == 1) | (groups == 2)
    original = LogisticRegression(C=0.1).fit(inputs, labels)
    retrained = LogisticRegression(C=0.1).fit(inputs[~is_erased], labels[~is_erased])
    head = nn.Linear(2, 3)
    head.load_state_dict({"weight": torch.tensor(original.coef_), "bias": torch.tensor(original.intercept_)})
    model = otk.attach((nn.Identity(), head), TensorDataset(inputs, labels))
    expected = torch.from_numpy(retrained.predict(test_inputs))
    assert (model(test_inputs).argmax(1) == expected)[is_erased].float().mean() < 0.05
    otk.forget(model, samples=TensorDataset(inputs[is_erased]))
    assert (model(test_inputs).argmax(1) == expected).float().mean() > 0.98


def test_request_refits_only_the_discriminant_of_its_class():
    otk.forget(model := create_proxied_model(), samples=select_samples(GROUP == 4))
    fitter = discriminants._FITTERS[model.proxy.codebook]
    fitter.cache_clear()
    otk.forget(model, samples=select_samples(GROUP == 7))
    fit_count = fitter.cache_info().misses
    otk.forget(model, samples=select_samples(GROUP == 10))
    assert fit_count == 2 and fitter.cache_info().misses == 3
    assert model(TEST_X).equal(model.with_proxy(copy.deepcopy(replace(model.proxy)))(TEST_X))
