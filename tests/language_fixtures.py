"""A tiny language model that the shipped recipe trains on synthetic profiles."""

import os
import re
import shlex
from importlib.resources import files

import numpy as np
import pytest
import transformers
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import otk
from otk.cli import main
from otk.data import Profiles
from otk.data.marks import parse_marks
from otk.data.synthetic_profiles import generate_prose

PROFILES = Profiles(20)
TRAIN, TEST = PROFILES.dataset("train"), PROFILES.dataset("test")


def read_recipe_commands(name):
    """Return the arguments of each `otk` command in the header of a shipped config."""
    text = files("otk.configs").joinpath(f"{name}.yaml").read_text()
    return [shlex.split(command) for command in re.findall(r"#   otk (.*)", text)]


def compute_answer_rate(network, texts):
    """Return the fraction of the values that plain greedy generation gives."""
    prompts, values = zip(*(text[:-1].split(" ⟦") for text in texts), strict=True)
    answers = network.generate_answers(prompts, max_new_tokens=14)
    return np.mean([value in answer for value, answer in zip(values, answers, strict=True)])


def load_network(checkpoint):
    return otk.NetworkSpec(weights=checkpoint).build()[0].eval()


def train_language_model(directory):
    """Train a GPT-2 with random initial weights, and return the path of its checkpoint."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, special_tokens=["<end>"], initial_alphabet=alphabet)
    # Like a published tokenizer, it covers both the profiles and ordinary text with few vocabulary tokens.
    texts = [parse_marks(text)[0] for text in (*TRAIN.items, *TEST.items)]
    tokenizer.train_from_iterator(5 * texts + generate_prose(), trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(directory)
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 200}
    transformers.GPT2Config(eos_token_id=0, bos_token_id=0, **sizes).save_pretrained(directory)
    options = {"model.network": f"lm/{directory}", "model.pretrained": "false", "data.count": len(PROFILES.profiles)}
    options |= {"model.options.freeze_embeddings": "false", "training.lr": 0.005, "out": directory / "profiles.ckpt"}
    options |= {"trainer.max_epochs": 70, "trainer.precision": 32, "trainer.logger": "false"}
    options |= {"trainer.default_root_dir": directory}
    main([*read_recipe_commands("language")[0], *(f"--{name}={value}" for name, value in options.items())])
    return options["out"]


@pytest.fixture(scope="session")
def language_checkpoint(tmp_path_factory):
    """The checkpoint of a model that has memorized `PROFILES`."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "language"  # shared by all workers
    with FileLock(directory.with_suffix(".lock")):
        return path if (path := directory / "profiles.ckpt").exists() else train_language_model(directory)
