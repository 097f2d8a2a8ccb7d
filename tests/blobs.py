"""A small problem with known structure, and independent references for what the proxy should hold."""

import functools

import torch
from torch import nn
from torch.utils.data import TensorDataset

import otk

CLASSES, GROUPS, WIDTH = 4, 3, 12
NAMES = ["ant", "bee", "cat", "dog"]


def generate_blobs(per_group=40, seed=0):
    """Each class is three separate groups of points. Returns inputs, labels and groups."""
    generator = torch.Generator().manual_seed(0)
    centers = 3 * torch.randn(CLASSES, 1, WIDTH, generator=generator) + 2 * torch.randn(
        CLASSES, GROUPS, WIDTH, generator=generator
    )
    groups = torch.arange(CLASSES * GROUPS).repeat(per_group)
    noise = torch.randn(len(groups), WIDTH, generator=torch.Generator().manual_seed(seed + 1))
    return centers.flatten(0, 1)[groups] + 0.5 * noise, groups // GROUPS, groups


def create_dataset(x, y):
    data = TensorDataset(x, y)
    data.classes = NAMES
    return data


def train_network(x, y, seed=0, start=0):
    torch.manual_seed(start)
    net = nn.Sequential(nn.Linear(WIDTH, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, CLASSES))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    with torch.enable_grad():
        for rows in torch.randint(len(x), (100, 128), generator=torch.Generator().manual_seed(seed)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
    return net.eval()


X, Y, GROUP = generate_blobs()
TEST_X, TEST_Y, TEST_GROUP = generate_blobs(seed=1)


@functools.cache
def get_network():
    return train_network(X, Y)


@functools.cache
def _attach_once(mode):
    return otk.attach(get_network(), create_dataset(X, Y), mode, random_features=64, trained_on_other_data=True)


def create_proxied_model(mode="knockout"):
    """A fresh model that has erased nothing. All of them share one proxy, which no request changes in place."""
    model = _attach_once(mode)
    return model.with_proxy(model.proxy)


def select_samples(selection):
    return TensorDataset(X[selection], Y[selection])


def compute_statistics(model, x, y):
    """Compute the statistics of these samples from their definition, as dense (class, token) arrays."""
    codebook = model.proxy.codebook
    embeddings = (model.encoder(x).double() - codebook.center.double()) @ codebook.down_projection.double()
    distances = (embeddings[:, None] - codebook.centroids.double()).square().sum(2)
    weights = (torch.exp((distances.amin(1, keepdim=True) - distances) / codebook.temperature) - 1e-3).clamp(min=0)
    weights, classes = weights / weights.sum(1, keepdim=True), nn.functional.one_hot(y, CLASSES).double()
    return classes.T @ weights, torch.einsum("nc,nk,nd->ckd", classes, weights, embeddings)


def get_stored_statistics(proxy):
    """Return the proxy's statistics in the same dense form."""
    statistics, token_count = proxy.statistics, len(proxy.codebook)
    counts = torch.zeros(CLASSES * token_count).double()
    sums = counts.new_zeros(len(counts), statistics.sums.shape[1])
    counts[statistics.cells] = statistics.counts
    sums[statistics.cells[statistics.counts > statistics.min_count]] = statistics.sums
    return counts.view(CLASSES, token_count), sums.view(CLASSES, token_count, -1)
