"""A causal language model of transformers, with its tokenizer."""

__lazy_modules__ = ["transformers"]

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from otk.data.marks import decode_conversation, parse_marks
from otk.errors import OTKError
from otk.networks.checkpoint import NO_REMOTE_CODE, PRETRAINED_OPTIONS
from otk.utilities.devices import CPU, get_device
from otk.utilities.precision import cast_to_module

_HOOK_LOCK = threading.Lock()
_MAX_CPU_PADDING, _MAX_ACCELERATOR_PADDING = 96, 8192
"""The number of padding tokens that cost more than another forward pass."""
_MAX_CPU_LOGIT_COUNT = 7 * 2**20


class TokenizedBatch(NamedTuple):
    """A batch of texts, padded on the right. The hidden state at position t predicts vocabulary token t + 1."""

    ids: Tensor
    attention_mask: Tensor
    value_mask: Tensor
    """The tokens that overlap a marked value."""

    @property
    def target_mask(self) -> Tensor:
        """The tokens that the model generates: those from a text's first value on, or all of a text without values."""
        return self.attention_mask & ((self.value_mask.cumsum(1) > 0) | ~self.value_mask.any(1, keepdim=True))

    def split_by_length(self, max_token_count: int = 2**31) -> Iterator[tuple[Tensor, Self]]:
        """Yield the indices and the batch of each group of texts of similar length, with little padding."""
        lengths, order = self.attention_mask.sum(1).cpu().sort(descending=True, stable=True)
        max_padding = _MAX_CPU_PADDING if self.ids.is_cpu else _MAX_ACCELERATOR_PADDING
        while len(order):
            width = max(2, int(lengths[0]))
            count = int(((lengths[0] - lengths).cumsum(0) <= max_padding).sum())
            count = min(count, max(1, max_token_count // width))
            yield order[:count], type(self)(*(column[order[:count], :width] for column in self))
            lengths, order = lengths[count:], order[count:]


class LanguageModel(nn.Module):
    """A language model for `otk.attach`. Texts are plain strings, in which ⟦ and ⟧ mark values."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer = tokenizer
        if not callable(getattr(model, "get_output_embeddings", None)) or self.output_layer is None:
            raise OTKError(f"{type(model).__name__} has no output layer. Load it with AutoModelForCausalLM.")

    @classmethod
    def from_pretrained(
        cls, name: str, pretrained: bool = True, freeze_embeddings: bool = False, **options: Any
    ) -> Self:
        """Build from the hub or a directory. `options` override the model's configuration."""
        config = transformers.AutoConfig.from_pretrained(name, **(options | NO_REMOTE_CODE))
        if pretrained:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, **PRETRAINED_OPTIONS)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **NO_REMOTE_CODE)
        model.get_input_embeddings().requires_grad_(not freeze_embeddings)
        return cls(model, transformers.AutoTokenizer.from_pretrained(name, **NO_REMOTE_CODE))

    @property
    def output_layer(self) -> nn.Module:
        return self.model.get_output_embeddings()

    def save_pretrained(self, directory: str | Path) -> None:
        """Write the model and its tokenizer as transformers does."""
        for part in (self.model, self.tokenizer):
            part.save_pretrained(directory)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the transformers model's `generate`."""
        return self.model.generate(*args, **kwargs)

    def render_text(self, text: str) -> str:
        """Pass a conversation through the chat template. Any other text stays as it is."""
        if (messages := decode_conversation(text)) is None:
            return text
        if not self.tokenizer.chat_template:
            raise OTKError(
                "The data has chat messages, but the tokenizer has no `chat_template`. Set that of training."
            )
        text, bos = self.tokenizer.apply_chat_template(messages, tokenize=False), self.tokenizer.bos_token
        adds_bos = bos and self.tokenizer("")["input_ids"][:1] == [self.tokenizer.bos_token_id]
        return text.removeprefix(bos) if adds_bos else text

    def tokenize(self, texts: Sequence[str]) -> TokenizedBatch:
        """Tokenize `texts`. An EOS token is added before a value that starts a text, and after one that ends it."""
        parsed, eos, rows = [parse_marks(self.render_text(text)) for text in texts], [self.tokenizer.eos_token_id], []
        encoding = self.tokenizer([text for text, _ in parsed], return_offsets_mapping=True)
        for (text, spans), ids, offsets in zip(parsed, encoding["input_ids"], encoding["offset_mapping"], strict=True):
            spans = [(start - text[:start].endswith(" "), stop) for start, stop in spans]  # a space can be a token
            is_value = [any(left < stop and start < right for start, stop in spans) for left, right in offsets]
            prefix, suffix = eos * any(is_value[:1]), eos * bool(spans and spans[-1][1] == len(text))
            ids = [*prefix, *ids, *suffix]
            if len(ids) > (limit := getattr(self.model.config, "max_position_embeddings", len(ids))):
                raise OTKError(f"The model takes {limit:,} tokens, but {text[:40]!r}... has {len(ids):,}. Split it.")
            rows.append(torch.tensor([ids, [1] * len(ids), [0] * len(prefix) + is_value + [0] * len(suffix)]).T.long())
        padded = nn.utils.rnn.pad_sequence([*rows, torch.zeros(2, 3, dtype=torch.long)], True)[:-1]  # one position
        ids, attention_mask, value_mask = cast_to_module(padded, self).unbind(2)
        return TokenizedBatch(ids, attention_mask.bool(), value_mask.bool())

    def count_logit_rows(self) -> int:
        """Return how many positions' logits to compute at once. On a CPU, more would be mapped anew each time."""
        return max(1, (_MAX_CPU_LOGIT_COUNT if get_device(self) == CPU else 2**28) // len(self.tokenizer))

    def compute_hidden_states(self, batch: TokenizedBatch) -> Tensor:
        """Return the input of the output layer at each position, without running that layer."""
        hidden_states = []

        def capture_input(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            hidden_states.append(args[0])
            return args[0][:, :0]

        self._forward_with_hook(batch, capture_input)
        return hidden_states[0]

    def compute_logits(self, batch: TokenizedBatch, mask: Tensor) -> Tensor:
        """Return the logits only for the tokens in `mask`, since the output layer is half of a small model's cost."""
        return self._forward_with_hook(batch, lambda _, args: args[0][mask[:, 1:]][None]).logits[0].float()

    def generate_answers(self, prompts: Sequence[str], **options: Any) -> list[str]:
        """Return the continuations of prompts. `options` are passed to the model's `generate`."""
        eos = self.tokenizer.eos_token_id
        rows = [torch.tensor(ids or [eos]) for ids in self.tokenizer(list(prompts))["input_ids"]]
        ids = cast_to_module(nn.utils.rnn.pad_sequence(rows, True, -1, "left"), self)
        mask = ids >= 0
        outputs = self.generate(ids.where(mask, eos), attention_mask=mask.long(), pad_token_id=eos, **options)
        return self.tokenizer.batch_decode(outputs[:, ids.shape[1] :], skip_special_tokens=True)

    def copy_without_generation_config(self) -> Self:
        """Return a model that shares these weights and hooks, but ignores the checkpoint's generation_config.json."""
        network, model = copy.copy(self), copy.copy(self.model)
        model.generation_config = transformers.GenerationConfig(eos_token_id=self.eos_token_ids)
        network._modules = {**self._modules, "model": model}
        return network

    @property
    def eos_token_ids(self) -> list[int]:
        """The vocabulary tokens that end an answer. A chat model's end of turn is only in its configuration."""
        configured = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        is_chat_model = bool(getattr(self.tokenizer, "chat_template", None))
        return [token for token in dict.fromkeys(ids if is_chat_model else ids[:1]) if token is not None]

    def _forward_with_hook(self, batch: TokenizedBatch, output_pre_hook: Callable[..., Tensor]) -> Any:
        with _HOOK_LOCK, self.output_layer.register_forward_pre_hook(output_pre_hook, prepend=True):
            return self.model(batch.ids[:, :-1], attention_mask=batch.attention_mask[:, :-1], use_cache=False)

    def compute_text_losses(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return for each text the summed cross-entropy of the tokens in `target_mask`, and their number."""
        tokenized = self.tokenize(texts)
        losses = tokenized.ids.new_zeros(len(texts), dtype=torch.float32)
        for indices, batch in tokenized.split_by_length():
            mask = batch.target_mask[:, 1:]
            logits = self.compute_logits(batch, batch.target_mask)
            token_losses = F.cross_entropy(logits, batch.ids[:, 1:][mask], reduction="none")
            losses = losses.index_add(0, indices.to(mask.device)[mask.nonzero()[:, 0]], token_losses)
        return losses, tokenized.target_mask[:, 1:].sum(1)

    def compute_loss(self, texts: Sequence[str]) -> Tensor:
        """Return the mean cross-entropy of the tokens in `TokenizedBatch.target_mask`."""
        losses, token_counts = self.compute_text_losses(texts)
        return losses.sum() / token_counts.sum().clamp(min=1)
