"""Reroute the inputs that depend on erased data. docs/architecture.md has the equations, with these constants."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from otk.proxy.base import Head, InferenceTables
from otk.proxy.codebook import Codebook
from otk.proxy.discriminants import fit_discriminant

GATE_START, GATE_END = 0.05, 0.3
"""The weight on erased data up to which an input is unchanged, and from which it is fully rerouted."""
SPAN_GAIN = 1.4
"""A retrained encoder spreads an erased class more widely among the retained ones than the original does."""
INTERPOLATION_WEIGHT = 0.1
"""How far an input moves from its class's anchor to the retained class means that the head finds likeliest for it."""
MAX_PROJECTION_WEIGHT = 0.8
"""How far, at most, an anchor moves from the head's blend of retained means to the projection of the class center."""
ANCHOR_TEMPERATURE = 1.5
"""The softmax temperature of that blend."""
NORM_EXPONENT = 0.3
"""A retrained encoder has no typical and atypical members of an erased class, so the offsets' norms are equalized."""
DISCRIMINANT_RIDGE = 0.6
"""The fraction of the variance around the centroids that is added to the covariance in a group's discriminant."""
LOCAL_ODDS_DIVISOR = 3
"""Discounts the odds that the nearest tokens give, which are noisier than the discriminant's."""
QUADRATIC_PENALTY_WEIGHT, LOG_PENALTY_WEIGHT = 1.6, 0.125
"""In logit units: a class's penalty on any input of its erased group, and per nat of density that it lost."""
MIN_MARGIN, MARGIN_WEIGHT = 0.01, 0.5
"""The winner's margin after rerouting, as fractions of the margin at its class mean."""


def compute_gate(erased_weight: Tensor) -> Tensor:
    """Map an input's weight on erased data to the fraction by which it is rerouted."""
    return ((erased_weight - GATE_START) / (GATE_END - GATE_START)).clamp(0, 1)


class GroupCounts(NamedTuple):
    """The soft counts of classes that lost a group, with one row per class and one column per token."""

    classes: Tensor
    erased: Tensor
    retained: Tensor


class ClassRoute(InferenceTables):
    """Keeps an input's position among the retained classes, and drops the direction that only its erased class has."""

    classes: Tensor
    centers: Tensor
    anchors: Tensor
    """The point among the retained class means on which each erased class is centered afterwards."""
    radii: Tensor
    gains: Tensor
    axes: Tensor
    """The rows along which an input's offset from its class center is kept, scaled by the square root of their gain."""

    def forward(self, features: Tensor, logits: Tensor, blended_means: Tensor) -> Tensor:
        weights = logits[:, self.classes].softmax(1)
        anchor, offset = weights @ self.anchors, (features - weights @ self.centers) @ self.axes.T @ self.axes
        ratio = (weights @ self.radii)[:, None] / offset.norm(dim=1, keepdim=True).clamp(min=1e-12)
        offset = offset * ratio.where(ratio > 0, 1) ** NORM_EXPONENT
        return anchor + (weights @ self.gains)[:, None] * (INTERPOLATION_WEIGHT * (blended_means - anchor) + offset)


class GroupRoute(InferenceTables):
    """Lowers the logit of each class that lost a group, where that group provided the class's density."""

    classes: Tensor
    erased_counts: Tensor
    retained_counts: Tensor
    weight: Tensor
    bias: Tensor
    """features @ weight + bias are the log odds of each group against the rest of its class."""
    logit_scale: Tensor

    def __init__(self, codebook: Codebook, token_variance: float, logit_scale: Tensor, counts: GroupCounts) -> None:
        """Fit each class's linear discriminant between its erased and its retained counts, located at the centroids."""
        pairs, ridge = torch.stack([counts.erased, counts.retained], 1), DISCRIMINANT_RIDGE * token_variance
        weights, biases = zip(*(fit_discriminant(codebook, ridge, pair) for pair in pairs), strict=True)
        weight = codebook.down_projection @ torch.stack(weights, 1).float()
        bias = torch.stack(biases).float() - codebook.center @ weight
        columns = {"classes": counts.classes, "erased_counts": counts.erased.T, "retained_counts": counts.retained.T}
        super().__init__(**columns, weight=weight, bias=bias, logit_scale=logit_scale)

    def forward(self, features: Tensor, kernel: Tensor) -> Tensor:
        """Return each class's penalty in units of `logit_scale`, from the group's fraction s of its density."""
        # The discriminant generalizes better to new inputs. The tokens also find a group that is not separable.
        local = torch.log1p(kernel @ self.erased_counts / (kernel @ self.retained_counts * LOCAL_ODDS_DIVISOR + 1e-12))
        log_loss = F.softplus(torch.addmm(self.bias, features, self.weight)).maximum(local)  # -log(1 - s)
        return QUADRATIC_PENALTY_WEIGHT * torch.expm1(-log_loss).square() + LOG_PENALTY_WEIGHT * log_loss

    def find_excluded(self, features: Tensor, kernel: Tensor, logits: Tensor) -> Tensor:
        """Return a mask of the classes that lose by their group's penalty alone, whatever else is erased."""
        penalty = self(features, kernel)
        erased_weight = kernel @ (self.erased_counts > 0).to(kernel.dtype) / kernel.sum(1, keepdim=True)
        own, (best, second) = logits[:, self.classes], logits.topk(2).values.split(1, 1)
        loses = own - self.logit_scale * penalty < best.where(own < best, second)
        is_excluded = loses & (compute_gate(erased_weight.maximum(penalty / 2)) > 0.5)
        return torch.zeros_like(logits).index_add(1, self.classes, is_excluded.to(logits.dtype)) > 0


class Router(InferenceTables):
    """All that inference needs in knockout mode."""

    down_projection: Tensor
    keys: Tensor
    bias: Tensor
    """features @ down_projection @ keys + bias are the tokens' scores."""
    retired_masks: Tensor
    """Two columns of 0 and 1: the tokens that were retired with a class, and with a group."""
    logit_mask: Tensor
    """-inf for the erased classes, else 0."""
    means: Tensor
    mean_logits: Tensor
    class_route: ClassRoute | None
    group_route: GroupRoute | None
    guard_route: GroupRoute | None
    decoder: Any
    """The codebook's centroids, inverse projection and center, if a group is erased."""

    def compute_kernel(self, features: Tensor) -> Tensor:
        """Return each row's weights on the tokens, scaled so that the largest is 1."""
        scores = torch.addmm(self.bias, features @ self.down_projection, self.keys)
        return (scores - scores.amax(1, keepdim=True)).clamp(min=-50).exp()

    def compute_gates(self, features: Tensor, logits: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far each input is rerouted, for a class and for a group, and its target logits."""
        class_weight, group_weight = (kernel @ self.retired_masks / kernel.sum(1, keepdim=True)).unbind(1)
        targets = masked_logits = logits + self.logit_mask
        if (class_route := self.class_route) is not None:
            class_weight = class_weight.maximum(logits.softmax(1)[:, class_route.classes].sum(1))
        if (route := self.group_route) is not None:
            penalty = torch.zeros_like(logits).index_copy(1, route.classes, route(features, kernel))
            group_weight = group_weight.maximum(penalty.gather(1, targets.argmax(1, keepdim=True))[:, 0] / 2)
            targets = targets - route.logit_scale * penalty
        if self.guard_route is not None:
            # One class must remain possible, so the least likely retained one is never excluded.
            least_likely = (logits - self.logit_mask).argmin(1, keepdim=True)
            excluded = self.guard_route.find_excluded(features, kernel, logits).scatter(1, least_likely, False)
            group_weight = group_weight.maximum(excluded.gather(1, masked_logits.argmax(1, keepdim=True))[:, 0])
            best = targets.masked_fill(excluded, -torch.inf).amax(1, keepdim=True)
            targets = targets.where(~excluded, best - (targets - best).abs())
        return compute_gate(torch.stack([class_weight, group_weight], 1)), targets

    def forward(self, features: Tensor, head: Head) -> Tensor:
        logits, kernel = head(features), self.compute_kernel(features)
        gates, targets = self.compute_gates(features, logits, kernel)
        is_gated = gates.any(1, keepdim=True)
        if features.is_cpu and not torch.compiler.is_compiling() and not is_gated.any():
            return features  # on a GPU, the synchronization would cost more than it saves
        routed, blended_means, target_margin = features, targets.softmax(1) @ self.means, torch.zeros_like(gates[:, 1:])
        if self.class_route is not None:
            routed = routed.lerp(self.class_route(features, logits, blended_means), gates[:, :1])
        if (decoder := self.decoder) is not None:
            # Blends of the means alone span a hyperplane, as does a constant margin: either identifies the group.
            embeddings = kernel @ decoder.centroids / kernel.sum(1, keepdim=True)
            residual = features - decoder.center - embeddings @ decoder.inverse_projection
            routed = routed.lerp(blended_means + residual, gates[:, 1:])
            best, second = targets.topk(2).values.split(1, 1)
            target_margin = gates[:, 1:] * (best - second).clamp(max=1e30)
        return self._enforce_winners(routed, head(routed), targets.argmax(1), target_margin).where(is_gated, features)

    def _enforce_winners(self, features: Tensor, logits: Tensor, winners: Tensor, target_margin: Tensor) -> Tensor:
        """Move towards each winner's mean just far enough for the head to predict it. Exact for a linear head."""
        deficit = logits - logits.gather(1, winners[:, None])
        mean_logits = self.mean_logits[winners]
        surplus = (mean_logits.gather(1, winners[:, None]) - mean_logits).clamp(min=0)
        margin = surplus * (MIN_MARGIN + MARGIN_WEIGHT * target_margin / (target_margin + surplus).clamp(min=1e-12))
        step = ((deficit + margin) / (deficit + surplus).clamp(min=1e-12)).where(deficit + margin > 0, 0)
        return features.lerp(self.means[winners], step.amax(1, keepdim=True).clamp(max=1))
