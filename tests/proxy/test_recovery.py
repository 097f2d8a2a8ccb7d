"""Attempts to recover an erased sample's features from one saved file.

Each attack is also run with its defense disabled, where it must succeed: otherwise its failure would show nothing.
"""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.proxy import codebook_initialization, exact, knockout
from otk.proxy.packed_matrix import PackedSymmetricMatrix

WIDTH = 32


@pytest.fixture
def clusters():
    """Twelve tight clusters, so that k-means converges and each centroid would be exactly its token's mean."""
    cluster = torch.arange(12).repeat(20)
    return 20 * torch.randn(12, WIDTH)[cluster] + torch.randn(240, WIDTH), cluster % 3, cluster


def save_without_first_sample(net, x, y, **options):
    model = otk.attach(net, TensorDataset(x, y), trained_on_other_data=True, **options)
    assert otk.forget(model, samples=TensorDataset(x[:1], y[:1])).removed == 1
    otk.save(model, "model.otk", overwrite=True)
    return load_file("model.otk")


def compute_differencing_errors(x, y, cluster):
    """Return each difference's distance to the sample, relative to that of the sample's cluster mean."""
    tensors = save_without_first_sample((nn.Identity(), nn.Linear(WIDTH, 3)), x, y, tokens=3, temperature=0.01)
    center, projection, centroids = (tensors[f"codebook.{name}"].double() for name in ("centre", "down", "addresses"))
    cells, counts, initial_counts = (tensors[f"statistics.{name}"] for name in ("cells", "mass", "sealed_mass"))
    token, sums = cells[(initial_counts - counts).argmax()] % len(centroids), tensors["statistics.sums"]
    on_token = cells % len(centroids) == token
    by_token = initial_counts[on_token].sum() * centroids[token] - sums[on_token[counts > 2.5]].sum(0)
    by_class = tensors["members.sealed"][0] * tensors["centres"][0] - tensors["class_sums"][0]
    overall = len(x) * center - tensors["class_sums"].sum(0)
    baseline_error = x[0] - x[cluster == 0].mean(0)
    errors = [(by_token - (x[0] - center) @ projection).norm() / (baseline_error.double() @ projection).norm()]
    return errors + [(estimate - x[0]).norm() / baseline_error.norm() for estimate in (by_class, overall)]


class BatchDependentEncoder(nn.Module):
    """Gives slightly other features in a batch of one, as real encoders do."""

    def forward(self, x):
        return x * (1 + 5e-7 * torch.randn_like(x)) if len(x) == 1 else x


def compute_residue_alignment(x, y):
    """Look for the sample in the directions that the retained samples, fewer than the features, leave unused."""
    tensors = save_without_first_sample((BatchDependentEncoder(), None), x, y, mode="exact", random_features=256)
    inverse = PackedSymmetricMatrix(WIDTH + 256, tensors["inverse.bands"]).to_dense()
    gram = inverse.inverse() - exact.RIDGE * torch.eye(len(inverse)).double()
    values, vectors = torch.linalg.eigh((gram + gram.T) / 2)
    unused, values = vectors[:, : 1 - len(x)], values[: 1 - len(x)]
    residue = F.normalize(exact.expand_features(x[:1], tensors["projection"]).double() @ unused, dim=1)[0]
    return float(residue[values.abs().topk(2).indices].norm())


def test_knockout_file_resists_differencing(clusters, monkeypatch):
    assert min(compute_differencing_errors(*clusters)) > 1
    for module in (codebook_initialization, knockout):
        monkeypatch.setattr(module, "add_gaussian_noise", lambda mean, *_: mean)
    assert max(compute_differencing_errors(*clusters)) < 0.25


def test_knockout_file_has_no_statistic_of_fewer_than_three_samples(clusters):
    x, y, _ = clusters
    x[1:3] += 500 * torch.randn(2, WIDTH)  # outliers, which k-means gives tokens of their own
    y[5], y[6] = (y[5] + 1) % 3, 3  # one sample among those of another class, and a class of one
    tensors = save_without_first_sample((nn.Identity(), nn.Linear(WIDTH, 4)), x, y, tokens=40)
    embeddings = (x - tensors["codebook.centre"]) @ tensors["codebook.down"]
    for name, tensor in tensors.items():
        for samples in (x, embeddings):
            if tensor.ndim == 2 and tensor.shape[1] == samples.shape[1] and len(tensor):
                assert F.cosine_similarity(tensor[:, None].double(), samples.double(), dim=2).max() < 0.9999, name


def test_gram_noise_hides_rounding_residue(monkeypatch):
    x, y = torch.randn(40, WIDTH), torch.arange(40) % 2
    assert compute_residue_alignment(x, y) < 0.3
    monkeypatch.setattr(exact, "GRAM_NOISE_NORM", 0)
    assert compute_residue_alignment(x, y) > 0.95


def test_exact_file_equals_that_of_retained_data():
    x, y = torch.randn(60, WIDTH), torch.arange(60) % 3
    erased = save_without_first_sample((nn.Identity(), None), x, y, mode="exact", random_features=64)
    otk.save(
        otk.attach(
            (nn.Identity(), None), TensorDataset(x[1:], y[1:]), "exact", random_features=64, trained_on_other_data=True
        ),
        "fresh.otk",
    )
    fresh = load_file("fresh.otk")
    for name, tensor in erased.items():
        if tensor.is_floating_point():
            assert torch.allclose(tensor.sort().values, fresh[name].sort().values, atol=1e-3), name
