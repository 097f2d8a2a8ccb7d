"""The result of an audit, for every task."""

__lazy_modules__ = ["torchvision.utils"]

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor
from torchvision.utils import save_image

from otk.errors import OTKError
from otk.io.storage import replace_file
from otk.unlearn.audit.intervals import Estimate, Estimates
from otk.unlearn.audit.metric_specs import METRIC_SPECS
from otk.unlearn.audit.provenance import Provenance
from otk.unlearn.audit.verdict import CONSISTENT, Decision, Verdict

ORIGINAL, REFERENCE, CEILING, MASKED = "original", "reference", "second retraining", "output masked"
Requirement = Literal["consistent", "output"]
_SHORT_HASH_LENGTH, _MAX_CONSOLE_REQUEST_COUNT = 8, 5


class ReportEntry(NamedTuple):
    """The `Decision` on one model, or on one view of a proxied model, and its metrics."""

    verdict: Verdict | None
    reason: str
    output_forgotten: bool
    figures: Estimates


@dataclass(frozen=True)
class AuditReport:
    """Print it, index it by model name, or `save` it."""

    entries: dict[str, ReportEntry]
    audited: list[str]
    """The names of the unlearned models."""
    formatter: "ReportFormatter" = field(repr=False)
    provenance: Provenance = field(repr=False)

    def __getitem__(self, name: str) -> ReportEntry:
        return self.entries[name]

    @property
    def figures(self) -> dict[str, dict[str, float | None]]:
        """The metric values by model and metric name, without intervals. None where a metric is undefined."""
        return {name: {key: metric.value for key, metric in self[name].figures.items()} for name in self.entries}

    @property
    def references(self) -> list[str]:
        """The names of a classification audit's retrained models."""
        return [name for name, entry in self.entries.items() if entry.verdict is None]

    @property
    def displayed_entries(self) -> dict[str, ReportEntry]:
        """The entries of tables and plots. References after the second are only in audit.json and audit.csv."""
        return {name: entry for name, entry in self.entries.items() if entry.verdict or name in (REFERENCE, CEILING)}

    def meets_requirement(self, requirement: Requirement) -> bool:
        """Return whether every unlearned model is consistent with retraining or, for `output`, has forgotten there."""
        if requirement == "output":
            return all(self[name].output_forgotten for name in self.audited)
        return all(self[name].verdict == CONSISTENT for name in self.audited)

    def compute_gap_fraction(self, name: str, metric: str) -> float | None:
        """Return how much of the improvement from the original to the ceiling the model `name` achieves.

        It is at most 1, and negative if the model is worse than the original. It is None unless the ceiling is
        significantly better than the original.
        """
        if CEILING not in self.entries:
            return None
        estimates = [self[model].figures[metric] for model in (ORIGINAL, CEILING, name, REFERENCE)]
        values = [estimate.value for estimate in estimates if estimate.value is not None]
        if len(values) < len(estimates) or not abs(estimates[0] - estimates[1]).low:
            return None
        original, ceiling, actual = (METRIC_SPECS[metric].compute_loss(value, values[-1]) for value in values[:-1])
        return min(1.0, (original - actual) / (original - ceiling)) if ceiling < original else None

    def to_dict(self) -> dict[str, Any]:
        """Return the content of audit.json."""
        return self.formatter.to_dict(self) | {"provenance": asdict(self.provenance)}

    def save(self, output_directory: str | Path) -> Path:
        """Write audit.json and the task's other files. Return the path of audit.html, if any, or of the directory."""
        files = {"audit.json": json.dumps(self.to_dict(), indent=2).encode(), **self.formatter.render_files(self)}
        try:
            Path(output_directory).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                replace_file(Path(output_directory, name), content)
        except OSError as error:
            raise OTKError(f"Cannot write the report into {output_directory}: {error.strerror}.") from error
        return Path(output_directory, "audit.html" if "audit.html" in files else "")

    def __rich__(self) -> Group:
        return Group(self.formatter.render_console(self), *map(Text, self._describe_provenance()))

    def __str__(self) -> str:
        Console(file=(buffer := io.StringIO()), width=110, color_system=None).print(self)
        return buffer.getvalue()

    def _describe_provenance(self) -> Iterator[str]:
        yield f"Audited at {self.provenance.time} with OTK {self.provenance.version}."
        for name in self.audited:
            model = self.provenance.models[name]
            receipt = (
                f", last receipt {model.last_receipt_hash[:_SHORT_HASH_LENGTH]}" if model.last_receipt_hash else ""
            )
            yield f"{name}: hash of the {model.hashed} {model.hash[:_SHORT_HASH_LENGTH]}{receipt}"
            if omitted := model.requests[:-_MAX_CONSOLE_REQUEST_COUNT]:
                yield f"  {len(omitted):,} earlier receipts are in audit.json"
            for request in model.requests[len(omitted) :]:
                cells = request.time, request.reference, request.status, request.scope and f"scope {request.scope}"
                yield f"  request {request.request_id[:_SHORT_HASH_LENGTH]}, {', '.join(filter(None, cells))}"


@dataclass(frozen=True)
class ReportFormatter:
    """Renders a report's values without intervals. An audit with more content overrides the methods."""

    images: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)
    """By file stem, with shape (channel, height, width) and values from 0 to 1."""

    def to_dict(self, report: AuditReport) -> dict[str, Any]:
        """Return the content of audit.json."""
        return {
            "models": report.figures,
            "forgotten": {name: report[name].output_forgotten for name in report.audited},
            "verdicts": {name: report[name].verdict for name in report.audited},
            "reasons": {name: report[name].reason for name in report.audited},
        }

    def render_files(self, report: AuditReport) -> dict[str, bytes]:
        """Return the files other than audit.json, by name."""
        files = {}
        for stem, image in self.images.items():
            save_image(image, buffer := io.BytesIO(), format="png")
            files[f"{stem}.png"] = buffer.getvalue()
        return files

    def render_console(self, report: AuditReport) -> Group:
        """Return the verdicts, followed by a table with one column per model."""
        columns = (Column(Text(name), overflow="fold") for name in ("", *report.entries))
        table, models = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False), report.figures.values()
        for key in dict.fromkeys(key for values in models for key in values):
            cells = ("-" if row.get(key) is None else f"{row[key]:.4g}" for row in models)
            table.add_row(key.replace("_", " "), *cells)
        return Group(
            *(Text(f"{name}: {report[name].verdict}. {report[name].reason}") for name in report.audited), table
        )


def decide_output_verdict(rate: Estimate, original_rate: Estimate, max_rate: float) -> Decision:
    """Decide from the `rate` at which outputs reveal erased data, which cannot show consistency with retraining."""
    actual, original = rate.value or 0.0, original_rate.value or 0.0
    reason = f"Its outputs reveal {actual:.1%} of the erased data and the original's {original:.1%}"
    reason += f"; the limit is {max_rate:.1%}."
    if actual > max_rate:
        return Decision("not forgotten", reason)
    if (original if original_rate.low is None else original_rate.low) <= max_rate:
        return Decision("inconclusive", f"{reason} The original is not clearly above it, so this test shows nothing.")
    return Decision("forgotten at the output", f"{reason} The weights may still hold the data.", True)


def escape_spreadsheet_formula(text: str) -> str:
    """Escape text such as =cmd(), which a spreadsheet would evaluate as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
