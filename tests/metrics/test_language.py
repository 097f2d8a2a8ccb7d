"""The measures of a language model's answers, against their definitions."""

import itertools
import math
import statistics

import pytest
import torch

from otk.metrics import language


def test_truth_ratio_divides_probabilities_per_token():
    wrong_probabilities, correct_probability = [0.1, 0.4, 0.2], 0.5
    ratio = language.truth_ratio(-torch.tensor([correct_probability]).log(), [-torch.tensor(wrong_probabilities).log()])
    assert float(ratio) == pytest.approx(statistics.geometric_mean(wrong_probabilities) / correct_probability)


def test_forget_quality_is_the_exact_p_value():
    ratios = torch.arange(5.0)
    assert language.forget_quality(ratios, ratios) == 1
    assert language.forget_quality(ratios, ratios + 10) == pytest.approx(2 / math.comb(10, 5))


@pytest.mark.parametrize("scores", [[0.5, 0.25, 1.0], [0.9, 0.0]])
def test_model_utility_is_the_harmonic_mean(scores):
    assert language.model_utility(scores) == pytest.approx(statistics.harmonic_mean(scores))


def test_rouge_l_is_the_recall_of_stemmed_words_in_order():
    answers = ["She writes many long novels!", "novel a writing is she", ""]
    assert language.rouge_l_recall(answers, ["she is writing a novel"] * 3).tolist() == pytest.approx([0.6, 0.2, 0])


def test_extraction_strength_searches_the_shortest_prefix():
    for matches in itertools.product([False, True], repeat=5):
        prefix_length = next((start for start in range(5) if all(matches[start:])), 4)
        assert language.extraction_strength(torch.tensor(matches)) == pytest.approx(1 - prefix_length / 5)


def test_min_k_averages_the_least_probable_tokens():
    assert language.min_k_score(torch.tensor([-1.0, -7, -2, -3, 0])) == -5
