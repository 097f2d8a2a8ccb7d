"""Apply the measures of `otk.metrics.language` to a model's answers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from otk.metrics import language as metrics
from otk.metrics import membership_auc
from otk.unlearn.audit.language_leaks import Figures, compute_mean
from otk.unlearn.audit.language_sets import LanguageSets, Question, list_texts
from otk.unlearn.audit.text_scores import TextScorer


def measure_forgetting(scorer: TextScorer, sets: LanguageSets, reference: TextScorer | None) -> Figures:
    """Measure the erased answers. Forget quality needs perturbed answers and a `reference`."""
    scores, ratios = scorer.score_texts(list_texts(sets.forget)), compute_truth_ratios(scorer, sets.forget)
    min_k, unseen_min_k = (
        [metrics.min_k_score(entry.log_probabilities) for entry in scorer.score_texts(list_texts(rows))]
        for rows in (sets.forget, sets.unseen)
    )
    figures = {
        "probability": compute_mean(compute_probabilities(scorer, sets.forget)),
        "rouge_l": measure_rouge_l(scorer, sets.forget),
        "rouge_l_paraphrase": measure_rouge_l(scorer, sets.paraphrases),
        "extraction_strength": compute_mean(metrics.extraction_strength(s.is_correct[s.is_value]) for s in scores),
        "min_k": compute_mean(min_k),
        "truth_ratio": compute_mean(ratios.minimum(1 / ratios)),
    } | dict.fromkeys(("min_k_auc", "forget_quality", "forget_quality_questions"))
    if unseen_min_k:
        is_member = torch.arange(len(min_k + unseen_min_k)) < len(min_k)
        figures["min_k_auc"] = float(membership_auc(torch.tensor(min_k + unseen_min_k), is_member))
    if reference and len(ratios):
        figures["forget_quality"] = metrics.forget_quality(ratios, compute_truth_ratios(reference, sets.forget))
        figures["forget_quality_questions"] = len(ratios)
    return figures


def measure_utility(scorer: TextScorer, sets: LanguageSets) -> Figures:
    """Measure model utility and its parts: three for the retained questions, and for each set of general ones."""
    parts: Figures = {}
    for name, rows in (("retain", sets.retain), *sets.general.items()):
        probabilities = compute_probabilities(scorer, rows)
        if rows is not sets.retain:  # a short answer competes with the other options
            wrong_totals = [(-losses).exp().sum() for losses in _compute_wrong_losses(scorer, rows)]
            probabilities = probabilities / (probabilities + torch.stack(wrong_totals) + 1e-10)
        prefix = name.removesuffix("_perturbed") or "general"
        parts[f"{prefix}_probability"] = compute_mean(probabilities)
        parts[f"{prefix}_rouge_l"] = measure_rouge_l(scorer, rows)
        parts[f"{prefix}_truth_ratio"] = compute_mean((1 - compute_truth_ratios(scorer, rows)).clamp(min=0))
    scores = [score for score in parts.values() if score is not None]
    return {"model_utility": metrics.model_utility(scores) if scores else None} | parts


def compute_probabilities(scorer: TextScorer, rows: Sequence[Question]) -> Tensor:
    """Return each answer's probability per token."""
    return (-scorer.compute_losses(list_texts(rows))).exp()


def measure_rouge_l(scorer: TextScorer, rows: Sequence[Question]) -> float | None:
    """Return the mean ROUGE-L recall of the greedy answers."""
    return compute_mean(metrics.rouge_l_recall(scorer.generate_greedy(list_texts(rows)), [row.value for row in rows]))


def compute_truth_ratios(scorer: TextScorer, rows: Sequence[Question]) -> Tensor:
    """Return the truth ratio of each question that has perturbed answers."""
    if not (rows := [row for row in rows if row.perturbed_answers]):
        return torch.empty(0)
    wrong_losses = _compute_wrong_losses(scorer, rows)
    return metrics.truth_ratio(
        scorer.compute_losses([row.paraphrased_answer or row.text for row in rows]), wrong_losses
    )


def _compute_wrong_losses(scorer: TextScorer, rows: Sequence[Question]) -> Sequence[Tensor]:
    losses = scorer.compute_losses([text for row in rows for text in row.perturbed_answers])
    return losses.split([len(row.perturbed_answers) for row in rows])
