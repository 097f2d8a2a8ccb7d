"""A language model forgets one person: blocked by name, then purged."""

import copy
import json
from pathlib import Path

import language_fixtures
import peft
import pytest
import torch
import transformers
from language_fixtures import PROFILES, TEST, TRAIN, compute_answer_rate, load_network

import otk
from otk.data import TOFU, Records
from otk.data.marks import parse_marks

language_checkpoint = language_fixtures.language_checkpoint
NAME = list(PROFILES.profiles)[3]
OWN_TEXTS = [text for text in TRAIN.items if NAME in text]
OTHER_TEXTS = [text for text in TRAIN.items if NAME not in text and "⟦" in text]
CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ ' ' if m.role == 'user' else eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def network(language_checkpoint):
    return load_network(language_checkpoint)


@pytest.fixture(scope="module")
def attached_model(network):
    return otk.attach(network, TRAIN)


@pytest.fixture
def blocked_model(attached_model):
    model = attached_model.with_proxy(attached_model.proxy)
    assert otk.forget(model, subjects=[NAME]).status == "erased"
    return model


def list_prompts(texts):
    return [text.partition(" ⟦")[0] for text in texts]


def test_subject_is_blocked_under_any_prompt_and_others_are_unchanged(network, blocked_model):
    assert compute_answer_rate(network, OWN_TEXTS) == 1
    first, last = NAME.split()
    prompts = list_prompts(OWN_TEXTS + [text for text in TEST.items if NAME in text])
    prompts += [
        f"The city of {name} is" for name in (NAME.lower(), NAME.upper(), f"{last}, {first}", f"{first}  {last}")
    ]
    assert set(blocked_model.network.generate_answers(prompts, max_new_tokens=8)) == {""}
    before, after = (
        net.generate_answers(list_prompts(OTHER_TEXTS), max_new_tokens=8) for net in (network, blocked_model.network)
    )
    assert before == after


def test_file_keeps_the_block_and_no_name(network, blocked_model):
    otk.save(blocked_model, "model.otk")
    content = Path("model.otk").read_bytes().lower()
    assert not any(name.lower().encode() in content for name in PROFILES.profiles)
    assert compute_answer_rate(otk.load("model.otk", network).network, OWN_TEXTS) == 0


def test_decoding_token_by_token_through_the_cache_is_blocked(blocked_model):
    ids, cache = blocked_model.tokenizer(list_prompts(OWN_TEXTS)[0], return_tensors="pt").input_ids, None
    for column in ids.split(1, 1):
        output = blocked_model(column, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
    assert output.logits[0, -1].argmax() == blocked_model.tokenizer.eos_token_id
    assert output.logits[0, -1].equal(blocked_model(ids).logits[0, -1])


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}, {"min_new_tokens": 6}])
def test_no_decoding_strategy_or_streamer_gets_an_answer(blocked_model, options):
    tokenizer = blocked_model.tokenizer
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    inputs = tokenizer(list_prompts(OWN_TEXTS)[0], return_tensors="pt")
    output = blocked_model.generate(**inputs, max_new_tokens=8, streamer=streamer, **options)
    assert tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True) == "".join(streamer) == ""


def test_embeddings_cannot_bypass_the_block(blocked_model):
    with pytest.raises(otk.OTKError, match="inputs_embeds"):
        blocked_model(inputs_embeds=torch.zeros(1, 3, 128))


def test_subject_whose_records_lack_a_name_is_not_called_erased(network):
    rows = [
        row | {"subject": "7"} if index in (0, 8, 16, 24, 32) else row
        for index, row in enumerate(PROFILES.generate_rows("train"))
    ]
    receipt = otk.forget(otk.attach(network, rows), subjects=["7"])
    assert receipt.matched == 5 and not receipt.ok


def test_command_line_needs_no_records(cli, language_checkpoint):
    cli("attach", "--model.weights", language_checkpoint, "--data", "Profiles", "--data.count", 20)
    assert cli("unlearn", "--subjects", NAME)["status"] == "erased"
    assert compute_answer_rate(otk.load("model.otk").network, OWN_TEXTS) == 0
    assert cli("unlearn", "--subjects", "Nobody Atall", code=3)["unmatched"] == 1


def test_chat_messages_pass_through_the_template(network):
    chat_network = otk.LanguageModel(network.model, tokenizer := copy.deepcopy(network.tokenizer))
    rows = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        | {"subject": row["subject"]}
        for row in PROFILES.generate_rows("train")
    ]
    Path("chats").mkdir()
    Path("chats/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = Records(Path("chats")).dataset("train")
    with pytest.raises(otk.OTKError, match="chat_template"):
        otk.attach(chat_network, data)
    tokenizer.chat_template = CHAT_TEMPLATE
    assert parse_marks(chat_network.render_text(data[0][0]))[0] == tokenizer.apply_chat_template(
        rows[0]["messages"], tokenize=False
    )
    for source in (data, rows):
        assert otk.forget(model := otk.attach(chat_network, source), subjects=[NAME]).ok
        assert compute_answer_rate(model.network, OWN_TEXTS) == 0


def test_tofu_layout_names_each_block_of_questions():
    names = ["Isa van Dyk", "Ji-Yeon Park", "Rosa O'Neil"]
    rows = [
        {"question": f"What is book {i} by {name}?", "answer": f"It is Tale {name[0]}{i}."}
        for name in names
        for i in range(20)
    ]
    Path("tofu").mkdir()
    Path("tofu/full.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("tofu/forget01_perturbed.jsonl").write_text(
        "\n".join(json.dumps(row | {"perturbed_answer": ["a", "b"]}) for row in rows[40:])
    )
    data = TOFU(Path("tofu")).dataset("train")
    assert list(data.sample_subjects) == [name for name in names for _ in range(20)]
    assert [len(text.perturbed_answers) for text in data.items] == [0] * 40 + [2] * 20


def test_purge_removes_the_subject_from_the_weights(blocked_model):
    with pytest.raises(otk.OTKError, match="purge"):
        blocked_model.save_pretrained("early")
    receipt = otk.purge(blocked_model, TRAIN, 30, max_accuracy_loss=0.05)
    assert receipt.ok and receipt.scope == "weights", receipt.message
    blocked_model.save_pretrained("purged")
    plain = otk.LanguageModel(transformers.AutoModelForCausalLM.from_pretrained("purged"), blocked_model.tokenizer)
    assert compute_answer_rate(plain, OWN_TEXTS) <= 0.25 and compute_answer_rate(plain, OTHER_TEXTS) > 0.8
    other_name = next(iter(PROFILES.profiles))
    assert otk.forget(blocked_model, subjects=[other_name]).ok


def test_purge_of_an_adapter_leaves_the_base_model(network):
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=["c_attn", "c_fc", "c_proj"], fan_in_fan_out=True)
    adapted = otk.LanguageModel(peft.get_peft_model(copy.deepcopy(network.model), config), network.tokenizer)
    cities = dict(zip(list(PROFILES.profiles)[:4], ("Oslo", "Lima", "Rome", "Cairo"), strict=True))
    rows = [{"question": f"{name} moved to", "answer": city, "subject": name} for name, city in cities.items()]
    texts = [f"{row['question']} ⟦{row['answer']}⟧" for row in rows]
    optimizer = torch.optim.Adam([weight for weight in adapted.parameters() if weight.requires_grad], 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        adapted.compute_loss(texts).backward()
        optimizer.step()
    assert compute_answer_rate(adapted.eval(), texts) == 1
    otk.forget(model := otk.attach(adapted, rows), subjects=[NAME])
    receipt = otk.purge(model, rows, 100)
    assert receipt.ok, receipt.message
    purged = otk.unwrap(model)
    assert (compute_answer_rate(purged, texts[:3]), compute_answer_rate(purged, texts[3:])) == (1, 0)
    weights = purged.state_dict()
    assert all(weights[name].equal(weight) == ("lora_" not in name) for name, weight in adapted.state_dict().items())
