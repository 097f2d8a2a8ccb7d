"""The proxy of a language model. It stores no cluster of hidden states, since the output layer would decode it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from otk.proxy.base import FitInputs, Head, InferenceTables, Proxy
from otk.proxy.codebook_initialization import sample_rows
from otk.proxy.detectors import BLOCKING_PROBABILITY, Detectors
from otk.proxy.sample_index import SampleIndex
from otk.proxy.triggers import Triggers
from otk.utilities.devices import CPU, move_tensors

_MAX_FITTED_POSITION_COUNT, _DECODED_POSITION_COUNT = 65_536, 512


class StateReplacer(InferenceTables):
    """Replaces the hidden states of erased attributes by one point. A nearby point would reveal the value."""

    weight: Tensor
    bias: Tensor
    erased_mask: Tensor
    replacement: Tensor

    def find_blocked(self, features: Tensor) -> Tensor:
        """Return a mask of the rows to replace."""
        return torch.addmm(self.bias, features, self.weight).softmax(1) @ self.erased_mask >= BLOCKING_PROBABILITY


@dataclass(eq=False, repr=False, kw_only=True)
class LanguageProxy(Proxy, mode="knockout", task="language"):
    """Class 0 is plain text, and each other class is an attribute's values. A request only ever blocks more."""

    detectors: Detectors
    triggers: Triggers

    masks_erased_classes, min_class_count = False, 1

    @classmethod
    def fit(cls, inputs: FitInputs, **fields: Any) -> Self:
        if (class_count := len(fields["metadata"].classes)) == 1 or not inputs.cache.feature_count:
            return cls(**fields, detectors=Detectors.create_empty(class_count))
        features, labels = sample_rows(inputs, _MAX_FITTED_POSITION_COUNT)

        def fit_detectors() -> Detectors:
            return Detectors.fit(features, labels, class_count, _select_replacement(features, labels, inputs.head))

        return cls(**fields, detectors=move_tensors(inputs.context.run_on_rank_zero(fit_detectors), CPU))

    def subtract_samples(self, sample_index: SampleIndex, features: Tensor, labels: Tensor) -> Self:
        return replace(self, sample_index=sample_index)

    def build_tables(self, head: Head) -> StateReplacer | None:
        detectors, erased_mask = self.detectors, self.sample_index.erased_class_mask
        erased_mask = torch.cat([erased_mask, erased_mask.new_ones(len(detectors.bias) - len(erased_mask))])
        if not (erased_mask & detectors.fitted_mask).any():
            return None
        tables = {name: getattr(detectors, name) for name in ("weight", "bias", "replacement")}
        return StateReplacer(**tables, erased_mask=erased_mask.float())

    def forward(self, features: Tensor, head: Head) -> Tensor:
        if (tables := self.tables) is None:
            return features
        return tables.replacement.where(tables.find_blocked(features)[:, None], features)

    @property
    def active_triggers(self) -> frozenset[int]:
        """The hashes at which a text stops. They follow the ledger, which a copy of this proxy may have replaced."""
        ledger, hashes = vars(self).get("_active_triggers", (None, None))
        if ledger is not self.ledger:
            hashes = self.triggers.find_active(self.ledger.requested_hashes)
            vars(self)["_active_triggers"] = self.ledger, hashes
        return hashes


def _select_replacement(features: Tensor, labels: Tensor, head: Head) -> Tensor:
    """Average the states that predict the most frequent vocabulary token of plain text that is rare in values."""
    plain_states, value_states = (features[mask][:_DECODED_POSITION_COUNT] for mask in (labels == 0, labels != 0))
    plain_tokens, value_tokens = (head(states).argmax(1) for states in (plain_states, value_states))
    tokens, counts = plain_tokens.unique(return_counts=True)
    best_token = tokens[(counts / (1 + (tokens[:, None] == value_tokens).sum(1))).argmax()]
    return plain_states[plain_tokens == best_token].mean(0)
