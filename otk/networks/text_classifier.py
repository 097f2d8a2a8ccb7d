"""A transformers sequence classifier, with its tokenizer."""

__lazy_modules__ = ["transformers"]

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from otk.data.class_names import read_id2label
from otk.networks.calls import call_network
from otk.networks.checkpoint import NO_REMOTE_CODE, PRETRAINED_OPTIONS


class TextClassifier(nn.Module):
    """Maps texts to logits. It takes strings, so that samples are hashed as text."""

    def __init__(
        self, name: str, classes: Sequence[str], pretrained: bool = True, max_length: int = 512, **options: Any
    ) -> None:
        super().__init__()
        labels = {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}
        config = transformers.AutoConfig.from_pretrained(name, **options | labels | NO_REMOTE_CODE)
        auto_class = transformers.AutoModelForSequenceClassification
        if pretrained:
            self.model = auto_class.from_pretrained(name, config=config, **PRETRAINED_OPTIONS)
        else:
            self.model = auto_class.from_config(config, dtype=PRETRAINED_OPTIONS["dtype"], **NO_REMOTE_CODE)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, **NO_REMOTE_CODE)
        self.max_length = min(max_length, getattr(config, "max_position_embeddings", max_length))

    def forward(self, texts: Sequence[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        return call_network(self.model, self.tokenizer(list(texts), **options)).logits

    def save_pretrained(self, directory: str | Path) -> None:
        """Write the model and its tokenizer, as `transformers.pipeline` reads them."""
        for part in (self.model, self.tokenizer):
            part.save_pretrained(directory)


def read_class_names(name: str) -> list[str] | None:
    """Return the output names of the fine-tuned classifier at a hub id or a directory, or None for a bare encoder."""
    config = transformers.AutoConfig.from_pretrained(name, **NO_REMOTE_CODE)
    if not any(architecture.endswith("Classification") for architecture in config.architectures or ()):
        return None
    return read_id2label(config) or list(map(str, range(config.num_labels)))
