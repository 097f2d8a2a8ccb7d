"""Test whether residual information is concentrated along the direction in which retraining shifts the forget set."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from otk.metrics.base import SampleMetric, Scalar
from otk.metrics.cka import cka
from otk.metrics.membership_inference import pour_attack
from otk.metrics.shift import mean_shift

COMPONENTS = ("raw", "parallel", "orthogonal")


def decompose(features: Tensor, direction: Tensor) -> dict[str, Tensor]:
    """Return the raw features, their coordinate along `direction` (one column), and the orthogonal remainder."""
    unit = F.normalize(direction, dim=0).to(features.dtype)
    parallel = (features * unit).sum(1, keepdim=True)
    return dict(zip(COMPONENTS, (features, parallel, features.addcmul(parallel, unit, value=-1)), strict=True))


def subspace_residuals(
    original: Tensor, unlearned: Tensor, reference: Tensor, labels: Tensor, member: Tensor, forget: Tensor
) -> dict[str, Tensor]:
    """Compare the unlearned features with the reference's in the components `raw`, `parallel` and `orthogonal`.

    Returns:
        `cka_COMPONENT` on the forget set, `attack_gap_COMPONENT` (the distance between the POUR success rates), and
        with the suffix `_ratio` each value divided by the raw one, unless that is zero.
    """
    scored = forget.bool() & member.bool()
    direction = mean_shift(original[scored], reference[scored])
    models = decompose(unlearned, direction), decompose(reference, direction)
    similarities = {name: cka(models[0][name][scored], models[1][name][scored]) for name in COMPONENTS}
    attack_arguments: Any = labels, member, forget, "representation"
    rates = ({name: pour_attack(model[name], *attack_arguments) for name in COMPONENTS} for model in models)
    return summarize_residuals(similarities, *rates)


def summarize_residuals[T: Scalar](
    similarities: Mapping[str, T], unlearned_rates: Mapping[str, T], reference_rates: Mapping[str, T]
) -> dict[str, T]:
    """Derive the result of `subspace_residuals` from the CKA and the two attack success rates of each component."""
    residuals = {f"cka_{name}": similarities[name] for name in COMPONENTS}
    residuals |= {f"attack_gap_{name}": abs(unlearned_rates[name] - reference_rates[name]) for name in COMPONENTS}
    for metric in ("cka", "attack_gap"):
        if raw := residuals[f"{metric}_raw"]:
            residuals |= {f"{metric}_{name}_ratio": residuals[f"{metric}_{name}"] / raw for name in COMPONENTS[1:]}
    return residuals


class SubspaceResiduals(SampleMetric):
    """See `subspace_residuals`. Pass one of its keys as `figure` to get a scalar, as `self.log` requires."""

    state_ndims: ClassVar = dict(index=1, original=2, unlearned=2, reference=2, labels=1, member=1, forget=1)

    def __init__(self, figure: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.key = figure

    def update(
        self,
        original: Tensor,
        unlearned: Tensor,
        reference: Tensor,
        labels: Tensor,
        member: Tensor,
        forget: Tensor,
        index: Tensor,
    ) -> None:
        self._append_samples(index, original, unlearned, reference, labels, member, forget)

    def compute(self) -> Tensor | dict[str, Tensor]:
        original, unlearned, reference, labels, member, forget = self._get_columns()
        residuals = subspace_residuals(original, unlearned, reference, labels.long(), member, forget)
        return residuals if self.key is None else residuals[self.key]
