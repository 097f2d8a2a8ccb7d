"""Mode `exact`: a linear discriminant head, solved in closed form from sums over the samples.

With φ the expanded features, the sums are G = Σ φ φᵀ and, for each class, S_c = Σ φ. Nothing else depends on the
data. G is stored as P = (G + λI)⁻¹, which the Woodbury identity updates for k samples in time k·m², not m³.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.data.feature_cache import MAX_FEATURE_COUNT
from otk.errors import OTKError
from otk.proxy.base import FitInputs, Head, InferenceTables, Proxy
from otk.proxy.packed_matrix import PackedSymmetricMatrix
from otk.proxy.sample_index import SampleIndex
from otk.utilities.devices import CPU, move_tensors, select_compute_device

RIDGE = 0.3
"""λ. The features have unit length, so one value suits every encoder and need not be tuned on the data."""
GRAM_NOISE_NORM = 1e-5
"""The encoder's rounding differs between batches, so a subtraction leaves a residue of about 1e-6. In directions that
no other sample uses, it would reveal the erased one. Noise of this norm hides it."""
_BLOCK_SIZE = 512


@dataclass(eq=False, repr=False, kw_only=True)
class ExactProxy(Proxy, mode="exact"):
    """Replaces the model's head."""

    projection: Tensor
    """Random, and drawn from the seed alone."""
    inverse_gram: PackedSymmetricMatrix
    class_sums: Tensor
    solution: Tensor
    """P Sᵀ."""

    replaces_head = True

    @classmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        settings, cache = fields["settings"], inputs.cache
        if (size := cache.feature_count + settings.random_features) > MAX_FEATURE_COUNT:
            raise OTKError(
                f"Exact mode takes up to {MAX_FEATURE_COUNT:,} features, but the encoder's {cache.feature_count:,} and "
                f"random_features={settings.random_features} make {size:,}."
            )
        projection = _draw_projection(cache.feature_count, settings.random_features, settings.seed)
        on_device = projection.to(cache.device, torch.float64)
        gram = PackedSymmetricMatrix.from_rows(on_device.new_zeros(1, size))
        sums = on_device.new_zeros(len(fields["metadata"].classes), size)
        for features, labels in cache.iterate_chunks(cache.device):
            gram.add_gram(expanded := expand_features(features.double(), on_device), in_place=True)
            sums.index_add_(0, labels, expanded)
        bands, sums = inputs.context.all_reduce(gram.bands), inputs.context.all_reduce(sums)
        noise = torch.randn(len(bands), generator=inputs.secret_generator).to(cache.device)
        dense = PackedSymmetricMatrix(size, bands.add_(noise * (GRAM_NOISE_NORM / (2 * size**0.5)))).to_dense()
        dense.diagonal().add_(RIDGE)
        inverse = PackedSymmetricMatrix.from_dense(torch.cholesky_inverse(torch.linalg.cholesky(dense)))
        solved = {"inverse_gram": inverse, "class_sums": sums, "solution": inverse.multiply_rows(sums).T}
        return cls(**fields, projection=projection, **move_tensors(solved, CPU))  # type: ignore[arg-type]

    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        if len(self.sample_index) - len(sample_index) > len(labels):
            raise OTKError(
                "In exact mode a class is erased through its samples, since their second moments must be subtracted. "
                "Pass all of them as `samples`, or as --samples DIRECTORY."
            )
        return self.update_sums(sample_index, features, labels, -1)

    def update_sums(self, sample_index: SampleIndex, features: Tensor, labels: Tensor, sign: int) -> Self:
        """Add (`sign` 1) or subtract (-1) samples. `sample_index` is the index afterwards."""
        device = CPU if self.tables is None else select_compute_device(self.tables.weight.device)
        state = self.inverse_gram, self.class_sums, self.solution, self.projection, features, labels
        inverse, sums, solution, projection, features, labels = move_tensors(state, device)
        for start in range(0, len(labels), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            expanded = expand_features(features[block].double(), projection)
            product = inverse.multiply_rows(expanded)
            identity = torch.eye(len(expanded), dtype=torch.float64, device=device)
            factor, info = torch.linalg.cholesky_ex(identity + sign * product @ expanded.T)
            if info:
                raise OTKError("These features are not among those that were added. Attach again, without the samples.")
            update = torch.linalg.solve_triangular(factor, product, upper=False)
            sums = sums.index_add(0, labels[block], expanded, alpha=sign)
            solution = solution.index_add(1, labels[block], product.T, alpha=sign)
            solution.addmm_(update.T, update @ sums.T, alpha=-sign)
            inverse = inverse.add_gram(update, -sign, in_place=start > 0)
        inverse, sums, solution = move_tensors((inverse, sums, solution), CPU)
        has_samples = sample_index.counts > 0  # an empty class's sums hold only rounding errors
        sums, solution = sums * has_samples[:, None], solution * has_samples
        return replace(self, sample_index=sample_index, inverse_gram=inverse, class_sums=sums, solution=solution)

    def build_tables(self, head: Head) -> InferenceTables:
        """Solve for the head, with the within-class covariance (G + λI - Σ S_c S_cᵀ / n_c) / N."""
        counts, total = self.sample_index.counts.double(), len(self.sample_index)
        within_class = counts.clamp(min=1).diag() - self.class_sums @ self.solution
        weight = total * torch.linalg.solve(within_class, self.solution.T)
        bias = (counts / total).log() - (weight * self.class_sums).sum(1) / (2 * counts.clamp(min=1))
        # A common offset changes no prediction, and removing it leaves float32's precision for the differences.
        has_samples = counts > 0
        weight = (weight - weight[has_samples].mean(0)) * has_samples[:, None]
        bias = (bias - bias[has_samples].mean()).float().clamp(min=torch.finfo(torch.float32).min)
        return InferenceTables(projection=self.projection, weight=weight.float(), bias=bias)

    def forward(self, features: Tensor, head: Head) -> Tensor:
        return expand_features(features, self.tables.projection)

    def compute_logits(self, features: Tensor, head: Head) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.linear(features, self.tables.weight, self.tables.bias)


def expand_features(features: Tensor, projection: Tensor) -> Tensor:
    """Return φ: the features, damped by asinh and normalized, followed by the squares of random projections.

    Each step uses one sample alone. The projections exclude the sample's own mean, which after a ReLU would dominate.
    """
    normalized = F.normalize((F.normalize(features, dim=1) * 2 * features.shape[1] ** 0.5).asinh(), dim=1)
    centered = F.normalize(normalized - normalized.mean(1, keepdim=True), dim=1)
    return torch.cat([normalized, (centered @ projection.to(normalized.dtype)).square()], dim=1)


def _draw_projection(width: int, count: int, seed: int) -> Tensor:
    """Concatenate random rotations, whose columns are less redundant than independent directions."""
    noise = torch.randn(count // width + 1, width, width, generator=torch.Generator().manual_seed(seed))
    rotations = torch.linalg.qr(noise).Q.transpose(0, 1).flatten(1)[:, :count]
    return rotations * (0.4 * width / max(count, 1) ** 0.5) ** 0.5  # the squares then have a norm near 0.7
