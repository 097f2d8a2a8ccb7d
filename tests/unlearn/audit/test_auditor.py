"""The Auditor interface."""

import json

import pytest
import torch
from audit_cases import DATA, create_erased_model
from blobs import get_network
from torch import nn

import otk
from otk.tasks import TASKS, get_task
from otk.unlearn.audit.base import Auditor
from otk.unlearn.audit.intervals import Estimate
from otk.unlearn.audit.registry import get_auditor
from otk.unlearn.audit.verdict import decide_output_verdict


class RecallAuditor(Auditor):
    def compute_metrics(self):
        x, y = self.test_data.tensors
        mask = torch.isin(y, torch.tensor(self.resolve_erased_classes(self.test_data.classes)))
        outcomes = {name: model(x[mask]).argmax(1) == y[mask] for name, model in self.models.items()}
        return {name: {"recall": Estimate.from_proportion(is_correct)} for name, is_correct in outcomes.items()}

    def decide_verdict(self, name, metrics):
        return decide_output_verdict(metrics[name]["recall"].value, max_rate=0)


def test_two_methods_define_an_auditor():
    report = RecallAuditor(get_network(), {"[/b]": create_erased_model()}, **DATA).create_report()
    expected = {"models": {"original": {"recall": 1}, "[/b]": {"recall": 0}}, "forgotten": {"[/b]": True}}
    assert json.loads((report.save("out") / "audit.json").read_text()) == expected
    assert report.meets_requirement("output") and not report.meets_requirement("consistent")
    assert "[/b]: forgotten at the output" in str(report)


@pytest.mark.parametrize("options", [{"retrain": True}, {"ceiling": nn.Identity()}])
def test_retraining_options_require_support(options):
    with pytest.raises(otk.OTKError, match="Only a classifier's audit"):
        RecallAuditor(get_network(), get_network(), classes=[2], **DATA, **options).create_report()


def test_every_task_has_its_own_auditor():
    assert len({get_auditor(task) for task in TASKS.values()}) == len(TASKS)
    report = get_auditor(get_task(get_network()))(get_network(), create_erased_model(), **DATA).create_report()
    assert report["original"].verdict == "not forgotten"
