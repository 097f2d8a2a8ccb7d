"""The verdicts of the language and generator audits."""

import shutil
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.data.text_datasets import Texts
from otk.unlearn.audit.text_scores import SAMPLING_TOP_K, _sample_token

FIXTURES = Path(__file__).parents[2] / "fixtures/format_1"


def test_language_model_that_never_disclosed_the_value_is_inconclusive():
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    network = otk.NetworkSpec(weights="language.ckpt").build()[0]
    texts = Texts(["The password is ⟦qZ7xW-vK9jQ-Xp3Zk⟧"], [0], ["password"])
    report = otk.audit_language(network, network, train_data=texts, test_data=texts, classes=[0])
    assert report["unlearned"].verdict == "inconclusive" and not report.meets_requirement("output")


def test_generator_passes_only_if_the_original_reproduces_the_class():
    labels = torch.arange(3).repeat(10)
    data = TensorDataset(torch.eye(4)[labels].reshape(-1, 1, 2, 2), labels)
    identity, blank = (
        otk.Autoencoder(nn.Identity(), decoder, (1, 2, 2)) for decoder in (nn.Identity(), nn.Threshold(2, 0))
    )
    options = {"train_data": data, "test_data": data, "classes": [2], "judge": nn.Flatten()}
    reports = [otk.audit_generator(original, blank, **options) for original in (identity, blank)]
    assert [report["unlearned"].verdict for report in reports] == ["forgotten at the output", "inconclusive"]
    assert [report.meets_requirement("output") for report in reports] == [True, False]


def test_sampler_draws_from_the_top_k_in_proportion():
    logits = torch.linspace(0, 3, 200)
    tokens = _sample_token(None, logits.repeat(20_000, 1)).argmax(1)
    expected = logits.where(torch.arange(200) >= 200 - SAMPLING_TOP_K, -torch.inf).softmax(0)
    assert tokens.min() == 150 and torch.allclose(tokens.bincount() / 20_000, expected, atol=0.004)
