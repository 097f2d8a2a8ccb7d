"""Select the codebook tokens that represent the erased data. The result depends on the statistics alone."""

from dataclasses import replace

import torch
from torch import Tensor

from otk.proxy.statistics import MIN_GROUP_COUNT
from otk.proxy.tokens import RetiringProxy, TokenProxy

DOMINANT_FRACTION = 0.35
"""A causal token is retired when it has lost this fraction of its soft count."""
DEPLETED_FRACTION = 0.9
"""Any token is retired when it has lost this fraction."""


def mark_causal_tokens[P: TokenProxy](proxy: P) -> P:
    """Return `proxy` with the `causal_mask` that its statistics imply."""
    return replace(proxy, causal_mask=_compute_causal_mask(proxy))


def _compute_causal_mask(proxy: TokenProxy) -> Tensor:
    statistics, index = proxy.statistics, proxy.sample_index
    retained = statistics.sum_by_token(statistics.counts)
    sample_counts = index.initial_counts.sum() - len(index), len(index)
    return is_causal(statistics.initial_token_counts - retained, retained, *sample_counts, proxy.settings.delta)


def retire_tokens[P: RetiringProxy](proxy: P) -> P:
    """Mark the causal tokens, and retire the tokens and cells that the erased data dominated."""
    statistics, index = proxy.statistics, proxy.sample_index

    def is_dominated(erased: Tensor, retained: Tensor, erased_count: Tensor, retained_count: Tensor) -> Tensor:
        # When most of the data is erased, no token is far above the average, but depleted ones must still be retired.
        fraction = erased / (erased + retained)
        causal_mask = is_causal(erased, retained, erased_count, retained_count, proxy.settings.delta)
        return (fraction > DOMINANT_FRACTION) & causal_mask | (fraction > DEPLETED_FRACTION)

    # Classes and groups are evaluated separately, so that erasing many classes cannot restore a group's tokens.
    retained = statistics.sum_by_token(statistics.initial_counts)
    erased_count = index.initial_counts[index.erased_class_mask].sum()
    sample_counts = erased_count, index.initial_counts.sum() - erased_count
    retired_mask = is_dominated(statistics.initial_token_counts - retained, retained, *sample_counts)
    erased, labels = statistics.initial_counts - statistics.counts, statistics.classes
    sample_counts = (index.initial_counts - index.counts)[labels], index.counts[labels]
    group_mask = is_dominated(erased, statistics.counts, *sample_counts) & (erased > MIN_GROUP_COUNT)
    # A cell of one or two samples is retired only if it is depleted, and its class has lost a larger group.
    is_depleted = (erased > DEPLETED_FRACTION * statistics.initial_counts) & (erased > 0.1)
    cell_mask = group_mask | (is_depleted & torch.isin(labels, labels[group_mask]))
    cells = statistics.cells[cell_mask]
    return replace(proxy, causal_mask=_compute_causal_mask(proxy), retired_mask=retired_mask, retired_cells=cells)


def is_causal(
    erased: Tensor, retained: Tensor, erased_count: Tensor, retained_count: Tensor | int, delta: float
) -> Tensor:
    """Evaluate P_f / P_r > δ, from the soft counts and the numbers of samples behind them."""
    return (erased * retained_count > delta * retained * erased_count) & (erased > 1e-6)
