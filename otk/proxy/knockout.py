"""Knockout in a classifier, whose head helps to decide where an input is routed."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.proxy import routing
from otk.proxy.base import FitInputs, Head, InferenceTables
from otk.proxy.codebook import Codebook
from otk.proxy.codebook_initialization import add_gaussian_noise, compute_std, find_nearest
from otk.proxy.projections import compute_principal_axes
from otk.proxy.routing import ClassRoute, GroupCounts, GroupRoute, Router
from otk.proxy.statistics import MIN_GROUP_COUNT
from otk.proxy.tokens import RetiringProxy
from otk.utilities.devices import move_tensors

MAX_RESIDUAL_COMPONENTS = 64
_UNRIVALED_GUARD_FACTOR = 1e3


@dataclass(eq=False, repr=False, kw_only=True)
class KnockoutProxy(RetiringProxy, mode="knockout"):
    """Moves inputs among the retained classes, as retraining would."""

    class_centers: Tensor
    """The mean of each class at attach, with Gaussian noise. Like a centroid, it is kept after an erasure."""
    residual_components: Tensor
    """The leading principal axes of the features outside the span of the class means."""
    radii: Tensor
    """For each class, the root mean square of the part of an offset that routing keeps."""
    gains: Tensor
    """For each class, the factor that restores its variance, which a retrained encoder does not shrink."""
    guards: GroupCounts
    """The counts at the time when a group's erasure was acknowledged. No later request changes what they exclude."""

    allows_mixed_precision = True

    @classmethod
    def _fit_fields(cls, inputs: FitInputs, codebook: Codebook, up: Tensor, features: Tensor, counts: Tensor) -> dict:
        fields = super()._fit_fields(inputs, codebook, up, features, counts)
        means = _compute_means(fields["class_sums"], counts, codebook.center)
        geometry = partial(_fit_geometry, inputs, features, *move_tensors((codebook, means, counts), features.device))
        fields |= inputs.context.run_on_rank_zero(geometry)
        guards = GroupCounts(torch.empty(0, dtype=torch.int64), *(torch.empty(0, len(codebook)) for _ in range(2)))
        return fields | {"guards": guards}

    @cached_property
    def class_means(self) -> Tensor:
        """The mean features of each class, or its center if it is too small to store a sum."""
        return _compute_means(self.class_sums, self.sample_index.counts, self.class_centers)

    def compute_group_counts(self, classes: Tensor | None = None) -> GroupCounts:
        """Return the counts of `classes`, which are sorted. By default they are those that have lost a group."""
        statistics = self.statistics
        is_retired = torch.isin(statistics.cells, self.retired_cells)
        classes = statistics.classes[is_retired].unique() if classes is None else classes
        cell_mask = torch.isin(statistics.classes, classes)
        indices = torch.searchsorted(classes, statistics.classes[cell_mask]), statistics.tokens[cell_mask]
        columns = (statistics.initial_counts - statistics.counts) * is_retired, statistics.counts
        zeros = torch.zeros(len(classes), len(self.codebook))
        return GroupCounts(classes, *(zeros.index_put(indices, column[cell_mask].float()) for column in columns))

    def build_tables(self, head: Head) -> Router | None:
        codebook, has_groups, has_guards = self.codebook, len(self.retired_cells), len(self.guards.classes)
        if not (self.erased_classes or has_groups or has_guards):
            return None
        logit_mask = torch.where(self.sample_index.erased_class_mask, -torch.inf, 0)
        keys = codebook.centroids.T * (2 / codebook.temperature)
        decoder_tables = {name: getattr(codebook, name) for name in ("centroids", "inverse_projection", "center")}
        return Router(
            down_projection=codebook.down_projection,
            keys=keys,
            bias=codebook.centroids.square().sum(1) / -codebook.temperature
            - codebook.center @ codebook.down_projection @ keys,
            retired_masks=torch.stack([self.retired_mask, self.group_retired_mask], 1).float(),
            logit_mask=logit_mask,
            means=self.class_means,
            mean_logits=head(self.class_means),
            class_route=self._build_class_route(head, logit_mask) if self.erased_classes else None,
            group_route=self._build_group_route(head, self.compute_group_counts()) if has_groups else None,
            guard_route=self._build_group_route(head, self.guards) if has_guards else None,
            decoder=InferenceTables(**decoder_tables) if has_groups or has_guards else None,
        )

    def drop_erased_logits(self) -> None:
        if self.erased_classes:
            self.tables.mean_logits[:, self.erased_classes] = self.tables.mean_logits.min()
            if guard := self.tables.guard_route:  # a guard may have relied on an erased class as the rival that wins
                guard.logit_scale = guard.logit_scale * _UNRIVALED_GUARD_FACTOR

    def _build_class_route(self, head: Head, logit_mask: Tensor) -> ClassRoute:
        classes, retained_means = torch.tensor(self.erased_classes), self.class_means[logit_mask == 0]
        centers, basis, origin = self.class_centers[classes], _compute_span(retained_means), retained_means.mean(0)
        blends = ((head(centers) + logit_mask) / routing.ANCHOR_TEMPERATURE).softmax(1) @ self.class_means
        projections = (offsets := centers - origin) @ basis.T @ basis
        # Among many classes the projection is nearly the center itself, where a probe would find the class.
        outside_fraction = (offsets - projections).norm(dim=1) / offsets.norm(dim=1).clamp(min=1e-12)
        return ClassRoute(
            classes=classes,
            centers=centers,
            anchors=blends.lerp(origin + projections, routing.MAX_PROJECTION_WEIGHT * outside_fraction[:, None]),
            radii=self.radii[classes],
            gains=self.gains[classes],
            axes=torch.cat([basis * routing.SPAN_GAIN**0.5, self.residual_components]),
        )

    def _build_group_route(self, head: Head, counts: GroupCounts) -> GroupRoute:
        # The scale is the geometric mean of the logits' noise within a class and of the winner's margin. It grows with
        # the head's temperature, so that heads which predict alike also forget alike. No request changes it.
        logits = head(self.codebook.decode_embeddings(self.codebook.centroids[:: max(1, len(self.codebook) // 256)]))
        best, winners = logits.topk(2)
        noise = (logits - head(self.class_centers[winners[:, 0]])).var(1).mean().sqrt()
        return GroupRoute(self.codebook, self.token_variance, (noise * (best[:, 0] - best[:, 1]).mean()).sqrt(), counts)

    def _decode_cells(self, cells: Tensor) -> Tensor:
        codebook, means = self.codebook, self.class_means[self.statistics.classes[cells]]
        embeddings = (means - codebook.center) @ codebook.down_projection
        return means + (codebook.centroids[self.statistics.tokens[cells]] - embeddings) @ codebook.inverse_projection


def _compute_means(sums: Tensor, counts: Tensor, default: Tensor) -> Tensor:
    return (sums / counts[:, None].clamp(min=1)).float().where(counts[:, None] > MIN_GROUP_COUNT, default)


def _compute_span(means: Tensor) -> Tensor:
    """Return rows B for which Bᵀ B projects onto the differences of `means`."""
    if len(means) > means.shape[1]:
        return torch.eye(means.shape[1])
    centered = means.double() - means.double().mean(0)
    gram = centered @ centered.T
    gram.diagonal().add_(1e-6 * gram.diagonal().mean() + 1e-30)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(gram), centered, upper=False).float()


def _fit_geometry(inputs: FitInputs, features: Tensor, codebook: Codebook, means: Tensor, counts: Tensor) -> dict:
    between_class = (means - means.mean(0)).double()
    variances, span = compute_principal_axes(between_class, len(means))
    residual_variances, components = _fit_residual_components(centered := features - codebook.center, span.float())
    labels = find_nearest(centered, means - codebook.center)[0]
    in_span = (offsets := features - means[labels]) @ span.float()
    # Once the residual components outweigh a sample's position among the classes, a probe finds an erased class.
    components = components[:, residual_variances.cumsum(0) <= in_span.square().sum(1).mean()]
    own_axes = F.normalize(between_class @ span / variances, dim=1).float()[labels]  # the other means are equal on it
    shared_norms = in_span.square().sum(1) - (in_span * own_axes).sum(1).square()
    kept_norms = routing.SPAN_GAIN**2 * shared_norms + (offsets @ components).square().sum(1)
    norms = torch.stack([offsets.norm(dim=1).square(), kept_norms], 1)
    total, kept = norms.new_zeros(len(means), 2).index_add_(0, labels, norms).unbind(1)
    centers = add_gaussian_noise(means, compute_std(centered), counts[:, None].clamp(min=3), inputs.secret_generator)
    absent, present = (counts == 0).nonzero().flatten(), counts.nonzero().flatten()
    if len(absent):
        centers[absent] = codebook.move_to_classes(centers[present[absent % len(present)]], absent, inputs.head)
    return {
        "class_centers": centers,
        "residual_components": components.T,
        "gains": (total / kept).sqrt().nan_to_num(1).clamp(1 / routing.SPAN_GAIN, 3),
        "radii": (kept / labels.bincount(minlength=len(means)).clamp(min=1)).clamp(min=0).sqrt(),
    }


def _fit_residual_components(centered: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """Return the leading variances and axes outside `span`, by subspace iteration from a random start."""
    count = min(MAX_RESIDUAL_COMPONENTS, len(centered) // 16)
    residuals = centered.addmm(centered @ span, span.T, alpha=-1)
    shape = centered.shape[1], min(count + 16, *residuals.shape)
    basis = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(centered.device)
    for _ in range(2):
        basis = torch.linalg.qr(residuals.T @ (residuals @ basis)).Q
    eigenvalues, rotation = compute_principal_axes(residuals @ basis, count)
    singular_values, axes = eigenvalues.sqrt().float(), basis @ rotation.float()
    count = min(count, int((singular_values > 1e-3 * centered.norm()).sum()))
    return singular_values[:count].square() / len(centered), axes[:, :count]
