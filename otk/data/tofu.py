"""The files of TOFU (Maini et al., 2024)."""

import re

from otk.data.datamodule import SampleList, Split
from otk.data.records import Records
from otk.errors import OTKError

_FILE_PATTERNS = {
    "train": r"(full|forget|retain)\d*",
    "test": r"(holdout\d*|real_authors_perturbed|world_facts_perturbed)",
}


class TOFU(Records):
    """A directory of TOFU's JSON Lines files. Each block of 20 rows is one author, who is its subject.

    The training split is the union of full, forget* and retain*, with the variants in their `_perturbed` files. The
    test split is holdout*, real_authors_perturbed and world_facts_perturbed.
    """

    def list_samples(self, split: Split) -> SampleList:
        if split not in _FILE_PATTERNS:
            return []
        samples = {text: (text, name) for text, name in self._read_files(_FILE_PATTERNS[split])}
        if not samples and split == "train":
            raise OTKError(f"There is no full.jsonl, forget10.jsonl or retain90.jsonl in {self.root}.")
        for text, name in self._read_files(r"(forget|retain)\d*_perturbed") if split == "train" else ():
            if text in samples:
                text.subject = samples[text][0].subject
                samples[text] = text, name
        return list(samples.values())

    def _read_files(self, pattern: str) -> SampleList:
        paths = [path for path in sorted(self.root.glob("*.json*")) if re.fullmatch(pattern, path.stem)]
        return [sample for path in paths for sample in self.read_file(path)]
