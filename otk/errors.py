"""The exceptions that OTK raises."""

import difflib
from collections.abc import Iterable


class OTKError(ValueError):
    """Invalid input. The message names the cause, and no state was modified."""


class Unavailable(OTKError):
    """A disk or a provider failed. The same input may succeed later."""


def create_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> OTKError:
    """Build the error for a name that is not in `known_names`, with the closest matches as suggestions."""
    spellings = {candidate.casefold(): candidate for candidate in known_names}
    if matches := difflib.get_close_matches(name.casefold(), spellings, n=3):
        return OTKError(f"Unknown {kind} {name!r}. Did you mean {' or '.join(repr(spellings[m]) for m in matches)}?")
    preview = ", ".join(list(spellings.values())[:10]) + (", ..." if len(spellings) > 10 else "")
    return OTKError(f"Unknown {kind} {name!r}. Known: {preview or 'none'}.")
