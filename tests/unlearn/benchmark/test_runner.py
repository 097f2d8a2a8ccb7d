"""`otk benchmark`: running, resuming, the result store and the summary."""

import csv
import importlib
import json
import re
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from statistics import mean, stdev

import pytest
import torch
import yaml
from benchmark_methods import FailingMasking, LowerBias

from otk.cli import main
from otk.cli.commands.benchmark import parse_item
from otk.unlearn import methods
from otk.unlearn.benchmark.result_store import hash_method, hash_otk
from otk.unlearn.methods.language import LanguageMethod


@pytest.fixture
def run_benchmark(cli, image_directory):
    network = ["--model.network", "small_cnn", "--model.image_size", 8, "--model.options", '{"width": 4}']
    training = ["--data", image_directory, "--data.batch_size", 20, "--trainer.max_epochs", 5, "--training.lr", 0.03]
    options = ["--config", "digits", *network, "--data", "ImageFolder", *training, "--scenarios"]
    return lambda scenarios, *args, **kwargs: cli("benchmark", *options, json.dumps(scenarios), *args, **kwargs)


def test_benchmark_reports_failure_resumes_and_writes_summary(run_benchmark):
    scenarios = [{"classes": ["red"], "tune_on": ["blue"]}]
    options = ["--seeds", "[0, 1]", "--methods", json.dumps(["NegGrad", "benchmark_methods.FailingMasking"])]
    FailingMasking.errors[:] = [KeyboardInterrupt(), ZeroDivisionError("=1|<b>_")]
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(scenarios, *options)
    models = {path: path.stat().st_mtime_ns for path in Path("benchmark/models").iterdir()}
    FailingMasking.errors[:], FailingMasking.calls[:] = [ZeroDivisionError("=1|<b>_")], []
    results = run_benchmark(scenarios, *options)
    assert all(path.stat().st_mtime_ns == time for path, time in models.items()) and len(FailingMasking.calls) == 2
    assert [
        ("error" in result, result.get("forget_accuracy")) for result in results if result["method"] == "FailingMasking"
    ] == [
        (True, None),
        (False, 0),
    ]

    values = [result["cka_forget"] for result in results if result["method"] == "knockout"]
    markdown, page, latex = (Path(f"benchmark/benchmark.{suffix}").read_text() for suffix in ("md", "html", "tex"))
    assert f"{mean(values):.3f} ± {stdev(values):.3f}" in markdown and "weights, forget data, labels" in markdown
    assert f"<td>{mean(values):.3f} ± {stdev(values):.3f}</td>" in page and 'href="audit-1/audit.html"' in page
    assert "&lt;b&gt;" in page and "<b>" not in page + markdown and r"\_" in latex and r"$\pm$" in latex
    assert len(list(csv.DictReader(Path("benchmark/benchmark.csv").read_text("utf-8-sig").splitlines()))) == 12
    references = [result for result in results if result["method"] == "reference"]
    assert [(result["forget_accuracy"], result["agreement_test"]) for result in references] == [(0, 1), (0, 1)]
    assert Path("benchmark/audit-1/audit.html").exists() and not list(Path("benchmark/results").glob("*.npz"))
    rerun_results = run_benchmark(scenarios, *options)
    assert len(FailingMasking.calls) == 3 and [
        result for result in rerun_results if result["method"] != "FailingMasking"
    ] == [result for result in results if result["method"] != "FailingMasking"]


def test_benchmark_runs_group_sample_and_sequential_scenarios(run_benchmark):
    options = ["--seeds", "[0]", "--methods", '["POURP"]']
    scenarios = [{"share": 0.1}, {"classes": ["red", "green"], "sequential": True}]
    results = {
        (result["scenario"], result["method"]): result
        for result in run_benchmark(scenarios, *options, "--modes", '["knockout", "exact"]')
    }
    assert "only whole classes" in results["10 % of the samples", "POURP"]["error"]
    assert results["10 % of the samples", "exact"]["verdict"] == "consistent with retraining"
    last = results["2 classes in sequence", "knockout"]
    assert (len(last["curve"]), last["curve"][-1], last["forget_accuracy"]) == (3, 1, 0)
    assert Path("benchmark/sequence-2.png").exists()
    assert 'src="sequence-2.png"' in Path("benchmark/benchmark.html").read_text()

    Path("coarse.csv").write_text("class,superclass\nred,warm\ngreen,cool\nblue,cool\n")
    grouped = run_benchmark([{"classes": ["green"]}], *options, "--data.superclasses", "coarse.csv")
    assert [result["forget_accuracy"] > 0.9 for result in grouped if result["method"] == "original"] == [True]


def test_invalid_scenario_or_mode_is_rejected_before_training(run_benchmark):
    assert "Did you mean 'red'" in run_benchmark([{"classes": ["rad"]}], code=2)
    assert "also reported" in run_benchmark([{"classes": ["red"], "tune_on": ["red"]}], code=2)
    assert "clases" in run_benchmark([{"clases": ["red"]}], code=2)
    assert "exakt" in run_benchmark([{"classes": ["red"]}], "--modes", '["exakt"]', code=2)
    assert not Path("benchmark").exists()


def test_later_method_list_does_not_inherit_settings(run_benchmark):
    first = json.dumps({"methods": [{"class_path": "OutputMasking", "init_args": {"subsample": 0.5}}]})
    results = run_benchmark(
        [{"classes": ["red"]}], "--seeds", "[0]", "--config", first, "--methods", '["OutputMasking"]'
    )
    assert [result["settings"] for result in results if result["method"] == "OutputMasking"] == [""]
    assert "Bad method" in run_benchmark([{"classes": ["red"]}], "--methods", '["Nothing"]', code=2)


def test_compare_recipe_lists_every_method_for_classifiers(capsys):
    with pytest.raises(SystemExit):
        main(["benchmark", "--config", "digits", "--config", "compare", "--print_config"])
    method_list = set(re.findall(r"\b[A-Z]\w+", str(yaml.safe_load(capsys.readouterr().out)["methods"])))
    names = set(methods.__all__) - {"Job", "Method", "Unlearned", "tune"}
    assert method_list == {name for name in names if not issubclass(getattr(methods, name), LanguageMethod)}


def test_benchmark_keeps_explicit_setting_equal_to_default(run_benchmark):
    method_list = [
        {"class_path": "benchmark_methods.LowerBias", "init_args": init_args}
        for init_args in ({}, {"offset": 0}, {"offset": 50})
    ]
    results = run_benchmark(
        [{"classes": ["red"], "tune_on": ["blue"]}], "--seeds", "[0]", "--methods", json.dumps(method_list)
    )
    assert [
        (result["settings"], result["forget_accuracy"] == 0)
        for result in results
        if result["method"].startswith("LowerBias")
    ] == [
        ("offset=100.0, scale=1.0", True),
        ("offset=0.0, scale=0.0", False),
        ("offset=50.0, scale=1.0", True),
    ]


@pytest.mark.parametrize("recipe", ["compare", "cifar10", "cifar100_sequence", "knockout_paper"])
def test_tuning_recipes_search_full_grids(recipe):
    for item in yaml.safe_load(files("otk.configs").joinpath(f"{recipe}.yaml").read_text())["methods"]:
        method = parse_item(methods.Method, item)
        assert method.get_search_grid() == method.grid


USER_SOURCES = {
    "user_method.py": """
from dataclasses import dataclass, field
from otk.unlearn.methods import Method

class Base(Method):
    access = ("weights",)
    def edit(self, job):
        from user_constants import FACTOR
        job.head.bias.data[job.classes] -= 100 * FACTOR * self.strength

@dataclass(frozen=True)
class Custom(Base):
    strength: float = field(default=1.0, repr=False)
""",
    "user_constants.py": "FACTOR = 1",
}


def test_result_is_reused_only_if_code_settings_and_test_data_are_unchanged(
    run_benchmark, image_directory, monkeypatch
):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copytree(image_directory, "copy")

    def run_custom(old="", new="", **settings):
        for name, source in USER_SOURCES.items():
            Path(name).write_text(source.replace(old, new))
            sys.modules.pop(Path(name).stem, None)
        importlib.invalidate_caches()
        method_list = json.dumps([{"class_path": "user_method.Custom", "init_args": settings}])
        options = ["--data.root", "copy", "--seeds", "[0]", "--modes", "[]", "--methods", method_list]
        return run_benchmark([{"classes": ["red"]}], *options)[-1]

    first = run_custom()
    assert first["forget_accuracy"] == 0 and run_custom() == first
    page = Path("benchmark/audit-1/audit.json").read_text()
    assert run_custom("-= 100", "+= 100")["forget_accuracy"] == 1
    assert Path("benchmark/audit-1/audit.json").read_text() != page
    assert run_custom("FACTOR = 1", "FACTOR = -1")["forget_accuracy"] == 1
    assert run_custom(strength=-1)["forget_accuracy"] == 1
    assert run_custom() == first
    for path in Path("copy/test/blue").iterdir():
        shutil.copy(Path("copy/test/green", path.name), path)
    assert run_custom()["test_accuracy"] == pytest.approx(0.5) != first["test_accuracy"]


def test_hashes_depend_on_file_content_tensor_content_and_version(monkeypatch):
    def hash_file(content):
        Path("mask.txt").write_text(content)
        return hash_method(LowerBias(mask=Path("mask.txt")))

    assert hash_file("a") == hash_file("a") != hash_file("b")
    zeros, changed = torch.zeros(5000), torch.zeros(5000).index_fill(0, torch.tensor(2500), 1)
    hashes = [hash_method(LowerBias(mask=mask)) for mask in (zeros, zeros.clone(), changed)]
    assert hashes[0] == hashes[1] != hashes[2]
    before = hash_otk()
    monkeypatch.setattr("otk.__version__", "99")
    assert hash_otk() != before
