"""The strings that a language model takes: texts or conversations, in which values may be marked."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from otk.errors import OTKError

VALUE_START, VALUE_END = "⟦", "⟧"
_CONVERSATION_PREFIX = "\x1e"


def marked(text: str, value: str) -> str:
    """Enclose each whole-word occurrence of `value` in `text` in ⟦ and ⟧. The marks are removed before tokenizing."""
    # Word boundaries are ASCII-only, since Chinese and Japanese put no spaces around a value.
    pattern = re.compile(rf"(?!(?<=\w)\w){re.escape(value)}(?!(?<=\w)\w)", re.ASCII)
    if not (value and pattern.search(text)):
        raise OTKError(f"The value {value!r} does not occur in the text {text!r}.")
    return pattern.sub(lambda match: VALUE_START + match[0] + VALUE_END, text)


def parse_marks(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return `text` without its marks, and the (start, stop) offsets of its values."""
    if not re.fullmatch(f"([^{VALUE_START}{VALUE_END}]|{VALUE_START}[^{VALUE_START}{VALUE_END}]+{VALUE_END})*+", text):
        raise OTKError(f"The marks {VALUE_START} and {VALUE_END} do not pair up around a value in {text!r}.")
    values = re.finditer(f"{VALUE_START}[^{VALUE_END}]+{VALUE_END}", text)
    spans = [(match.start() - 2 * index, match.end() - 2 * index - 2) for index, match in enumerate(values)]
    return remove_marks(text), spans


def remove_marks(text: str) -> str:
    """Return `text` as the model reads it."""
    return text.replace(VALUE_START, "").replace(VALUE_END, "")


def split_at_value(text: str) -> tuple[str, str]:
    """Return the prompt before the first marked value, and that value."""
    prompt, _, rest = text.partition(VALUE_START)
    return prompt.rstrip(" "), rest.partition(VALUE_END)[0]


def encode_conversation(messages: Sequence[Mapping[str, Any]]) -> str:
    """Return a string that identifies a conversation independently of any chat template."""
    return _CONVERSATION_PREFIX + json.dumps(list(messages), ensure_ascii=False, sort_keys=True)


def decode_conversation(text: str) -> list[dict[str, Any]] | None:
    """Invert `encode_conversation`. Return None for any other text."""
    return json.loads(text[1:]) if text.startswith(f"{_CONVERSATION_PREFIX}[") else None
