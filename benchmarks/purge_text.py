"""A text classifier for purge.py: which library's docstrings does a sentence come from?"""

import ast
import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from calibration_models import Recipe, Setting, create_generator
from torch import Tensor, nn

ENCODER = "google/bert_uncased_L-2_H-128_A-2"
PACKAGES = ("numpy", "scipy.stats", "scipy.signal", "sklearn", "torch.nn", "torch.distributed", "matplotlib")
PACKAGES += ("lightning", "sympy", "networkx")
TRAIN_COUNT, TEST_COUNT, TOKEN_COUNT = 800, 400, 20
"""The first two are per package."""


class TextClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(PACKAGES))

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.model(token_ids, attention_mask=token_ids != 0).logits


@dataclass(frozen=True)
class TextSetting(Setting):
    @cached_property
    def data(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not (path := self.work_directory / "text.pt").exists():
            torch.save(torch.stack([tokenize_package(name) for name in PACKAGES]), path)
        token_ids = torch.load(path)
        labels = torch.arange(len(PACKAGES))[:, None].expand(token_ids.shape[:2])
        parts = slice(TRAIN_COUNT), slice(TRAIN_COUNT, None)
        return tuple(column[:, part].flatten(0, 1) for part in parts for column in (token_ids, labels))

    def build_network(self, seed: int = 0) -> nn.Module:
        torch.manual_seed(seed)
        return TextClassifier()


def tokenize_package(name: str) -> Tensor:
    """Return the token ids of distinct, random sentences from the docstrings of an installed package."""
    sentences = set()
    for path in Path(find_spec(name).origin).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                sentences.update(
                    re.findall(r"[A-Z][a-z]+(?: [\w,'()-]+){5,}", " ".join((ast.get_docstring(node) or "").split()))
                )
    tokenizer = transformers.BertTokenizer.from_pretrained(ENCODER)
    options = {"truncation": True, "max_length": TOKEN_COUNT, "padding": "max_length", "return_tensors": "pt"}
    token_ids = tokenizer(sorted(sentences), **options)["input_ids"].unique(dim=0)
    return token_ids[torch.randperm(len(token_ids), generator=create_generator(0))[: TRAIN_COUNT + TEST_COUNT]]


TEXT = TextSetting("text", Recipe("adamw", 3e-4, 0.01, 10), Recipe("sgd", 0.01, 0, 10), (), 0, batch_size=32)
