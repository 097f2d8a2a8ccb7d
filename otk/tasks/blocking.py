"""Stop a language model's text once it contains a trigger: a requested subject's name, or one of its prompts."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from otk.errors import OTKError
from otk.networks.language_model import LanguageModel, TokenizedBatch
from otk.proxy.language import LanguageProxy
from otk.proxy.sample_index import compute_fingerprints
from otk.proxy.triggers import hash_prefixes, iterate_phrases

_EOS_LOGIT, _NAME_WINDOW = 30.0, 64
_BLOCKED_MASK: ContextVar[Tensor | None] = ContextVar("blocked_mask", default=None)
_CACHE_ATTRIBUTE = "otk_history"


class BlockingLanguageModel(LanguageModel):
    """From a trigger on, the logits are constant and end the text. `generate` withholds a triggered answer whole."""

    def __init__(self, model: nn.Module, tokenizer: Any, get_proxy: Callable[[], Any]) -> None:
        super().__init__(model, tokenizer)
        self.get_proxy = get_proxy
        self.output_layer.register_forward_hook(self._replace_logits)

    def find_blocked(self, ids: Tensor, attention_mask: Tensor | None, start: int = 0) -> Tensor:
        """Return a mask of the positions at or after a trigger, among those from `start` on."""
        proxy, ids = self.get_proxy(), ids.cpu().long()
        blocked_mask = torch.zeros_like(ids, dtype=torch.bool)
        masks = ~blocked_mask if attention_mask is None else attention_mask.cpu().bool()
        for row_ids, row_mask, row in zip(ids, masks, blocked_mask, strict=True) if proxy.active_triggers else ():
            positions = row_mask.nonzero().flatten()
            length = self._find_trigger(proxy, row_ids[positions], int(row_mask[:start].sum()))
            row[int(positions[length - 1]) if length else len(row) :] = True
        return blocked_mask[:, start:]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.get_proxy().active_triggers:
            return self.model(*args, **kwargs)
        arguments = kwargs | inspect.signature(self.model.forward).bind_partial(*args).arguments
        ids, attention_mask = _require_token_ids(arguments.get("input_ids"), arguments), arguments.get("attention_mask")
        if isinstance(arguments.get("logits_to_keep"), Tensor) or getattr(attention_mask, "ndim", 2) != 2:
            raise OTKError("While a subject is blocked, `logits_to_keep` must be an integer, and `attention_mask` 2-D.")
        past_ids, past_mask = _read_history(arguments.get("past_key_values"), ids.cpu())
        ids = torch.cat([past_ids, ids.cpu()], 1)
        new_mask = self.find_blocked(ids, attention_mask, past_ids.shape[1]) | past_mask.any(1, keepdim=True)
        with _block_positions(new_mask):
            output = self.model(*args, **kwargs)
        for part in output.values() if isinstance(output, dict) else output:
            if hasattr(part, "get_seq_length"):
                setattr(part, _CACHE_ATTRIBUTE, (ids, torch.cat([past_mask, new_mask], 1)))
        return output

    def generate(self, inputs: Tensor | None = None, *args: Any, streamer: Any = None, **options: Any) -> Any:
        if not self.get_proxy().active_triggers:
            return self.model.generate(*(() if inputs is None else (inputs,)), *args, streamer=streamer, **options)
        prompts = options.pop("input_ids", inputs)
        prompts = _require_token_ids(
            torch.tensor([[self.tokenizer.bos_token_id]]) if prompts is None else prompts, options
        )
        output = self.model.generate(prompts.to(self.model.device), *args, **options)
        sequences, prompt_length = output if isinstance(output, Tensor) else output.sequences, prompts.shape[1]
        attention_mask = torch.ones_like(sequences)
        if options.get("attention_mask") is not None:
            copy_count = len(sequences) // len(prompts)
            attention_mask[:, :prompt_length] = options["attention_mask"].repeat_interleave(copy_count, 0)
        if (is_blocked := self.find_blocked(sequences, attention_mask)[:, -1]).any():
            output = self._withhold_answers(output, is_blocked.view(len(prompts), -1), prompt_length)
        if streamer is not None:  # only now, since a name may follow the facts about it
            sequences = (output if isinstance(output, Tensor) else output.sequences).cpu()
            for part in (sequences[:, :prompt_length], *sequences[:, prompt_length:].T):
                streamer.put(part)
            streamer.end()
        return output

    def compute_logits(self, batch: TokenizedBatch, mask: Tensor) -> Tensor:
        blocked_mask = self.find_blocked(batch.ids, batch.attention_mask)[:, :-1][mask[:, 1:].cpu()]
        with _block_positions(blocked_mask[None] if blocked_mask.any() else None):
            return super().compute_logits(batch, mask)

    def _find_trigger(self, proxy: LanguageProxy, ids: Tensor, start: int) -> int | None:
        """Return the length of the shortest prefix of `ids` with a trigger that ends after `start`."""
        key, triggers, lengths = proxy.sample_index.key, proxy.active_triggers, range(start + 1, len(ids) + 1)

        def has_name(length: int) -> bool:
            text = self.tokenizer.decode(ids[max(0, start - _NAME_WINDOW) : length].tolist())
            return not triggers.isdisjoint(compute_fingerprints(key, list(iterate_phrases(text))).tolist())

        hashes = compute_fingerprints(key, hash_prefixes(ids.numpy(), lengths)).tolist()
        found = [length for length, prefix_hash in zip(lengths, hashes, strict=True) if prefix_hash in triggers]
        if lengths and has_name(len(ids)):
            found.append(lengths[bisect_left(lengths[:-1], True, key=has_name)])
        return min(found, default=None)

    def _withhold_answers(self, output: Any, is_blocked: Tensor, prompt_length: int) -> Any:
        """`is_blocked` has a row per prompt, and a column per returned sequence."""
        length = prompt_length + 1 if is_blocked.all() else None
        sequences = (output if isinstance(output, Tensor) else output.sequences)[:, :length].clone()
        sequences[is_blocked.flatten(), prompt_length:] = self.eos_token_ids[0]
        if isinstance(output, Tensor):
            return sequences
        fields, step_count = {"sequences": sequences}, sequences.shape[1] - prompt_length
        for name in {"scores", "logits"} & output.keys():
            rows = is_blocked.any(1).repeat_interleave(len(output[name][0]) // len(is_blocked))
            fields[name] = tuple(self._end_text(step, rows) for step in output[name][:step_count])
        return type(output)(**fields)  # without the cache and all else that the withheld tokens went into

    def _replace_logits(self, _: nn.Module, __: Any, logits: Tensor) -> Tensor:
        mask = None if torch.compiler.is_compiling() and not self.get_proxy().active_triggers else _BLOCKED_MASK.get()
        return logits if mask is None else self._end_text(logits, mask[:, -logits.shape[1] :])

    def _end_text(self, logits: Tensor, mask: Tensor) -> Tensor:
        constant = logits.new_zeros(logits.shape[-1])
        constant[self.eos_token_ids[:1]] = _EOS_LOGIT
        return constant.where(mask.to(logits.device)[..., None], logits)


@contextmanager
def _block_positions(mask: Tensor | None) -> Iterator[None]:
    token = _BLOCKED_MASK.set(mask)
    try:
        yield
    finally:
        _BLOCKED_MASK.reset(token)


def _require_token_ids(ids: Tensor | None, options: dict[str, Any]) -> Tensor:
    if ids is None or options.get("inputs_embeds") is not None:
        raise OTKError("`inputs_embeds` would bypass a blocked subject, whose name is found in `input_ids`.")
    return ids


def _read_history(cache: Any, new_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the token ids that a key-value cache holds, and which of their positions were blocked."""
    if cache is None or not (length := int(cache.get_seq_length())):
        return new_ids[:, :0], new_ids[:, :0].bool()
    ids, blocked_mask = getattr(cache, _CACHE_ATTRIBUTE, (new_ids[:, :0], new_ids[:, :0]))
    if ids.shape[1] < length or len(ids) != len(new_ids):
        raise OTKError("`past_key_values` was not filled by this model since the request. Pass the whole text again.")
    return ids[:, :length], blocked_mask[:, :length]
