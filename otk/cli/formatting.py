"""Print a command's result as tables, or as JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from otk.proxy.base import Proxy
from otk.proxy.ledger import get_request_id
from otk.proxy.serialization import FORMAT_VERSION
from otk.unlearn.receipt import Receipt
from otk.unlearn.request_states import describe_requests

_MAX_LIST_LENGTH, _SHORT_ID_LENGTH = 20, 8


class Report(NamedTuple):
    """A command's result. --json prints `values`. Otherwise `view` is printed, which defaults to a list of them."""

    values: Any
    view: Sequence[RenderableType] = ()
    succeeded: bool = True


def print_report(report: Report, as_json: bool) -> None:
    """Print to standard output."""
    if as_json:
        print(json.dumps(report.values, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(*(report.view or [_create_grid(report.values)]))


def create_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    """Lay out rows. Cells are text, never markup."""
    table = Table(*(Column(Text(header), overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_format_value(value)) for value in row))
    return table


def create_receipt_report(receipt: Receipt) -> Report:
    """Format a receipt. The command fails unless the data is shown to be erased."""
    check = receipt.check
    values: dict[str, Any] = {"status": receipt.status + " (dry run: nothing was changed)" * receipt.dry_run}
    values |= {"ok": "yes" if receipt.ok else "no", "scope": receipt.scope, "request": receipt.request_id}
    if receipt.reference:
        values["reference"] = receipt.reference
    if receipt.samples:
        counts = receipt.matched, receipt.already_erased, receipt.unmatched
        values["samples"] = "{:,} matched, {:,} already erased, {:,} unmatched".format(*counts)
    if receipt.causal_tokens or receipt.retired_tokens:
        values["tokens"] = f"{receipt.causal_tokens} became causal, {receipt.retired_tokens} were retired"
    if record := receipt.purge:
        values["method"] = f"{record.method}, {record.epochs:.3g} epochs on {record.samples:,} samples"
        values["skipped"] = record.skipped
        values |= {name: f"{value:.1%}" for name, value in record.evidence.items()}
    elif check.inputs or not receipt.awaiting_purge:
        values["check"] = f"{check.forgotten:.1%} of {check.inputs:,} pass ({check.basis})"
    if check.retained_changed is not None:
        values["cost"] = f"{check.retained_changed:.1%} of the synthetic features of retained data became wrong"
    duration = f"{receipt.seconds:,.1f} s" if receipt.purge else f"{receipt.seconds * 1000:,.1f} ms"
    view = [_create_grid(values | {"time": duration, "message": receipt.message})]
    if receipt.costs:
        rows = (
            [name, cost.samples, cost.degraded_fraction and f"{cost.degraded_fraction:.1%}"]
            for name, cost in receipt.costs.items()
        )
        view.append(create_table(["retained class", "samples lost", "synthetic features degraded"], rows))
    return Report(receipt.to_dict(), view, receipt.ok)


def create_proxy_report(path: Path, proxy: Proxy) -> Report:
    """Format the contents of a proxy, and its receipts."""
    classes, spec = proxy.metadata.classes, proxy.metadata.spec or {}
    values = {
        "file": str(path),
        "format": FORMAT_VERSION,
        "mode": proxy.settings.mode,
        **{key: spec.get(key) for key in ("network", "weights", "image_size")},
        "classes": classes,
        "erased_classes": [classes[index] for index in proxy.erased_classes],
        "samples": len(proxy.sample_index),
        "erased_samples": int(proxy.ledger.erased_mask.sum()) + proxy.ledger.untracked_count,
        **{name: int(mask.sum()) for name, mask in proxy.get_token_masks().items()},
        "requests_awaiting_purge": len(proxy.unpurged_requests),
    }
    states, rows = describe_requests(proxy), []
    for number, entry in enumerate(proxy.history, 1):
        count = max(entry.get(name, 0) for name in ("removed", "added", "matched"))
        state = states.get(request_id := get_request_id(entry))
        text = state and state.state + (f" for {timedelta(seconds=state.waiting_seconds)}" * state.awaits_purge)
        changes = count, entry.get("classes_erased", []), request_id[:_SHORT_ID_LENGTH], entry.get("reference")
        rows.append([number, entry["time"], "purge" if entry.get("purge") else entry["status"], text, *changes])
    table = create_table(["receipt", "time", "status", "now", "samples", "classes", "id", "reference"], rows)
    view: list[RenderableType] = [_create_grid(values), table, "The hash chain is valid."]
    requests = [asdict(state) for state in states.values()]
    return Report(values | {"requests": requests, "receipts": proxy.history}, view if rows else view[:1])


def _create_grid(values: dict[str, Any]) -> Table:
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in values.items():
        text = f"{value:.2%}" if name.endswith("accuracy") else _format_value(value)
        grid.add_row(name.replace("_", " "), Text(text))
    return grid


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        suffix = f", and {len(value) - _MAX_LIST_LENGTH} more" if len(value) > _MAX_LIST_LENGTH else ""
        return ", ".join(map(str, value[:_MAX_LIST_LENGTH])) + suffix or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else "-" if value is None else str(value)
