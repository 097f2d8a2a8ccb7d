"""Choose a sample of the cached features, and cluster it into a codebook."""

__lazy_modules__ = ["scipy.cluster.hierarchy"]

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from blake3 import blake3
from scipy.cluster.hierarchy import fcluster, ward
from torch import Tensor

from otk.data.feature_cache import EncodedBatch
from otk.errors import OTKError
from otk.proxy.base import FitInputs
from otk.proxy.codebook import Codebook, compute_scores, split_for_cache
from otk.proxy.config import Settings
from otk.proxy.statistics import MIN_GROUP_COUNT
from otk.utilities.devices import find_argmax, move_tensors

MAX_WARD_SAMPLES = 4096
_MAX_KMEANS_STEPS, _CONVERGED_FRACTION = 8, 0.03
"""K-means stops early once at most this fraction of the samples changes its centroid."""


def create_secret_generator(digests: list[bytes], seed: int) -> torch.Generator:
    """Return a generator that is reproducible from the data, and that the proxy file does not help to predict."""
    secret = blake3(np.sort(_truncate_digests(digests)).tobytes() + str(seed).encode()).digest(8)
    return torch.Generator().manual_seed(int.from_bytes(secret))


def add_gaussian_noise(mean: Tensor, std: Tensor | float, count: Tensor | int, generator: torch.Generator) -> Tensor:
    """Add one standard error of noise to a mean that is stored permanently.

    Without it, count × mean minus the retained sum would be an erased sample. With it, the error of that difference
    is √count times the samples' own standard deviation.
    """
    return mean + torch.randn(mean.shape, generator=generator).to(mean.device) * std / count**0.5


def compute_std(rows: Tensor) -> Tensor:
    """Return each column's standard deviation, several times faster than `Tensor.std` on a CPU."""
    return ((rows - rows.mean(0)).square_().sum(0) / (len(rows) - 1)).sqrt()


def sample_features(inputs: FitInputs, settings: Settings, class_count: int) -> tuple[Tensor, Tensor, int]:
    """Return features and labels from `sample_rows`, and the size of the codebook to fit to them."""
    distinct = np.unique(_truncate_digests(inputs.digests))
    token_count = settings.tokens or max(2, min(len(distinct) // 5, max(2048, 4 * class_count)))
    if len(distinct) < 3 * token_count:
        raise OTKError(
            f"There are fewer samples than {token_count} tokens need: each needs 3, and the data has {len(distinct)} "
            + (f"distinct ones. Set `tokens` to at most {len(distinct) // 3}." if len(distinct) >= 6 else "in all.")
        )
    return *sample_rows(inputs, max(32_768, 8 * token_count)), token_count


def sample_rows(inputs: FitInputs, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the features and labels at the lowest digests, on the cache's device.

    That sample is random, has no duplicates, and depends on neither the order of the data nor its sharding.
    """
    max_key, cache = np.unique(_truncate_digests(inputs.digests))[:max_count][-1], inputs.cache

    def select_local_rows() -> tuple[np.ndarray, Tensor, Tensor]:
        keys = _truncate_digests(cache.digests)
        indices = torch.from_numpy(np.flatnonzero(keys <= max_key))
        return keys[indices.numpy()], cache.select_rows(indices, cache.device), cache.labels[indices]

    keys, features, labels = zip(*inputs.context.gather_results(select_local_rows), strict=True)
    order = torch.from_numpy(np.unique(np.concatenate(keys), return_index=True)[1])
    all_features = features[0] if len(features) == 1 else torch.cat(features).to(cache.device)
    return all_features[order], torch.cat(labels)[order].to(cache.device)


def initialize_codebook(
    features: Tensor,
    targets: Tensor,
    variants: EncodedBatch | None,
    fit_projection: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]],
    token_count: int,
    settings: Settings,
    generator: torch.Generator,
) -> Codebook:
    """Project and cluster `features`. The result's temperature is the mean squared distance to the nearest centroid.

    `targets` is what the tokens must distinguish: each sample's logits or, if the head gives none, its label. With
    labels, the tokens alone must detect an erased class, so each class is clustered separately. `variants` count
    only for the projection.
    """
    if not (features != features[0]).any():
        raise OTKError("The encoder gives the same features for every sample, so they cannot be clustered.")
    center = add_gaussian_noise(features.mean(0), compute_std(features), len(features), generator)
    centered = features - center
    rows = torch.cat([centered, variants.features.to(center.device) - center]) if variants else centered
    row_targets = torch.cat([targets, variants.labels.to(center.device)]) if variants else targets
    projection, inverse = fit_projection(rows, row_targets, min(settings.width, max(2, len(features) // 4)))
    embeddings, centroids = centered @ projection, []
    parts = [embeddings] if targets.ndim > 1 else [embeddings[targets == label] for label in targets.unique()]
    for part in parts:
        # A small class gets as many tokens as an average one, if it has a dozen samples for each.
        count = max(token_count * len(part) // len(embeddings), min(token_count // len(parts), len(part) // 12), 1)
        centroids.append(_cluster_embeddings(part, count, settings.seed))
    distances = find_nearest(embeddings, torch.cat(centroids))[1]
    return Codebook(center, projection, inverse, torch.cat(centroids), float(distances.mean().clamp(min=1e-6)))


def anonymize_centroids(codebook: Codebook, features: Tensor, variance: float, generator: torch.Generator) -> Codebook:
    """Drop the centroids of fewer than three samples, and add noise to the others. `variance` is per dimension."""
    codebook = move_tensors(codebook, features.device)
    embeddings = (features - codebook.center) @ codebook.down_projection
    counts = find_nearest(embeddings, codebook.centroids)[0].bincount(minlength=len(codebook))
    mask = counts > MIN_GROUP_COUNT
    centroids = add_gaussian_noise(codebook.centroids[mask], variance**0.5, counts[mask, None], generator)
    return replace(codebook, centroids=centroids)


def _cluster_embeddings(embeddings: Tensor, count: int, seed: int) -> Tensor:
    if count == 1:
        return embeddings.mean(0, keepdim=True)
    if len(embeddings) <= MAX_WARD_SAMPLES:
        # Ward's method takes quadratic time, but unlike k-means it seldom merges two small groups, such as two faces.
        clusters = torch.from_numpy(fcluster(ward(embeddings.cpu().numpy()), count, "maxclust")).long() - 1
        zeros = embeddings.new_zeros(int(clusters.max()) + 1, embeddings.shape[1])
        return _average_clusters(embeddings, clusters.to(embeddings.device), zeros)
    order = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(seed))
    centroids, previous = embeddings[order[:count]], embeddings.new_full((), -1)
    for _ in range(_MAX_KMEANS_STEPS):
        clusters = find_nearest(embeddings, centroids)[0]
        centroids = _average_clusters(embeddings, clusters, centroids)
        if (clusters != previous).float().mean() <= _CONVERGED_FRACTION:
            break
        previous = clusters
    return centroids


def _average_clusters(embeddings: Tensor, clusters: Tensor, defaults: Tensor) -> Tensor:
    """A GPU adds in no fixed order. In float64 that does not show in the result."""
    sums = torch.zeros_like(defaults, dtype=torch.float64).index_add_(0, clusters, embeddings.double())
    sizes = clusters.bincount(minlength=len(defaults))[:, None]
    return (sums / sizes).float().where(sizes > 0, defaults)


def find_nearest(embeddings: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's nearest centroid, and the squared distance to it."""
    indices = torch.cat([find_argmax(compute_scores(rows, centroids, 1.0)) for rows in split_for_cache(embeddings)])
    return indices, centroids[indices].sub_(embeddings).norm(dim=1).square()


def _truncate_digests(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), dtype="<u8")[::4]
