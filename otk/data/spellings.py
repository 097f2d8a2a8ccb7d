"""Match the subjects or attributes of a request against their spellings in a table."""

import re
import unicodedata
from collections.abc import Iterable

from otk.errors import OTKError

# Characters without a glyph outside the categories Cc and Cf: joiners, fillers and variation selectors.
_INVISIBLE_CHARACTERS = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_PUNCTUATION = str.maketrans("\u2018\u2019\u02bc\u2010\u2012\u2013\u2014\u2212", "'''-----", " ")


def normalize_name(name: str) -> str:
    """Return `name` in NFC, without invisible characters, and with one space for each run of whitespace.

    A whole number loses its ".0", which pandas writes in a column that has a gap.
    """
    if not (name.isascii() and name.isprintable()):
        visible = (char for char in name if char.isspace() or unicodedata.category(char) not in ("Cc", "Cf"))
        name = unicodedata.normalize("NFC", _INVISIBLE_CHARACTERS.sub("", "".join(visible)))
    name = " ".join(name.split())
    return name[:-2] if name.endswith(".0") and name[:-2].isdecimal() else name


def match_spellings(kind: str, requested: Iterable[str], spellings: Iterable[str]) -> set[str]:
    """Return the `spellings` that equal a requested name after `normalize_name`.

    A spelling that differs from a requested name only in case, spacing or character variants may or may not mean the
    same `kind` of entity. Unless it is requested too, it raises an OTKError.
    """
    names = {normalize_name(name) for name in requested}
    by_folded_name = {fold_name(name): name for name in sorted(names)}
    distinct = set(spellings)
    matches = {spelling for spelling in distinct if normalize_name(spelling) in names}
    for spelling in sorted(distinct - matches):
        if name := by_folded_name.get(fold_name(spelling)):
            if name not in map(normalize_name, matches):
                raise OTKError(f"Unknown {kind} {name!r}. Did you mean {spelling!r}?")
            raise OTKError(f"The table has both {name!r} and {spelling!r} as {kind}. Request both, or unify them.")
    return matches


def fold_name(name: str) -> str:
    """Remove differences of case (also the Turkish dotted and dotless i), compatibility form and spacing."""
    folded = unicodedata.normalize("NFKC", normalize_name(name)).upper().casefold().replace("i\u0307", "i")
    return unicodedata.normalize("NFKC", folded).translate(_PUNCTUATION)
