"""Compute every metric of one classifier, relative to the original and the reference."""

from collections.abc import Mapping
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from otk import metrics
from otk.metrics.membership_inference import Attack, Level
from otk.metrics.shift import compute_cosine_gap
from otk.metrics.subspace import COMPONENTS, summarize_residuals
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.intervals import NOT_RESOLVABLE, Estimate, Estimates, estimate_true_positive_rates
from otk.unlearn.audit.metric_specs import METRIC_SPECS, SHIFT, SUBSPACES
from otk.unlearn.audit.report import CEILING, ORIGINAL, REFERENCE

_MAX_RETAIN_COUNT = 10_000  # keeps the intervals of CKA and shifts on the retain set within ±0.01
_MIN_JOINT_RETAIN_COUNT = 100
_MIN_BASIS_CORRELATION = 0.25  # unrelated networks have a correlation near 0
_estimate_cka = partial(Estimate.from_statistic, metrics.cka)


class MetricEvaluator:
    """Caches its results by tensor identity, because several report entries have the same features or logits."""

    def __init__(self, views: Mapping[str, Features], forget: Tensor, erased: Tensor) -> None:
        """`forget` and `erased` are masks of the forget samples, and of all samples of wholly erased classes."""
        self.original, self.reference, self.ceiling = views[ORIGINAL], views.get(REFERENCE), views.get(CEILING)
        self.labels, self.member, self.forget = self.original.labels, self.original.member, forget
        self.retain = self.member & ~forget
        self.in_forget_class = torch.isin(self.labels, self.labels[forget].unique())
        self.in_erased_class = erased
        forget_indices, retain_indices = forget.nonzero().flatten(), shuffle_indices(self.retain)[:_MAX_RETAIN_COUNT]
        self.subsets = {"forget": forget_indices, "retain": retain_indices}
        self.joint = torch.cat([forget_indices, retain_indices[: max(len(forget_indices), _MIN_JOINT_RETAIN_COUNT)]])
        self._get_output_metrics = cache(self._evaluate_output)
        self._get_feature_metrics = cache(self._evaluate_features)
        self._get_attack_rate = cache(self._estimate_attack_rate)
        self._get_component_rates = cache(self._attack_components)

    def evaluate_model(self, model: Features) -> Estimates:
        """Return an estimate for each metric that the given models allow."""
        results = self._get_output_metrics(model.logits) | self._get_feature_metrics(model.features)
        if self.reference is not None:
            views = model, self.original, self.reference, self.ceiling or self.reference
            results["rho_logit"] = self._estimate_leakage("logit", *(view.logits for view in views))
            results["rho_representation"] = self._estimate_leakage("representation", *(view.features for view in views))
        return results

    def _evaluate_output(self, logits: Tensor) -> Estimates:
        is_correct, is_test = logits.argmax(1) == self.labels, ~self.member
        masks = {"forget": self.forget, "retain": self.retain}
        masks |= {"test": is_test & ~self.in_erased_class, "test_forget": is_test & self.in_erased_class}
        results = {f"{name}_accuracy": Estimate.from_proportion(is_correct[mask]) for name, mask in masks.items()}
        forget, retain = results["forget_accuracy"], results["retain_accuracy"]
        rates = torch.tensor([[forget.value, forget.high, forget.low], [retain.value, retain.low, retain.high]])
        results["harmonic_mean"] = Estimate(*metrics.harmonic_mean(*rates).tolist())
        if self.reference is not None:
            pair = logits[self.forget], self.reference.logits[self.forget]
            results["logit_distance"] = Estimate.from_statistic(_compute_logit_distance, *pair)
            agrees = logits.argmax(1) == self.reference.logits.argmax(1)
            results["agreement_forget"] = Estimate.from_proportion(agrees[self.forget])
            results["agreement_test"] = Estimate.from_proportion(agrees[is_test])

        # Score the forget samples against test samples of the same classes. An erased class has no usable logit.
        scores = -metrics.entropy(logits) if self.in_erased_class.any() else metrics.label_margins(logits, self.labels)
        scored = self.forget | (is_test & self.in_forget_class)
        results["auc"] = Estimate.from_statistic(metrics.membership_auc, scores[scored], self.member[scored])
        results |= estimate_true_positive_rates(scores[scored], self.member[scored])
        return results | self._run_attacks("logit", logits)

    def _evaluate_features(self, features: Tensor) -> Estimates:
        is_correct = metrics.probe_predictions(features, self.labels, self.member) == self.labels
        results = self._run_attacks("representation", features) | {
            "probe_forget": Estimate.from_proportion(is_correct[self.forget]),
            "probe_retain": Estimate.from_proportion(is_correct[self.retain]),
            "cka_original": _estimate_cka(features[self.joint], self.original.features[self.joint]),
        }
        if self.reference is None:
            return results
        reference = self.reference.features
        for name, indices in (self.subsets | {"joint": self.joint}).items():
            results[f"cka_{name}"] = _estimate_cka(features[indices], reference[indices])
        results["attack_gap"] = abs(results["pour_representation"] - self._get_attack_rate("representation", reference))
        if not (self._has_original_basis(features) and self._has_original_basis(reference)):
            keys = [key for key, spec in METRIC_SPECS.items() if spec.section in (SHIFT, SUBSPACES)]
            return dict.fromkeys(keys, Estimate(note="no shared basis")) | results
        for name, indices in self.subsets.items():
            rows = self.original.features[indices], features[indices], reference[indices]
            cosine = Estimate.from_statistic(metrics.shift_cosine, *rows)
            results[f"cosine_{name}"] = Estimate(note="no shift") if rows[0].equal(rows[1]) else cosine
            results[f"magnitude_{name}"] = Estimate.from_statistic(metrics.magnitude_ratio, *rows)
        results["asymmetry_gap"] = compute_cosine_gap(results["cosine_forget"], results["cosine_retain"])
        return results | self._evaluate_subspaces(features, reference, results["cka_forget"])

    def _has_original_basis(self, features: Tensor) -> bool:
        if features.shape != self.original.features.shape:
            return False
        samples = (matrix[self.subsets["retain"]] for matrix in (features, self.original.features))
        x, y = ((rows - rows.mean(0)).flatten() for rows in samples)
        return bool(F.cosine_similarity(x, y, 0) > _MIN_BASIS_CORRELATION)

    def _evaluate_subspaces(self, features: Tensor, reference: Tensor, raw_cka: Estimate) -> Estimates:
        x, y = (self._decompose_features(matrix[self.forget], reference) for matrix in (features, reference))
        similarities = {name: _estimate_cka(x[name], y[name]) for name in COMPONENTS[1:]}
        rates = (self._get_component_rates(matrix, reference) for matrix in (features, reference))
        return summarize_residuals(similarities | {"raw": raw_cka}, *rates)

    def _attack_components(self, features: Tensor, reference: Tensor) -> Estimates:
        components = self._decompose_features(features, reference)
        rates = {name: self._estimate_attack_rate("representation", components[name]) for name in COMPONENTS[1:]}
        return rates | {"raw": self._get_attack_rate("representation", features)}

    def _decompose_features(self, features: Tensor, reference: Tensor) -> dict[str, Tensor]:
        direction = metrics.mean_shift(self.original.features[self.forget], reference[self.forget])
        return metrics.decompose(features, direction)

    def _estimate_leakage(self, level: Level, *model_values: Tensor) -> Estimate:
        unlearned, original, reference, ceiling = (self._get_attack_rate(level, values) for values in model_values)
        if (gap := abs(original - reference)).low is None or gap.low <= (abs(ceiling - reference).value or 0):
            return Estimate(note=gap.note or NOT_RESOLVABLE)
        return metrics.leakage_ratio(unlearned, original, reference)

    def _run_attacks(self, level: Level, values: Tensor) -> Estimates:
        rates = {f"{attack}_{level}": self._estimate_attack_rate(level, values, attack) for attack in ("badt", "sure")}
        return rates | {f"pour_{level}": self._get_attack_rate(level, values)}

    def _estimate_attack_rate(self, level: Level, values: Tensor, attack: Attack = "pour") -> Estimate:
        try:
            predictions = metrics.attack_calls(attack, level, values, self.labels, self.member, self.forget, True)
        except ValueError as error:
            return Estimate(note=str(error))
        return Estimate.from_proportion(predictions)


def shuffle_indices(mask: Tensor) -> Tensor:
    """Return the indices at which `mask` is true, in a reproducible random order."""
    return mask.nonzero().flatten()[torch.randperm(int(mask.sum()), generator=torch.Generator().manual_seed(0))]


def _compute_logit_distance(logits: Tensor, reference: Tensor) -> Tensor:
    """Compare log-probabilities, which ignore a common offset. Masked logits are clamped to a finite minimum."""
    actual, expected = logits.double().log_softmax(1), reference.double().log_softmax(1)
    minimum = 2 * expected[expected > -1e30].min()
    return (actual.maximum(minimum) - expected.maximum(minimum)).norm() / expected.maximum(minimum).norm()
