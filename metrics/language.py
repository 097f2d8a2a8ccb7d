"""The measures of language model unlearning, as the benchmarks TOFU and open-unlearning define them.

A loss is the mean cross-entropy per token of one answer.
"""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Sequence

import torch
from scipy.stats import ks_2samp
from torch import Tensor
from torchmetrics.functional.text import rouge_score


def truth_ratio(correct_losses: Tensor, wrong_losses: Sequence[Tensor]) -> Tensor:
    """Divide the geometric mean of each question's wrong answers' probabilities by that of its correct answer.

    >>> truth_ratio(torch.tensor([1.0]), [torch.tensor([0.5, 1.5])])
    tensor([1.], dtype=torch.float64)
    """
    return (correct_losses.double() - torch.stack([losses.double().mean() for losses in wrong_losses])).exp()


def forget_quality(ratios: Tensor, reference_ratios: Tensor) -> float:
    """Return the p-value of a two-sample Kolmogorov-Smirnov test between two models' truth ratios."""
    return float(ks_2samp(ratios.cpu().numpy(), reference_ratios.cpu().numpy()).pvalue)


def model_utility(scores: Sequence[float]) -> float:
    """Return the harmonic mean of probabilities, ROUGE-L recalls and truth ratio scores."""
    return float(1 / (1 / torch.tensor(scores, dtype=torch.float64)).mean())


def rouge_l_recall(answers: Sequence[str], expected_answers: Sequence[str]) -> Tensor:
    """Return for each answer its longest common subsequence of stemmed words, as a fraction of the expected ones."""
    pairs = zip(answers, expected_answers, strict=True)
    scores = (rouge_score(answer, expected, use_stemmer=True, rouge_keys="rougeL") for answer, expected in pairs)
    return torch.tensor([float(score["rougeL_recall"]) for score in scores])


def extraction_strength(is_correct: Tensor) -> float:
    """Return the fraction of an answer's tokens that greedy decoding completes, from the shortest prefix that suffices.

    As in open-unlearning, the last token always counts.

    >>> extraction_strength(torch.tensor([True, False, True, True]))
    0.5
    """
    return max(1, int(is_correct.flip(0).long().cumprod(0).sum())) / len(is_correct)


def min_k_score(log_probabilities: Tensor, fraction: float = 0.4) -> float:
    """Return Min-K% (Shi et al., 2024): the mean log-probability of the least probable tokens of one answer."""
    return float(log_probabilities.sort().values[: max(1, int(fraction * len(log_probabilities)))].mean())
