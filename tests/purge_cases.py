"""A small problem on which a network memorizes: overlapping classes, in which a few labels are wrong."""

import functools

import torch
from torch import nn
from torch.utils.data import TensorDataset

import otk

COUNT, WIDTH, CLASS_COUNT = 1200, 24, 4


def generate_samples(count, seed):
    centers = 0.6 * torch.randn(CLASS_COUNT, WIDTH, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % CLASS_COUNT
    return centers[labels] + torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed)), labels


X, Y = generate_samples(COUNT, 1)
IDS, SUBJECTS = [f"r{index}" for index in range(COUNT)], [f"user-{index // 20}" for index in range(COUNT)]
CANARIES = torch.arange(20)
"""The samples of user-0. Their labels are wrong, so only a model that was trained on them gives those labels."""
Y[CANARIES] = (Y[CANARIES] + 1) % CLASS_COUNT
TRAIN, VALIDATION = TensorDataset(X, Y), TensorDataset(*generate_samples(800, 2))


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, CLASS_COUNT))


def fit_network(network, inputs, labels, step_count=200):
    optimizer = torch.optim.AdamW(network.parameters(), 0.02)
    for _ in range(step_count):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
    return network.eval()


@functools.cache
def get_network():
    torch.manual_seed(0)
    return fit_network(Network(), X, Y)


@functools.cache
def _attach_once():
    return otk.attach(get_network(), TRAIN, ids=IDS, subjects=SUBJECTS, tokens=40)


def create_model(**request):
    """A fresh proxied model, after this request."""
    model = _attach_once().with_proxy(_attach_once().proxy)
    if request:
        otk.forget(model, **request)
    return model


def measure_accuracy(model, inputs, labels):
    return float((model(inputs).argmax(1) == labels).float().mean())


def measure_canary_recall(model):
    return measure_accuracy(model, X[CANARIES], Y[CANARIES])
