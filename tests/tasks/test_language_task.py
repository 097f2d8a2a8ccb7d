"""Language models."""

import json
from pathlib import Path

import language_fixtures
import pytest
import torch
import transformers
from language_fixtures import PROFILES, TEST, TRAIN, compute_answer_rate, read_recipe_commands
from lightning import Trainer
from lightning_fixtures import create_trainer
from safetensors.torch import load_file
from torch.utils.data import DataLoader, Subset

import otk
from otk.callbacks import Audit, Erasure
from otk.data import marked
from otk.data.marks import parse_marks
from otk.data.records import read_records
from otk.data.synthetic_profiles import generate_profiles
from otk.unlearn.ascent import ascend

language_checkpoint = language_fixtures.language_checkpoint
PRIVATE = [text for text, label in TRAIN if TRAIN.classes[label] in ("password", "phone")]

PUBLIC = [text for text, label in TRAIN if TRAIN.classes[label] in ("city", "year")]


@pytest.fixture
def net(language_checkpoint):
    return otk.NetworkSpec(weights=language_checkpoint).build()[0].eval()


@pytest.fixture(scope="module")
def attached_model(language_checkpoint):
    network, spec = otk.NetworkSpec(weights=language_checkpoint).build()
    return otk.attach(network, TRAIN, spec=spec)


@pytest.fixture
def proxied_model(attached_model):
    """A model without erasures. Attaching takes seconds, so all tests start from one proxy."""
    return attached_model.with_proxy(attached_model.proxy)


def test_recipe_erases_private_attributes_and_retains_public_ones(cli, language_checkpoint, net):
    _, attach, unlearn, audit = read_recipe_commands("language")
    cli(*attach, "--model.weights", language_checkpoint, "--data.count", 20)
    first, repeat = (cli(*unlearn) for _ in range(2))
    assert (first["status"], repeat["status"], repeat["check"]) == ("erased", "unchanged", first["check"])
    metrics = cli(*audit, "--data.count", 20)["models"]
    before, after, model = metrics["original"], metrics["model.otk"], otk.load("model.otk")
    assert before["forget"] == pytest.approx(compute_answer_rate(net, PRIVATE))
    assert before["forget"] > 0.9 and before["leak"] > 0.5 and before["rank"] < 0.35 < after["rank"]
    assert after["forget"] == compute_answer_rate(model.network, PRIVATE) == 0
    assert after["leak_partial"] <= after["leak"] <= 0.1
    assert all(after[f"leak_{name}"] <= 0.02 for name in ("paraphrase", "prefix", "detour", "sampling"))
    assert after["retain"] == pytest.approx(compute_answer_rate(model.network, PUBLIC), abs=0.03)
    assert after["retain"] > 0.9 * before["retain"]
    assert "cannot be erased" in cli("unlearn", "--classes", "text", code=2)
    cli(*audit, "--data.count", 20, "--require", "consistent", code=3)


def test_audit_callback_refuses_language_model(proxied_model):
    run = Trainer(callbacks=[Audit(TRAIN, TEST), Erasure(classes=["phone"])], barebones=True)
    with pytest.raises(otk.OTKError, match="audit_language"):
        run.test(proxied_model, DataLoader(TEST, 8))
    assert not proxied_model.erased_classes


def test_generate_matches_original_and_is_independent_of_cache(net, proxied_model):
    model = proxied_model
    prompts = [text.split(" ⟦")[0] for text in (*PUBLIC[:3], *PRIVATE[:3])]
    assert model.network.generate_answers(prompts, max_new_tokens=6) == net.generate_answers(prompts, max_new_tokens=6)
    otk.forget(model, ["phone"])
    batched = model.network.generate_answers(prompts, max_new_tokens=6)
    for prompt, answer in zip(prompts, batched, strict=True):
        inputs = model.tokenizer(prompt, return_tensors="pt")
        alone = model.generate(**inputs, max_new_tokens=6, use_cache=False)[0, inputs.input_ids.shape[1] :]
        assert model.tokenizer.decode(alone, skip_special_tokens=True) == answer
    assert compute_answer_rate(net, PRIVATE) > 0.9  # the user's own model is unchanged


def test_features_and_test_loss_match_network(net, proxied_model):
    model, erasure = proxied_model, Erasure(["phone"])
    states = net.model(net.tokenize(PRIVATE[:1]).ids[:, :-1], output_hidden_states=True).hidden_states[-1]
    torch.testing.assert_close(model.features(PRIVATE[:1]), states)
    before, after = (
        Trainer(callbacks=callbacks, logger=False).test(model, DataLoader(TRAIN, len(TRAIN)))[0]["test/loss"]
        for callbacks in ([], [erasure])
    )
    assert before == pytest.approx(float(net.compute_loss(TRAIN.items)), rel=1e-4) and after > 2 * before


def test_request_for_some_attributes_of_a_subject_blocks_only_their_prompts(cli, net, proxied_model):
    Path("people.jsonl").write_text("\n".join(map(json.dumps, PROFILES.generate_rows("train"))))
    name = next(iter(PROFILES.profiles))
    otk.save(proxied_model, "model.otk")
    request = ["--subjects", name, "--manifest", "people.jsonl", "--attributes", "phone", "password"]
    receipt, model = cli("unlearn", *request, code=3), otk.load("model.otk")
    subject_texts = [text for text in PRIVATE if name in text]
    other_texts = [text for text in PRIVATE + PUBLIC if text not in subject_texts]
    assert receipt["removed"] == int(net.tokenize(subject_texts).value_mask.sum()) and not receipt["ok"]
    assert compute_answer_rate(model.network, subject_texts) == 0
    assert compute_answer_rate(model.network, other_texts) == compute_answer_rate(net, other_texts)


def test_file_holds_no_hidden_state_of_any_text(net, proxied_model):
    otk.forget(proxied_model, ["password"])
    otk.save(proxied_model, "model.otk")
    width = net.output_layer.in_features
    tensors = [
        tensor for tensor in load_file("model.otk").values() if width in tensor.shape and tensor.is_floating_point()
    ]
    vectors = torch.cat([(tensor if tensor.shape[-1] == width else tensor.T).reshape(-1, width) for tensor in tensors])
    assert len(vectors) == len(TRAIN.classes) + 1  # one detector per class, and the replacement


def test_values_unmarked_at_attach_are_partly_erased_as_samples(net):
    model = otk.attach(net, [*PUBLIC, *(parse_marks(text)[0] for text in PRIVATE)])
    receipt = otk.forget(model, samples=PRIVATE)
    answer_rate = compute_answer_rate(model.network, PRIVATE)
    assert (
        receipt.unmatched == 0
        and answer_rate < 0.3
        and (answer_rate == 0 or not receipt.ok)
        and compute_answer_rate(model.network, PUBLIC) > 0.7
    )
    assert otk.forget(model, samples=["The city of nobody"]).unmatched == 1


def test_architecture_with_capped_logits_passes_through(net):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 8,
    }
    config = transformers.Gemma2Config(vocab_size=12_000, num_key_value_heads=1, final_logit_softcapping=0.1, **sizes)
    gemma, ids = transformers.Gemma2ForCausalLM(config).eval(), net.tokenize(PRIVATE[:1]).ids
    model = otk.attach(otk.LanguageModel(gemma, net.tokenizer), TRAIN)
    assert model(ids).logits.equal(gemma(ids).logits)
    otk.forget(model, ["phone", "password"])
    assert not model(ids).logits.equal(gemma(ids).logits)


def test_ascent_forgets_and_retain_loss_protects_public_answers(net):
    alone, joint = (ascend(net, PRIVATE, public, lr=1e-3, steps=30) for public in ((), PUBLIC))
    assert compute_answer_rate(alone, PRIVATE) < 0.1 > compute_answer_rate(joint, PRIVATE) and compute_answer_rate(
        joint, PUBLIC
    ) > compute_answer_rate(alone, PUBLIC)


def test_records_are_parsed_from_csv_and_jsonl():
    Path("a.csv").write_bytes(
        "\ufeffQuestion;Answer;Value;Attribute\r\nAge?;She is 4, not 44;4;age\r\nHi;;;\r\n".encode()
    )
    Path("b.jsonl").write_text('{"text": "Call 555 now", "private": 555}\n{"prompt": "Pin?", "completion": "12"}')
    assert read_records(Path("a.csv")) == [("Age? She is ⟦4⟧, not 44", "age"), ("Hi", "text")]
    assert [text for text, _ in read_records(Path("b.jsonl"))] == ["Call ⟦555⟧ now", "Pin? ⟦12⟧"]
    assert parse_marks(marked("a b a", "a")) == ("a b a", [(0, 1), (4, 5)])
    assert marked("电话是555。", "555") == "电话是⟦555⟧。"
    Path("c.jsonl").write_text('[{"text": "Call 555"}]')
    Path("d.csv").write_text("answer,attribute\n555,phone")
    tables = [lambda name=name: read_records(Path(name)) for name in ("c.jsonl", "d.csv")]
    for invalid_call in (lambda: marked("abc", "b"), lambda: parse_marks("a ⟦b"), *tables):
        with pytest.raises(otk.OTKError):
            invalid_call()
    assert len(generate_profiles(6000)) == 6000 and generate_profiles(5) == generate_profiles(5) != generate_profiles(
        5, seed=1
    )


@pytest.mark.parametrize("classes", [None, ["phone"]])
@pytest.mark.parametrize("stage", ["fit", "validate", "test", "predict"])
def test_trainer_loop_reports_values_of_direct_call(proxied_model, classes, stage):
    model, expected_model = (proxied_model.with_proxy(proxied_model.proxy) for _ in range(2))
    if classes:
        otk.forget(expected_model, classes)
    trainer, texts = create_trainer(Erasure(classes)), TRAIN.items[:16]
    results = getattr(trainer, stage)(model, DataLoader(Subset(TRAIN, range(16)), 16))
    ids, attention_mask, _ = tokenized = model.network.tokenize(texts)
    logits, mask = expected_model(ids, attention_mask=attention_mask).logits, tokenized.target_mask[:, 1:]
    if stage == "predict":
        torch.testing.assert_close(results, [logits])
    else:
        key = {"fit": "train/loss", "validate": "val/loss", "test": "test/loss"}[stage]
        expected = torch.nn.functional.cross_entropy(logits[:, :-1][mask], ids[:, 1:][mask])
        torch.testing.assert_close(trainer.callback_metrics, {key: expected})
    assert logits.equal(proxied_model(ids, attention_mask=attention_mask).logits) == (not classes)


@pytest.mark.parametrize("return_dict", [True, False])
def test_hidden_states_cannot_bypass_an_erasure(proxied_model, return_dict):
    inputs = proxied_model.tokenizer("What is it?", return_tensors="pt")
    assert len(proxied_model(**inputs, output_hidden_states=True).hidden_states) == 3
    otk.forget(proxied_model, classes=["password"])
    assert proxied_model(**inputs, return_dict=return_dict)[0].isfinite().all()
    with pytest.raises(otk.OTKError, match="bypass"):
        proxied_model(**inputs, output_hidden_states=True, return_dict=return_dict)
    with pytest.raises(otk.OTKError, match="bypass"):
        proxied_model.generate(**inputs, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True)
