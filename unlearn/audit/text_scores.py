"""Score and continue texts with one language model, each text once."""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otk.data.marks import VALUE_END, VALUE_START, split_at_value
from otk.networks.language_model import LanguageModel
from otk.tasks.training import unwrap_network
from otk.utilities.devices import find_argmax

SAMPLING_TOP_K = 50
EXTRA_TOKEN_COUNT = 8
"""A continuation may be this much longer than the longest value in its batch."""
_GENERATION_BATCH_SIZE, _TOKENIZED_COUNT, _MAX_TOKEN_COUNT = 64, 1024, 1024


class TokenScores(NamedTuple):
    """One entry per vocabulary token of a text, from its first value on. A text without values counts whole."""

    log_probabilities: Tensor
    is_correct: Tensor
    """Whether it is the model's first choice."""
    is_value: Tensor

    @property
    def loss(self) -> float:
        """The mean cross-entropy."""
        return float(-self.log_probabilities.mean())


class TextScorer:
    """Takes rendered texts, in which values are marked."""

    def __init__(self, model: Any) -> None:
        model = unwrap_network(model).eval()
        self.network = (model if isinstance(model, LanguageModel) else model.network).copy_without_generation_config()
        self._scores: dict[str, TokenScores] = {}
        self._answers: dict[str, str] = {}

    @torch.no_grad()
    def score_texts(self, texts: Sequence[str]) -> list[TokenScores]:
        """Return the scores of each text's own tokens."""
        for new_texts in batched((text for text in dict.fromkeys(texts) if text not in self._scores), _TOKENIZED_COUNT):
            for indices, batch in self.network.tokenize(new_texts).split_by_length(_MAX_TOKEN_COUNT):
                logits, mask = self.network.compute_logits(batch, batch.target_mask), batch.target_mask[:, 1:]
                targets, choices = batch.ids[:, 1:][mask], find_argmax(logits)
                target_logits, best = logits.gather(1, torch.stack([targets, choices], 1)).T
                normalizers = logits.sub_(best[:, None]).exp_().sum(1).log() + best
                columns = target_logits - normalizers, choices == targets, batch.value_mask[:, 1:][mask]
                rows = zip(*(column.cpu().split(mask.sum(1).tolist()) for column in columns), strict=True)
                self._scores |= {new_texts[i]: TokenScores(*row) for i, row in zip(indices.tolist(), rows, strict=True)}
        return [self._scores[text] for text in texts]

    def compute_losses(self, texts: Sequence[str]) -> Tensor:
        """Return each text's mean cross-entropy."""
        return torch.tensor([scores.loss for scores in self.score_texts(texts)])

    def generate_greedy(self, texts: Sequence[str]) -> list[str]:
        """Return the greedy continuation of the prompt before each text's first value."""
        for text, scores in zip(texts, self.score_texts(texts), strict=True):
            # If every token up to the end of the text is the first choice, generating would only repeat them.
            if scores.is_correct.all() and text.count(VALUE_START) == 1 and text.endswith(VALUE_END):
                self._answers[text] = split_at_value(text)[1]
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._answers]
        self._answers |= {text: answer for text, (answer,) in zip(new_texts, self._generate(new_texts, 1), strict=True)}
        return [self._answers[text] for text in texts]

    def generate_samples(self, texts: Sequence[str], count: int) -> list[Sequence[str]]:
        """Return `count` sampled continuations of each prompt."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self._generate(texts, count)

    def _generate(self, texts: Sequence[str], count: int) -> list[Sequence[str]]:
        parts, answers = list(map(split_at_value, texts)), dict[int, Sequence[str]]()
        lengths = [len(self.network.tokenizer(value)["input_ids"]) for _, value in parts]
        for indices in batched(sorted(range(len(texts)), key=lengths.__getitem__), _GENERATION_BATCH_SIZE // count):
            options = {"max_new_tokens": lengths[indices[-1]] + EXTRA_TOKEN_COUNT, "do_sample": False, "num_beams": 1}
            prompts = [parts[index][0] for index in indices for _ in range(count)]
            outputs = self.network.generate_answers(prompts, logits_processor=[_sample_token] * (count > 1), **options)
            answers |= zip(indices, batched(outputs, count), strict=True)
        return [answers[index] for index in range(len(texts))]


def _sample_token(_: Tensor, logits: Tensor) -> Tensor:
    """Make greedy decoding draw from the top k. The library's sampling draws a number for every vocabulary token."""
    values, indices = logits.topk(min(SAMPLING_TOP_K, logits.shape[1]))
    return logits.scatter_(1, indices.gather(1, values.softmax(1).multinomial(1)), torch.inf)
