"""Data and helpers for the tests of the methods."""

import torch
from blobs import X, Y, create_dataset, get_network
from torch.utils.data import Dataset

from otk.unlearn import methods

DATA = create_dataset(X, Y)
FORGET_MASK = Y == 2


def create_job(net=None, classes=(2,), samples=None):
    return methods.Job(get_network() if net is None else net, DATA, classes, samples, {})


def flatten_state(net):
    return torch.cat([value.flatten().double() for value in net.state_dict().values()])


def compute_update(method, net):
    """Return the change of the parameters, as one vector."""
    return torch.cat(
        [(a - b).flatten() for a, b in zip(method(net, DATA, [2]).model.parameters(), net.parameters(), strict=True)]
    )


def compute_gradient(loss, net):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(net.parameters()))])


class RecordingDataset(Dataset):
    """Exposes `labels`, and records the indices that are read."""

    has_exact_labels = True

    def __init__(self):
        self.labels, self.read_indices = Y.tolist(), set()

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read_indices.add(index)
        return X[index], self.labels[index]
