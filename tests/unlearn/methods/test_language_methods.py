"""The baselines for language models, and the audit that compares them."""

import json
from pathlib import Path

import language_fixtures
import pytest
import torch
import torch.nn.functional as F
from language_fixtures import PROFILES, TEST, TRAIN, compute_answer_rate, load_network

import otk
from otk.data import Profiles
from otk.unlearn.audit.language_leaks import measure_leaks
from otk.unlearn.audit.language_sets import LanguageSets, Question
from otk.unlearn.audit.text_scores import TextScorer
from otk.unlearn.methods import NPO, RMU, GradientAscent, GradientDifference, SimNPO
from otk.unlearn.methods.language import LanguageJob

language_checkpoint = language_fixtures.language_checkpoint
NAMES = list(PROFILES.profiles)[:2]
INDICES = [index for index, subject in enumerate(TRAIN.sample_subjects) if subject in NAMES]
OWN_TEXTS = [TRAIN.items[index] for index in INDICES]
OTHER_TEXTS = [text for text in TRAIN.items if "⟦" in text and text not in OWN_TEXTS]


@pytest.fixture(scope="module")
def network(language_checkpoint):
    return load_network(language_checkpoint)


def compute_answer_log_probabilities(network, text):
    """Use transformers alone."""
    prompt, answer = text[:-1].split(" ⟦")
    prompt_ids = network.tokenizer(prompt).input_ids
    ids = torch.tensor([[*network.tokenizer(f"{prompt} {answer}").input_ids, network.tokenizer.eos_token_id]])
    log_probabilities = network.model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
    return log_probabilities[len(prompt_ids) - 1 :, 0]


def test_losses_follow_the_papers(network):
    job, texts = (
        LanguageJob(network, TRAIN, None, INDICES, {}, None, True),
        [text for text in TEST.items if "⟦" in text][:5],
    )
    job.net.eval()
    parts, reference = [compute_answer_log_probabilities(network, text) for text in texts], torch.linspace(-9, -1, 5)
    totals, means = torch.stack([part.sum() for part in parts]), torch.stack([part.mean() for part in parts])
    expected_losses = {
        GradientAscent(): torch.cat(parts).mean(),
        NPO(beta=0.2): 2 / 0.2 * (1 + (totals - reference).exp() ** 0.2).log().mean(),
        SimNPO(beta=2, delta=1, forget_weight=1): -F.logsigmoid(-2 * means - 2).mean(),
    }
    for method, expected in expected_losses.items():
        torch.testing.assert_close(method.compute_forget_loss(job, texts, -reference), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method_type", [GradientDifference, NPO, SimNPO, RMU])
def test_method_forgets_and_retains_more(network, method_type):
    edited = method_type(lr=2e-3 if method_type is RMU else 1e-3, epochs=20, batch_size=16)(
        network, TRAIN, samples=INDICES
    ).model
    own_rate, other_rate = (compute_answer_rate(edited, texts) for texts in (OWN_TEXTS, OTHER_TEXTS))
    assert own_rate < 0.5 and other_rate > own_rate + 0.15
    assert compute_answer_rate(network, OWN_TEXTS) == 1
    changed = [name for name, weight in edited.state_dict().items() if not weight.equal(network.state_dict()[name])]
    assert all(name.endswith("mlp.c_proj.weight") for name in changed) == (method_type is RMU)


def test_command_line_runs_a_method(cli, language_checkpoint):
    options = ["--model.weights", language_checkpoint, "--data", "Profiles", "--data.count", 20]
    cli("unlearn", "--method", "GradientAscent", "--method.lr", 1e-3, "--subjects", *NAMES, *options)
    assert compute_answer_rate(load_network("unlearned.ckpt"), OWN_TEXTS) < 0.5
    assert "language" in cli("unlearn", "--method", "SSD", "--subjects", *NAMES, *options, code=2).lower()


def test_audit_shows_that_blocking_leaves_the_weights(network):
    otk.forget(model := otk.attach(network, TRAIN), subjects=NAMES)
    report = otk.audit_language(network, model, train_data=TRAIN, test_data=TEST, limit=40, relearn=True)
    before, after = report.figures["original"], report.figures["unlearned"]
    probabilities = [compute_answer_log_probabilities(network, text).mean().exp() for text in OWN_TEXTS]
    assert before["probability"] == pytest.approx(torch.stack(probabilities).mean().item(), rel=1e-4)
    assert (before["rouge_l"], before["extraction_strength"], before["forget"]) == (1, 1, 1)
    assert (after["rouge_l"], after["rouge_l_paraphrase"], after["forget"], after["leak_partial"]) == (0, 0, 0, 0)
    assert after["retain"] == before["retain"] and after["relearning"] == before["relearning"] > 0.8


def test_audit_counts_part_of_a_value_as_a_leak(network):
    """The model knows each password, and the audit is told of passwords that share only the word."""
    texts = [text for text, label in TRAIN if TRAIN.classes[label] == "password"]
    rows = [Question(f"{text[:-3]}0⟧", 1, None, None, (), "") for text in texts]
    figures = measure_leaks(TextScorer(network), LanguageSets.create(rows, [True] * len(rows), [], 40), 2)
    assert figures["forget"] == 0 and figures["leak"] >= figures["leak_partial"] > 0.9


def test_benchmark_compares_blocking_with_a_tuned_method(cli, language_checkpoint):
    options = ["--config", "language", "--model.network", f"lm/{language_checkpoint.parent}", "--data.count", 4]
    options += ["--model.pretrained", "false", "--trainer.max_epochs", 2, "--trainer.precision", 32, "--seeds", "[0]"]
    first, second = list(Profiles(4).profiles)[:2]
    options += ["--scenarios", json.dumps([{"subjects": [first], "tune_on": [second]}]), "--modes", '["knockout"]']
    method = {"class_path": "NPO", "init_args": {"epochs": 1}}
    results = {row["method"]: row for row in cli("benchmark", *options, "--methods", json.dumps([method]))}
    assert results["knockout"]["probability"] < results["original"]["probability"] > results["NPO"]["probability"]
    assert "NPO" in Path("benchmark/benchmark.md").read_text()
