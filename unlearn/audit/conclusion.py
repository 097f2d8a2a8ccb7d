"""State a classifier's verdict, and the next step, for a reader without a background in machine learning."""

from typing import NamedTuple

from otk.unlearn.audit.report import ReportEntry

_REMOVAL_STEP = "Remove the data from the weights with `otk purge`, or retrain the model without it."
_CONCLUSIONS = {
    "consistent with retraining": (
        "The model has forgotten the data, as far as these tests can tell.",
        "Keep this report with the deletion request. Audit again when the model changes.",
    ),
    "forgotten at the output only": (
        "The data is hidden from the model's answers, but the model still holds it.",
        f"{_REMOVAL_STEP} Until then, treat the model as still containing the data.",
    ),
    "not forgotten": ("The model has not forgotten the data.", f"Do not close the deletion request. {_REMOVAL_STEP}"),
    "damaged": ("The erasure has damaged the model.", "Do not deploy this model. Retrain it without the data."),
}


class Conclusion(NamedTuple):
    statement: str
    next_step: str


def create_conclusion(entry: ReportEntry, has_reference: bool) -> Conclusion:
    """Return the conclusion on an audited model."""
    if entry.verdict in _CONCLUSIONS:
        return Conclusion(*_CONCLUSIONS[entry.verdict])
    statement = "The audit cannot tell whether the model has forgotten the data."
    if entry.output_forgotten:
        statement = (
            "The data is hidden from the model's answers. The audit cannot tell whether the model still holds it."
        )
    if has_reference:
        next_step = "Audit again with more references or more test samples. To be certain, retrain without the data."
    else:
        next_step = "Audit again with a reference: a model trained without the data. The option retrain trains one."
    return Conclusion(statement, next_step)
