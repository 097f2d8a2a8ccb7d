"""The plots of audit.html."""

__lazy_modules__ = ["sklearn.manifold"]

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from otk.unlearn.audit.extraction import ENCODER_ONLY_SUFFIX, UNMASKED_SUFFIX
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.intervals import Estimate
from otk.unlearn.audit.measures import shuffle_indices
from otk.unlearn.audit.metric_specs import METRIC_SPECS
from otk.unlearn.audit.report import CEILING, MASKED, ORIGINAL, REFERENCE, AuditReport

PLOT_STYLE: Any = {
    "text.parse_math": False,  # a $ in a model name is literal text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
}
_ORANGE, _BLUE, _GREEN, _GRAY = "#d55e00", "#0072b2", "#009e73", "#777777"
_MODEL_COLORS = {ORIGINAL: _ORANGE, REFERENCE: _GREEN, CEILING: _GREEN, MASKED: _GRAY}
_TSNE_FORGET_COUNT, _TSNE_RETAIN_COUNT, _MAX_LABEL_LENGTH = 100, 400, 28


@dataclass(frozen=True)
class ReportPlotter:
    """Plots a classification report. A method returns None if the report lacks the metrics that it plots."""

    report: AuditReport
    features: Mapping[str, Features]
    forget_mask: Tensor

    def plot_metric(self, key: str) -> Figure | None:
        """Plot one metric of every model, and shade the range from the original to the ceiling."""
        names = [name for name in self.report.displayed_entries if name != REFERENCE or not key.startswith("cka")]
        estimates, spec = {name: self.report[name].figures[key] for name in names}, METRIC_SPECS[key]
        if all(estimate.value is None for estimate in estimates.values()):
            return None
        figure, axes = _create_model_axes(names, row_height=0.26)
        bounds = []
        for row, (name, estimate) in enumerate(estimates.items()):
            _plot_estimate(axes, estimate, row, _MODEL_COLORS.get(name, _BLUE), spec.percent)
            if name in (ORIGINAL, CEILING) and estimate.value is not None:
                bounds.append(estimate.value * (100 if spec.percent else 1))
                axes.axvline(bounds[-1], color=_MODEL_COLORS[name], linewidth=1)
        if len(bounds) == 2:
            axes.axvspan(bounds[0], bounds[1], color="#eef1f4")
        axes.set_xlabel(f"{spec.title}{' (%)' * spec.percent}\n{spec.describe_direction(bool(self.report.references))}")
        return figure

    def plot_leakage(self) -> Figure | None:
        """Plot ρ at the logit level against ρ in the representation, or the attack gap where ρ is not resolvable."""
        if REFERENCE not in self.report.entries:
            return None
        levels, reference = ("logit", "representation"), self.report[REFERENCE].figures
        has_rho = {level: self.report[ORIGINAL].figures[f"rho_{level}"].value is not None for level in levels}
        axes = (figure := Figure((4.8, 4.4))).subplots()
        for name, marker in zip(
            (name for name in self.report.displayed_entries if name != REFERENCE), cycle("osD^vP*X")
        ):
            metrics = self.report[name].figures
            gaps = {level: abs(metrics[f"pour_{level}"] - reference[f"pour_{level}"]) for level in levels}
            x, y = (metrics[f"rho_{level}"] if has_rho[level] else gaps[level] for level in levels)
            if x.value is None or y.value is None:
                return None
            label = f" {_truncate_label(name)}"  # matplotlib omits labels that start with an underscore
            axes.errorbar(x.value, y.value, _get_errors(y), _get_errors(x), marker, elinewidth=0.6, label=label)
        for level, axis in zip(levels, (axes.xaxis, axes.yaxis), strict=True):
            gap_label = f"Attack gap, {level} level; better: lower\n(instead of ρ, which is not resolvable)"
            axis.set_label_text(f"ρ, {level} level; better: lower" if has_rho[level] else gap_label)
        if has_rho["logit"] == has_rho["representation"]:
            axes.axline((0, 0), slope=1, color=_GRAY, linewidth=0.8, linestyle="--")
        figure.legend(loc="outside lower center", ncols=2)
        return figure

    def plot_metric_group(self, keys: Sequence[str], labels: Sequence[str], title: str) -> Figure | None:
        """Plot two or three related metrics of each distinct representation."""
        names, values, spec = self._list_distinct_models(), self.report.figures, METRIC_SPECS[keys[0]]
        names = [name for name in names if name != REFERENCE and any(values[name][key] is not None for key in keys)]
        if not names:
            return None
        figure, axes = _create_model_axes(names, row_height=0.42)
        for index, (key, label, color) in enumerate(zip(keys, labels, (_ORANGE, _BLUE, _GRAY), strict=False)):
            axes.plot([], [], "o", color=color, label=label)
            for row, name in enumerate(names):
                offset = 0.22 * (index - (len(keys) - 1) / 2)
                _plot_estimate(axes, self.report[name].figures[key], row + offset, color, spec.percent)
        axes.set_xlabel(f"{title}\nbetter: {spec.better}")
        figure.legend(loc="outside upper right", ncols=3)
        return figure

    def plot_embeddings(self) -> Iterator[tuple[str, Figure]]:
        """Yield a t-SNE embedding of the same samples for each distinct representation."""
        forget = shuffle_indices(self.forget_mask)[:_TSNE_FORGET_COUNT]
        retain = shuffle_indices(self.features[ORIGINAL].member & ~self.forget_mask)[:_TSNE_RETAIN_COUNT]
        for name in self._list_distinct_models():
            features = self.features[name].features[torch.cat([forget, retain])]
            if name != CEILING and features.shape[1] > 1 and features.std(0).any():
                tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=400, random_state=0)
                points, axes = tsne.fit_transform(features.numpy()), (figure := Figure((2.6, 2.6))).subplots()
                axes.scatter(points[len(forget) :, 0], points[len(forget) :, 1], s=5, color="#b9c2cb", linewidths=0)
                axes.scatter(points[: len(forget), 0], points[: len(forget), 1], s=8, color=_ORANGE, linewidths=0)
                axes.set_axis_off()
                yield name, figure

    def _list_distinct_models(self) -> list[str]:
        """Omit the views whose features are those of another entry."""
        original = self.features[ORIGINAL].features
        duplicates = [name for name, view in self.features.items() if view.features is original]
        omitted = [MASKED, *(name for name in duplicates if name.endswith(ENCODER_ONLY_SUFFIX))]
        names = self.report.displayed_entries
        return [name for name in names if name not in omitted and not name.endswith(UNMASKED_SUFFIX)]


def encode_data_uri(figure: Figure) -> str:
    """Return the figure as an SVG data URI."""
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _create_model_axes(names: Sequence[str], row_height: float) -> tuple[Figure, Axes]:
    axes = (figure := Figure((4.8, 0.9 + row_height * len(names)))).subplots()
    axes.set_yticks(range(len(names)), map(_truncate_label, names))
    axes.locator_params(axis="x", nbins=5)
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


def _plot_estimate(axes: Axes, estimate: Estimate, y: float, color: str, percent: bool) -> None:
    scale = 100 if percent else 1
    if estimate.value is not None:
        axes.errorbar(scale * estimate.value, y, xerr=_get_errors(estimate, scale), fmt="o", color=color, markersize=5)


def _get_errors(estimate: Estimate, scale: int = 1) -> list[list[float]] | None:
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    return [[scale * abs(bound - estimate.value)] for bound in (estimate.low, estimate.high)]


def _truncate_label(name: str) -> str:
    return name if len(name) <= _MAX_LABEL_LENGTH else "…" + name[1 - _MAX_LABEL_LENGTH :]
