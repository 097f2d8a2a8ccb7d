"""Linear detectors of the hidden states that predict an attribute's values."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCKING_PROBABILITY = 0.1
"""A hidden state is replaced if the erased attributes together are at least this probable."""
_WEIGHT_PENALTY, _ITERATION_COUNT, _ABSENT_BIAS = 1e-3, 60, -1e30


@dataclass(frozen=True, eq=False)
class Detectors:
    """A multinomial logistic regression. It has one direction per attribute, and nothing of any single text."""

    weight: Tensor
    bias: Tensor
    """One entry per class. Further entries stand for samples that were erased in an earlier file format."""
    replacement: Tensor
    """A mean of hidden states of plain text."""
    blocked_fractions: Tensor
    """At [i, j], the fraction of class i that erasing class j alone replaces."""

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, class_count: int, replacement: Tensor) -> Self:
        """Fit on standardized features, with equal weight for each class that has any."""
        counts = labels.bincount(minlength=class_count)
        mean, scale = features.mean(0), features.std(0, correction=0).clamp(min=1e-6)
        absent_bias = torch.where(counts > 0, 0, _ABSENT_BIAS)
        with torch.inference_mode(False), torch.enable_grad():
            inputs, targets = (features - mean) / scale, labels.clone()
            sample_weights = F.normalize(1 / counts[labels], 1, 0)
            weight, bias = (mean.new_zeros(*shape, class_count).requires_grad_() for shape in ([len(mean)], []))
            optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATION_COUNT, line_search_fn="strong_wolfe")

            def compute_loss() -> Tensor:
                optimizer.zero_grad()
                # With the classes first, a CPU computes the softmax several times faster.
                logits = torch.addmm((bias + absent_bias)[:, None], weight.T, inputs.T)
                loss = -(logits.log_softmax(0).gather(0, targets[None])[0] @ sample_weights)
                (loss := loss + _WEIGHT_PENALTY * weight.square().sum()).backward()
                return loss

            optimizer.step(compute_loss)
        weight = weight.detach() / scale[:, None]
        bias = bias.detach() + absent_bias - mean @ weight
        is_blocked = (torch.addmm(bias, features, weight).softmax(1) >= BLOCKING_PROBABILITY).float()
        totals = mean.new_zeros(class_count, class_count).index_add_(0, labels, is_blocked)
        return cls(weight, bias, replacement, totals / counts[:, None].clamp(min=1))

    @classmethod
    def create_empty(cls, class_count: int) -> Self:
        """Return detectors for a model without attributes."""
        return cls(
            torch.empty(0, class_count), torch.zeros(class_count), torch.empty(0), torch.zeros(2 * [class_count])
        )

    @property
    def fitted_mask(self) -> Tensor:
        """A mask of the classes that can be detected."""
        return (self.bias > _ABSENT_BIAS / 2) & bool(len(self.weight))
