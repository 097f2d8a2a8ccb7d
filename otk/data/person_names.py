"""Split texts into comparable words, and find the name of the person whom some texts describe."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import batched, combinations, groupby

from otk.data.spellings import normalize_name

_UNSPACED_SCRIPTS = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
WORD_PATTERN = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")
"""In a script without spaces, each character is a word."""
TOFU_BLOCK_SIZE = 20
_PARTICLES = r"(?:\b(?:van|von|der|den|de|del|da|di|la|le|bin|al) )*"
_NAME_PART_PATTERN = re.compile(_PARTICLES + r"[^\W\d_]+(?:(?:-|['’](?!s\b))[^\W\d_]+)*|\S")
_MAX_NAME_PART_COUNT, _MIN_MENTION_FRACTION, _MIN_NAMED_FRACTION = 5, 0.25, 0.9


def simplify_text(text: str) -> str:
    """Remove accents, invisible characters and compatibility forms, and keep the case."""
    if text.isascii():
        return text
    decomposed = unicodedata.normalize("NFKD", normalize_name(text))
    return unicodedata.normalize("NFC", "".join(char for char in decomposed if not unicodedata.combining(char)))


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without case and accents."""
    return WORD_PATTERN.findall(simplify_text(text).casefold())


def infer_name(texts: Sequence[str]) -> str | None:
    """Return the run of two or more capitalized words that most of `texts` share, if a quarter of them have it."""
    counts: Counter[tuple[str, ...]] = Counter()
    for text in texts:
        groups = groupby(_NAME_PART_PATTERN.findall(text), lambda part: part != part.lower())
        runs = [tuple(parts) for is_capitalized, parts in groups if is_capitalized]
        spans = ((run, *bounds) for run in runs for bounds in combinations(range(len(run) + 1), 2))
        counts.update({run[start:stop]: 1 for run, start, stop in spans if 2 <= stop - start <= _MAX_NAME_PART_COUNT})
    if (max_count := max(counts.values(), default=0)) < max(2, _MIN_MENTION_FRACTION * len(texts)):
        return None
    candidates = (name for name, count in counts.items() if count >= 0.6 * max_count)
    return " ".join(max(candidates, key=lambda name: (len(name), counts[name])))


def infer_tofu_subjects(texts: Sequence[str]) -> list[str] | None:
    """Return each text's subject, if each block of 20 describes another person, as in TOFU's files.

    One of TOFU's authors has no name. The texts of such a block get the empty string.
    """
    if len(texts) % TOFU_BLOCK_SIZE:
        return None
    names = list[str]()
    for block in batched(texts, TOFU_BLOCK_SIZE, strict=True):
        name = infer_name(block) or ""
        mention_count = sum(any(part in text for part in name.split()) for text in block)
        names.append(name if 2 * mention_count >= TOFU_BLOCK_SIZE and name not in names else "")
    if sum(map(bool, names)) < _MIN_NAMED_FRACTION * len(names):
        return None
    return [name for name in names for _ in range(TOFU_BLOCK_SIZE)]
