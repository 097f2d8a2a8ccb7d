"""Encode texts with a transformers model."""

__lazy_modules__ = ["transformers"]

from collections.abc import Sequence
from pathlib import Path

import transformers
from torch import Tensor, nn

from otk.networks.checkpoint import NO_REMOTE_CODE, PRETRAINED_OPTIONS
from otk.networks.provenance import register_published_weights
from otk.networks.split import Encoder


class TextEncoder(nn.Module):
    """Maps texts to the mean of their last hidden states. It takes strings, so that samples are hashed as text."""

    def __init__(self, name: str, max_length: int = 256) -> None:
        super().__init__()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **NO_REMOTE_CODE)
        self.model = Encoder(transformers.AutoModel.from_pretrained(name, **PRETRAINED_OPTIONS))
        self.max_length = max_length
        if not Path(name).exists():
            register_published_weights(self)

    def forward(self, texts: Sequence[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        return self.model(self.tokenizer(list(texts), **options))
