"""The tables of a benchmark."""

import re
from pathlib import Path

from otk.unlearn.benchmark.summary import create_tables, write_summary

METRICS = {"forget_accuracy": 0.1, "test_accuracy": 0.2, "pour_logit": 0.3, "cka_forget": 0.4, "seconds": 5.0}
RESULT = {"scenario": "cat", "method": "NegGrad", "access": "weights", "settings": "max_steps=3", **METRICS}


def test_recovered_fraction_is_shown_only_where_defined():
    results = [RESULT | {"recovered_fraction": 0.75}, RESULT | {"scenario": "dog", "recovered_fraction": None}]
    cat, dog = (dict(zip(*table, strict=True)) for table in create_tables(results).values())
    assert [value for header, value in cat.items() if header not in dog] == ["75.0"]


def test_latex_has_every_value_in_tables_of_at_most_four_columns():
    write_summary([RESULT | {"verdict": "not forgotten"}], Path())
    latex = Path("benchmark.tex").read_text()
    rows = [[cell.strip() for cell in row.split("&")] for row in re.findall(r"NegGrad *&(.*)\\\\", latex)]
    assert rows == [["10.0", "20.0", "30.0"], ["0.400", "5.000"], ["not forgotten (1)", "weights", r"max\_steps=3"]]
    assert latex.count(r"\begin{tabular}") == 3 and latex.count(r"p{\dimexpr") == 4
