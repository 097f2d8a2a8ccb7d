"""The files of a report."""

import base64
import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from audit_cases import DATA, create_erased_model, get_features, get_report, get_retrained_model
from blobs import create_proxied_model, get_network

import otk
from otk.unlearn.audit.intervals import Estimate
from otk.unlearn.audit.report import ReportEntry, decide_output_verdict


def test_names_are_escaped_and_html_is_self_contained():
    report = get_report()
    names = {"third": "=cmd|' /C calc'!A0", "proxy": "<script>alert(1)</script> $\\frac$ [/b]"}
    features = {names.get(name, name): view for name, view in report.formatter.features.items()}
    formatter = replace(report.formatter, features=features, erased_class_names=["<b>cat"])
    entries = dict(zip(features, report.entries.values(), strict=True))
    models = {names.get(name, name): model for name, model in report.provenance.models.items()}
    proxied = models[names["proxy"]]
    models[names["proxy"]] = replace(proxied, requests=[replace(proxied.requests[0], reference="<i>[/i]")])
    audited, provenance = [names.get(name, name) for name in report.audited], replace(report.provenance, models=models)
    renamed = replace(report, entries=entries, audited=audited, formatter=formatter, provenance=provenance)
    html = renamed.save("out").read_text()
    assert "<script" not in html and "<b>cat" not in html and "&lt;script&gt;" in html and "&lt;i&gt;" in html
    assert {source[:5] for source in re.findall(r'(?:src|href)="(.*?)"', html)} == {"data:"}
    assert "[/b]" in str(renamed) and "<i>[/i]" in str(renamed)
    table = list(csv.DictReader(Path("out/audit.csv").read_text("utf-8-sig").splitlines()))
    assert "'" + names["third"] in {row["model"] for row in table} and all(row["better"] for row in table)
    stored = json.loads(Path("out/audit.json").read_text(), parse_constant=pytest.fail)
    assert stored["models"][names["third"]]["verdict"] == "consistent with retraining"


def replace_metric(report, key, values):
    entries = {
        name: entry._replace(figures=entry.figures | {key: Estimate(values[name])}) if name in values else entry
        for name, entry in report.entries.items()
    }
    return replace(report, entries=entries)


@pytest.mark.parametrize(
    ("key", "original", "retrained", "actual", "expected"),
    [
        ("test_accuracy", 0.95, 0.93, 0.853, None),  # a larger loss of accuracy is no progress
        ("cka_forget", 0.5, 0.9, 0.6, 0.25),
        ("cka_forget", 0.5, 0.9, 1.0, 1),
        ("cka_forget", 0.5, 0.9, 0.1, -1),
        ("logit_distance", 0.8, 0.4, 0.7, 0.25),
        ("forget_accuracy", 1.0, 0.8, 0.7, 0.5),  # overshooting the reference counts against the model
        ("forget_accuracy", 1.0, 0.8, 0.0, -3),
        ("magnitude_forget", 0.0, 1.0, 1.5, 0.5),
        ("cka_forget", 0.5, 0.5, 0.6, None),
    ],
)
def test_gap_fraction_follows_the_preferred_direction(key, original, retrained, actual, expected):
    values = {"original": original, "reference": retrained, "second retraining": retrained, "third": actual}
    assert replace_metric(get_report(), key, values).compute_gap_fraction("third", key) == pytest.approx(expected)


def test_report_opens_with_the_audited_model_and_omits_further_references(monkeypatch):
    monkeypatch.setattr("otk.unlearn.audit.plots.ReportPlotter.plot_embeddings", lambda self: [])
    report = replace_metric(get_report(), "recovered_fraction", {"original": 1.0, "proxy": 0.873})
    entries = report.entries | {"retraining 3": report["reference"]}
    entries["proxy"] = ReportEntry("forgotten at the output only", "The reason.", True, report["proxy"].figures)
    report = replace(report, entries=entries, audited=["proxy"])
    opening = report.save("out").read_text().partition("<details")[0]
    for text, value in ((opening, "87.3 %"), (str(report), "87.3")):
        indices = [text.index(part) for part in ("but the model still holds it", "The reason.", "with `otk purge`")]
        assert indices == sorted(indices) and value in text and "retraining 3" not in text
    assert "3 <dfn>references" in opening and not re.search("output masked|switch off|CKA", opening)
    assert "retraining 3" in Path("out/audit.csv").read_text()


@pytest.mark.parametrize(
    ("reference_count", "absent"),
    [(0, "retraining|the reference|references"), (1, "second retraining|retrainings|references|of the gap")],
)
def test_report_mentions_only_the_references_that_exist(reference_count, absent, monkeypatch):
    monkeypatch.setattr("otk.unlearn.audit.plots.ReportPlotter.plot_embeddings", lambda self: [])
    report = otk.audit(get_network(), create_erased_model(), *[get_retrained_model(1)] * reference_count, **DATA)
    entries = {
        name: entry._replace(verdict=entry.verdict and "forgotten at the output only", reason="")
        for name, entry in report.entries.items()
    }
    report = replace(report, entries=entries)
    html = report.save("out").read_text()
    plots = [base64.b64decode(data).decode() for data in re.findall('base64,(.*?)"', html)]
    assert plots and not re.search(absent, " ".join([html, str(report), *plots]))


def test_report_states_that_it_tests_only_part_of_the_requests():
    otk.forget(model := create_proxied_model(), classes=[1, 2])
    limitations = otk.audit(get_network(), model, classes=[2], **DATA).to_dict()["limits"]
    assert "removed 240 samples. This audit tests only 120" in limitations[-1]
    assert get_report().to_dict()["limits"] == []


@pytest.mark.parametrize(
    ("rate", "original_rate", "expected"),
    [
        (0.0, Estimate(0.9), "forgotten at the output"),
        (0.2, Estimate(0.9), "not forgotten"),
        (0.2, Estimate(0.0), "not forgotten"),
        (0.0, Estimate(0.0), "inconclusive"),
        (0.0, Estimate(0.2, 0.04, 0.6), "inconclusive"),
    ],
)
def test_output_verdict_needs_an_original_that_reveals_the_data(rate, original_rate, expected):
    decision = decide_output_verdict(Estimate(rate), original_rate, 0.05)
    assert (decision.verdict, decision.output_forgotten) == (expected, expected == "forgotten at the output")


def test_unwritable_output_directory_raises():
    Path("file").touch()
    report = otk.audit(get_features(get_network()), get_features(get_network()), classes=[2])
    with pytest.raises(otk.OTKError, match="Cannot write the report into file/audit"):
        report.save("file/audit")
