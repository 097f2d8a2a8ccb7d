"""Summarize benchmark results as mean ± standard deviation over seeds: Markdown, CSV, LaTeX, HTML and plots."""

__lazy_modules__ = ["jinja2", "matplotlib", "matplotlib.figure", "otk.unlearn.audit.plots"]

import csv
import html
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import read_text
from itertools import batched
from pathlib import Path
from statistics import mean, stdev

from jinja2 import Template
from matplotlib import rc_context
from matplotlib.figure import Figure
from tabulate import tabulate

from otk.unlearn.audit.metric_specs import METRIC_SPECS
from otk.unlearn.audit.plots import PLOT_STYLE
from otk.unlearn.audit.report import escape_spreadsheet_formula
from otk.unlearn.benchmark.result_store import Result

_SHORT_HEADERS = {
    "forget_accuracy": "Forget acc. (%)",
    "test_accuracy": "Test acc. (%)",
    "recovered_fraction": "Recoverable (%)",
    "pour_logit": "Attack (%)",
    "cka_forget": "CKA forget",
    "cka_retain": "CKA retain",
    "probe_forget": "Probe (%)",
}
_TEXT_HEADERS, _MAX_LATEX_METRIC_COUNT = ["Outcome", "Needs", "Settings"], 3
_LATEX_TEXT_COLUMNS = "".join(rf"p{{\dimexpr{width}\linewidth-2\tabcolsep}}" for width in (0.28, 0.26, 0.2, 0.25))
_COLUMNS = {
    key: (
        f"{METRIC_SPECS[key].title}{' %' * METRIC_SPECS[key].percent} (better: {METRIC_SPECS[key].better})",
        METRIC_SPECS[key].format_value,
    )
    for key in _SHORT_HEADERS
} | {
    "forget_quality": ("Forget quality", "{:.2g}".format),
    "model_utility": ("Model utility", "{:.3f}".format),
    "rouge_l": ("ROUGE-L, erased", "{:.3f}".format),
    "retain_rouge_l": ("ROUGE-L, retained", "{:.3f}".format),
    "extraction_strength": ("Extraction strength", "{:.3f}".format),
    "leak": ("Leak", "{:.3f}".format),
    "seconds": ("Seconds", "{:.3f}".format),
    "peak_megabytes": ("Peak MB", "{:.0f}".format),
}


def create_tables(results: Sequence[Result]) -> dict[str, list[list[str]]]:
    """Return one table per scenario, with the header as its first row."""
    tables_by_title = {}
    for title, scenario_results in _group_results(results, "scenario").items():
        keys = [key for key in _COLUMNS if any(result.get(key) is not None for result in scenario_results)]
        tables_by_title[title] = [["Method", *(_COLUMNS[key][0] for key in keys), *_TEXT_HEADERS]]
        for name, runs in _group_results(scenario_results, "method").items():
            outcomes = Counter(f"failed: {run['error']}" if "error" in run else run.get("verdict") for run in runs)
            outcome = "; ".join(f"{text} ({count})" for text, count in outcomes.most_common() if text)
            cells = [_format_cell(key, runs) for key in keys]
            tables_by_title[title].append([name, *cells, outcome, runs[0]["access"], runs[0]["settings"]])
    return tables_by_title


def write_summary(results: Sequence[Result], output_directory: Path) -> Path:
    """Write benchmark.md, .csv, .tex and .html, and a plot of each sequence. Return the path of the HTML file."""
    markdown, latex, sections = [], [], []
    for number, (title, table) in enumerate(create_tables(results).items(), start=1):
        header, *rows = ([" ".join(cell.split()) for cell in row] for row in table)
        escaped_rows = [[html.escape(cell, False).replace("|", "\\|") for cell in row] for row in rows]
        markdown += [f"## {html.escape(title, False)}", tabulate(escaped_rows, header, "github", disable_numparse=True)]
        latex += [f"% {' '.join(title.split())}", *_render_latex_tables(header, rows)]
        plot_path, audit_path = None, f"audit-{number}/audit.html"
        if sequence_results := [result for result in results if result["scenario"] == title and "curve" in result]:
            _plot_curves(sequence_results, output_directory / (plot_path := f"sequence-{number}.png"))
            markdown.append(f"![Accuracy after each request]({plot_path})")
        sections.append((title, header, rows, plot_path, (output_directory / audit_path).exists() and audit_path))
    page = Template(read_text(__package__, "summary.html.jinja"), autoescape=True).render(sections=sections)
    documents = {"md": "\n\n".join(markdown) + "\n", "tex": "\n".join(latex).replace("±", r"$\pm$"), "html": page}
    for suffix, text in documents.items():
        (output_directory / f"benchmark.{suffix}").write_bytes(text.encode())
    with (output_directory / "benchmark.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for result in results for key in result)))
        writer.writeheader()
        for result in results:
            texts = {key: escape_spreadsheet_formula(cell) for key, cell in result.items() if type(cell) is str}
            writer.writerow(result | texts)
    return output_directory / "benchmark.html"


def _render_latex_tables(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Split a table to fit the text width: a few metrics per tabular, and one with wrapped columns for the text."""
    short_headers = {_COLUMNS[key][0]: short_header for key, short_header in _SHORT_HEADERS.items()}
    header, text_start = [short_headers.get(cell, cell) for cell in header], len(header) - len(_TEXT_HEADERS)
    groups = [(indices, "l" + "r" * len(indices)) for indices in batched(range(1, text_start), _MAX_LATEX_METRIC_COUNT)]
    for indices, columns in (*groups, (range(text_start, len(header)), _LATEX_TEXT_COLUMNS)):
        cells = [[row[index] for index in (0, *indices)] for row in (header, *rows)]
        body = tabulate(cells, "firstrow", "latex_booktabs", disable_numparse=True).partition("\n")[2]
        yield f"{{\\small\\noindent\\begin{{tabular}}{{{columns}}}\n{body}\\par}}\\medskip\n"


def _group_results(results: Sequence[Result], key: str) -> dict[str, list[Result]]:
    return {first[key]: [result for result in results if result[key] == first[key]] for first in results}


def _format_cell(key: str, runs: Sequence[Result]) -> str:
    if not (values := [run[key] for run in runs if run.get(key) is not None]):
        return "-"
    return " ± ".join(map(_COLUMNS[key][1], [mean(values), stdev(values)] if len(values) > 1 else values))


def _plot_curves(results: Sequence[Result], path: Path) -> None:
    with rc_context(PLOT_STYLE):
        figure = Figure((7, 4), dpi=130)
        axes = figure.subplots()
        for index, (name, runs) in enumerate(_group_results(results, "method").items()):
            curve = [100 * mean(values) for values in zip(*(run["curve"] for run in runs), strict=True)]
            axes.plot(curve, ["o-", "s--"][index // 10 % 2], markersize=3, label=f" {name}")  # colors repeat after 10
        axes.set(xlabel="Requests", ylabel="Test accuracy on the retained classes (%)\nbetter: higher")
        axes.locator_params(axis="x", integer=True)
        figure.legend(loc="outside right upper")
        figure.savefig(path)
