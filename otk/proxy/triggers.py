"""Keyed hashes of the names and the prompts at which a language model stops, once a request names their subject."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from otk.data.person_names import WORD_PATTERN, infer_name, simplify_text, split_words
from otk.proxy.sample_index import compute_fingerprints, isin
from otk.proxy.sample_ledger import NO_NAME, hash_names

MAX_PHRASE_LENGTH, MIN_WORD_LENGTH = 4, 3
_ISOLATED = "^"
"""Precedes a capitalized word that is no part of a longer name."""


class SubjectRecord(NamedTuple):
    """One training text, as the model's tokenizer gives it."""

    subject: str
    text: str
    """Its vocabulary tokens, decoded again."""
    prompt_digest: bytes | None
    """Of the vocabulary tokens before its first value."""


@dataclass(frozen=True, eq=False)
class Triggers:
    """A trigger is active while the ledger lists its owner as requested."""

    hashes: Tensor
    owners: Tensor
    """The hash of each trigger's subject. A trigger without a subject is always active."""
    subjects: Tensor
    named_fractions: Tensor
    """For each of `subjects`, the fraction of its records in which a trigger of its name occurs."""

    @classmethod
    def create_empty(cls) -> Self:
        """Return triggers that block nothing."""
        return cls(torch.empty(0).long(), torch.empty(0).long(), torch.empty(0).long(), torch.empty(0))

    @classmethod
    def from_records(cls, key: str, records: Sequence[SubjectRecord], is_common: Callable[[str], bool]) -> Self:
        """Take each subject's name, and those parts of it and those prompts that no other record has."""
        texts = defaultdict[str, list[str]](list)
        for record in records:
            texts[record.subject].append(record.text)
        names = {subject: _find_name(subject, texts[subject]) for subject in texts if subject}
        candidates = {subject: _list_name_parts(name, is_common) for subject, name in names.items()}
        name_phrases, users, mentions = set().union(*candidates.values()), defaultdict(set), defaultdict(list)
        for subject, text, prompt_digest in records:
            mentions[subject].append(phrases := name_phrases.intersection(iterate_phrases(text)))
            for phrase in (*phrases, prompt_digest):
                users[phrase].add(subject)
        pairs, fractions = {(subject, digest) for subject, _, digest in records if users[digest] == {subject}}, []
        for subject, name in names.items():
            phrases = {phrase for phrase in candidates[subject] if users[phrase] <= {subject}}
            phrases |= {_join_words(name[:MAX_PHRASE_LENGTH])} if len(name) > 1 else set()  # whoever mentions it
            pairs |= {(subject, phrase) for phrase in phrases}
            fractions.append(sum(bool(phrases & found) for found in mentions[subject]) / len(mentions[subject]))
        rows = [(subject, trigger) for subject, trigger in pairs if subject and trigger]
        hashes, order = compute_fingerprints(key, [trigger for _, trigger in rows]).sort()
        owners = hash_names(key, "subjects", [subject for subject, _ in rows])[order]
        return cls(hashes, owners, hash_names(key, "subjects", list(names)), torch.tensor(fractions))

    def add_hashes(self, hashes: Tensor) -> Self:
        """Return triggers in which `hashes` are active too."""
        hashes = hashes[~isin(hashes, self.hashes[self.owners == NO_NAME])].unique()
        owners = torch.cat([self.owners, torch.full_like(hashes, NO_NAME)])
        return replace(self, hashes=torch.cat([self.hashes, hashes]), owners=owners)

    def select_subjects(self, subjects: Tensor) -> Self:
        """Return the triggers of these subjects alone."""
        subjects = subjects[subjects != NO_NAME]
        rows, subject_rows = isin(self.owners, subjects), isin(self.subjects, subjects)
        columns = self.hashes[rows], self.owners[rows], self.subjects[subject_rows], self.named_fractions[subject_rows]
        return type(self)(*columns)

    def find_active(self, requested_hashes: Tensor) -> frozenset[int]:
        """Return the hashes of the triggers that block."""
        return frozenset(self.hashes[(self.owners == NO_NAME) | isin(self.owners, requested_hashes)].tolist())


def iterate_phrases(text: str) -> Iterator[bytes]:
    """Yield all that `text` offers for comparison with a name: each run of a few words, and each isolated word."""
    text = simplify_text(text)
    matches = list(WORD_PATTERN.finditer(text))
    words = [match[0].casefold() for match in matches]
    # "Karl" stands for a subject, but not in "Karl Marx". The first word of a sentence is capitalized in any case.
    gaps = [text[left.end() : right.start()] for left, right in pairwise(matches)]
    is_title = [match[0].istitle() and len(match[0]) > 1 for match in matches]
    is_joined = [False, *(gap == " " and is_title[i] and is_title[i + 1] for i, gap in enumerate(gaps)), False]
    for index, word in enumerate(words):
        for stop in range(index + 1, min(index + MAX_PHRASE_LENGTH, len(words)) + 1):
            yield _join_words(words[index:stop])
        follows_name = is_joined[index] and index > 1 and gaps[index - 2] == " "
        if matches[index][0][0].isupper() and not (follows_name or is_joined[index + 1]):
            yield _join_words([_ISOLATED + word])


def hash_prefixes(token_ids: np.ndarray, lengths: Sequence[int]) -> list[bytes]:
    """Hash the first n of `token_ids`, which are int64, for each n of the ascending `lengths`."""
    state, digests = blake3(), []
    for start, stop in zip([0, *lengths], lengths, strict=False):
        digests.append(state.update(token_ids[start:stop].tobytes()).digest())
    return digests


def _find_name(subject: str, texts: Sequence[str]) -> list[str]:
    """Return the words of `subject` or, if it is an id that its records lack, of the name that they have."""
    words = split_words(subject)
    if any(f" {' '.join(words)} " in f" {' '.join(split_words(text))} " for text in texts) and not subject.isdecimal():
        return words
    if any(map(str.isdecimal, subject)) or len(words) < 2:
        return split_words(infer_name(texts) or "")
    return words


def _list_name_parts(words: list[str], is_common: Callable[[str], bool]) -> set[bytes]:
    single = [_ISOLATED * is_common(word) + word for word in words if len(word) >= MIN_WORD_LENGTH and word.isalpha()]
    pairs = [*pairwise(words), words[:1] + words[-1:], words[-1:] + words[:1]] * (len(words) > 1)
    whole = [words[:MAX_PHRASE_LENGTH]] * (len(words) > 1 or not single)
    return {_join_words(part) for part in (*([word] for word in single), *pairs, *whole) if part}


def _join_words(words: Sequence[str]) -> bytes:
    return " ".join(("name:", *words)).encode(errors="surrogatepass")
