"""Render a classification audit as JSON, CSV, HTML and console tables."""

__lazy_modules__ = ["jinja2", "matplotlib", "otk.unlearn.audit.plots"]

import csv
import io
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
from rich import box
from rich.console import Group
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from otk.unlearn.audit.conclusion import Conclusion, create_conclusion
from otk.unlearn.audit.extraction import ENCODER_ONLY_SUFFIX, UNMASKED_SUFFIX
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.metric_specs import METRIC_SPECS, SUMMARY_HEADERS
from otk.unlearn.audit.plots import PLOT_STYLE, ReportPlotter, encode_data_uri
from otk.unlearn.audit.report import ORIGINAL, REFERENCE, AuditReport, ReportFormatter, escape_spreadsheet_formula

_CSV_COLUMNS = ["model", "verdict", "figure", "value", "low", "high", "position", "better", "note"]
_LIMITATIONS_BY_REFERENCE_COUNT = {
    0: "This audit had no reference (a model trained without the data), so it cannot confirm forgetting.",
    1: "This audit had only one reference, so it could not measure how much retrained models differ by chance.",
}


@dataclass(frozen=True)
class ClassificationFormatter(ReportFormatter):
    """Adds confidence intervals, the reasons for the verdicts, and plots."""

    features: dict[str, Features]
    forget_mask: Tensor
    erased_class_names: list[str]

    def to_dict(self, report: AuditReport) -> dict[str, Any]:
        models = {}
        for name, entry in report.entries.items():
            metrics = {
                key: asdict(entry.figures[key]) | {"position": report.compute_gap_fraction(name, key)}
                for key in METRIC_SPECS
            }
            models[name] = entry._asdict() | {"figures": metrics}
        return {
            "classes": self.erased_class_names,
            "forget_samples": int(self.forget_mask.sum()),
            "limits": self._list_limitations(report),
            "conclusions": {name: item._asdict() for name, item in _create_conclusions(report).items()},
            "audited": report.audited,
            "models": models,
            "better": {key: spec.better for key, spec in METRIC_SPECS.items()},
        }

    def render_files(self, report: AuditReport) -> dict[str, bytes]:
        writer = csv.DictWriter(table := io.StringIO(), _CSV_COLUMNS)
        writer.writeheader()
        for name, model in self.to_dict(report)["models"].items():
            row = {"model": escape_spreadsheet_formula(name), "verdict": model["verdict"]}
            for key, metric in model["figures"].items():
                writer.writerow(row | metric | {"figure": key, "better": METRIC_SPECS[key].better})
        return {"audit.csv": table.getvalue().encode("utf-8-sig"), "audit.html": self._render_html(report).encode()}

    def render_console(self, report: AuditReport) -> Group:
        lines = []
        for name, (statement, next_step) in _create_conclusions(report).items():
            lines += [Text(f"{name}: {statement}", "bold"), Text(f"Basis: {report[name].reason}")]
            lines.append(Text(f"Next step: {next_step}\n"))
        values, keys = report.figures, _list_summary_keys(report)
        headers = [SUMMARY_HEADERS[key].replace("≈", "≈" if report.references else "") for key in keys]
        columns = [Column(header, justify="right", no_wrap=True) for header in headers]
        table = Table(Column("Model", overflow="fold"), *columns, "Verdict", box=box.SIMPLE_HEAD, pad_edge=False)
        table.collapse_padding = True
        for name, entry in report.displayed_entries.items():
            cells = (METRIC_SPECS[key].format_value(values[name][key]) for key in keys)
            table.add_row(Text(name), *cells, entry.verdict)
        legend = "Values are in %. Better: ↑ higher"
        legend += ", ↓ lower, ≈ nearer the reference, which never saw the data." if report.references else "."
        return Group(
            *lines, Text(self._describe_forget_set()), table, legend, *map(Text, self._list_limitations(report))
        )

    def _render_html(self, report: AuditReport) -> str:
        environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
        environment.filters["data_uri"] = encode_data_uri
        template = environment.from_string((files(__package__) / "templates/audit.html.jinja").read_text("utf-8"))
        context = {
            "summary": self._describe_forget_set(),
            "limitations": self._list_limitations(report),
            "conclusions": _create_conclusions(report),
            "specs": METRIC_SPECS,
            "summary_keys": _list_summary_keys(report),
            "summary_models": [*report.audited, ORIGINAL, *[REFERENCE] * bool(report.references)],
            "measured_keys": _list_measured_keys(report),
            "unmasked_suffix": UNMASKED_SUFFIX,
            "encoder_suffix": ENCODER_ONLY_SUFFIX,
        }
        with matplotlib.rc_context(PLOT_STYLE):
            plotter = ReportPlotter(report, self.features, self.forget_mask)
            return template.render(context, report=report, plotter=plotter)

    def _describe_forget_set(self) -> str:
        test_count, train_count = self.features[ORIGINAL].member.long().bincount().tolist()
        classes = f" (all that are labeled {', '.join(self.erased_class_names)})" if self.erased_class_names else ""
        forget_set = f"{int(self.forget_mask.sum()):,} of {train_count:,} training samples{classes}"
        return f"The data to forget: {forget_set}. The tests also use {test_count:,} unseen samples."

    def _list_limitations(self, report: AuditReport) -> list[str]:
        limitations = [
            text for count, text in _LIMITATIONS_BY_REFERENCE_COUNT.items() if count == len(report.references)
        ]
        forget_count = int(self.forget_mask.sum())
        for name, model in report.provenance.models.items():
            if name in report.audited and (count := sum(request.removed for request in model.requests)) > forget_count:
                limitations.append(
                    f"The requests to {name} removed {count:,} samples. This audit tests only {forget_count:,}."
                )
        return limitations


def _create_conclusions(report: AuditReport) -> dict[str, Conclusion]:
    return {name: create_conclusion(report[name], bool(report.references)) for name in report.audited}


def _list_measured_keys(report: AuditReport) -> list[str]:
    entries = report.displayed_entries.values()
    return [key for key in METRIC_SPECS if any(entry.figures[key].value is not None for entry in entries)]


def _list_summary_keys(report: AuditReport) -> list[str]:
    return [key for key in SUMMARY_HEADERS if key in _list_measured_keys(report)]
