"""The proxy is inserted before a language model's output layer. Each position of a text is one row of features."""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import unpack_batch
from otk.data.feature_cache import EncodedBatch
from otk.data.identities import SampleScanner
from otk.data.loader import BatchReader, Data
from otk.data.marks import remove_marks
from otk.data.records import PLAIN_CLASS, VALUE_CLASS, convert_records, read_records
from otk.data.spellings import normalize_name
from otk.errors import OTKError, create_unknown_name_error
from otk.networks.language_model import LanguageModel, TokenizedBatch
from otk.networks.spec import NetworkSpec
from otk.networks.split import create_frozen_copy, create_trainable_copy
from otk.proxy import Proxy
from otk.proxy.triggers import SubjectRecord, Triggers, hash_prefixes
from otk.tasks.base import Scorer, Task
from otk.tasks.blocking import BlockingLanguageModel
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.request_samples import ForgetSet
from otk.tasks.training import TrainingModule, unwrap_network
from otk.utilities.devices import find_argmax

BACKGROUND_FRACTION = 0.5
"""The length of the random text that attach reads, relative to the user's."""
MAX_UNANCHORED_PARAMETER_COUNT = 10_000_000
"""A larger model is taken to be pretrained, so that a purge from random weights would destroy it."""
_BACKGROUND_TEXT_LENGTH, _CHARACTERS_PER_TOKEN, _MAX_SCORED_TOKEN_COUNT = 12, 4, 2048


class LanguageTrainingModule(TrainingModule):
    """Fine-tunes a `LanguageModel` on texts with marked values."""

    def compute_loss(self, inputs: Any, labels: Tensor) -> Tensor:
        return self.network.compute_loss(inputs)


class ProxiedLanguageModel(ProxiedModel):
    """Call it, or its `generate`, as you would the transformers model, which is `network.model`."""

    encoder: Any

    def __init__(self, encoder: Any, head: nn.Module, proxy: Proxy, sibling: Self | None = None) -> None:
        super().__init__(encoder, head, proxy, sibling)
        self.tokenizer = encoder.tokenizer
        self._insert_hooks()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the transformers model's own `generate`. Each step reflects the requests served so far."""
        return self.network.generate(*args, **kwargs)

    def save_pretrained(self, directory: str | Path) -> None:
        """Write the plain model and its tokenizer, once no request awaits a purge."""
        self.require_purged()
        self.encoder.save_pretrained(directory)

    @property
    def config(self) -> Any:
        return self.network.model.config

    @property
    def generation_config(self) -> Any:
        """That of the transformers model."""
        return self.network.model.generation_config

    def features(self, inputs: Any) -> Tensor:
        """Return the output layer's input at each position of these texts but the last, padded on the right."""
        texts = self.network.tokenize(inputs)
        states = self._route_states(self.head, (self.encoder.compute_hidden_states(texts),))
        return states * ~self.network.find_blocked(texts.ids, texts.attention_mask)[:, :-1, None].to(states.device)

    def compute_batch_metrics(self, batch: Any) -> dict[str, Tensor]:
        texts: Any = unpack_batch(batch)[0]
        return {"loss": self.network.compute_loss(texts)}

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return the logits of the next vocabulary token at each position, padded on the right."""
        texts: Any = unpack_batch(batch)[0]
        tokenized = self.network.tokenize(texts)
        return self(tokenized.ids, attention_mask=tokenized.attention_mask).logits

    def replace_parts(self, other: Self) -> None:
        """The hooks of `other` read its proxy, so this model builds its own."""
        super().replace_parts(other)
        self._insert_hooks()

    def _insert_hooks(self) -> None:
        self.network = BlockingLanguageModel(_copy_sharing_weights(self.encoder.model), self.tokenizer, self._get_proxy)
        self.network.model.register_forward_hook(self._refuse_hidden_states)
        self.network.output_layer.register_forward_pre_hook(self._route_states)  # unlike a lambda, it follows a copy

    def _get_proxy(self) -> Proxy:
        return self.proxy

    def _refuse_hidden_states(self, _: nn.Module, __: Any, output: Any) -> None:
        """They precede the proxy, so the output layer alone would decode the erased values from them."""
        if isinstance(output, Mapping):
            has_states = "hidden_states" in output
        else:
            has_states = any(
                isinstance(part, tuple) and getattr(part[0], "ndim", 0) == 3 for part in output if part is not None
            )
        if has_states and (self.proxy.tables is not None or self.proxy.active_triggers):
            raise OTKError("`output_hidden_states` would bypass the erasure. Use `features` for the last hidden state.")

    def _route_states(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        (states,) = arguments
        return self.apply_proxy(self.proxy, states.flatten(0, -2)).to(states.dtype).view_as(states)


class LanguageModeling(Task):
    """The classes are the attributes of the marked values, after class 0 for all other text."""

    name, network_type, row_name, takes_text = "language", LanguageModel, "position", True
    recalls_samples = True
    training_module_type, proxied_model_type = LanguageTrainingModule, ProxiedLanguageModel

    def split_network(self, net: Any, layers: Sequence[int] | None) -> tuple[nn.Module, nn.Module]:
        encoder: Any = create_frozen_copy(unwrap_network(net))
        return encoder, _copy_sharing_weights(encoder.output_layer)

    def join_network(self, model: ProxiedModel) -> nn.Module:
        network = create_trainable_copy(model.encoder)
        if not any(weight.requires_grad for weight in network.parameters()):  # PEFT loads an adapter frozen
            for name, weight in network.named_parameters():
                weight.requires_grad_("lora_" in name)
        return network

    def prepare_data(self, data: Data, classes: Sequence[str] | None = None) -> Data:
        return convert_records(data, classes)

    def create_background_data(self, encoder: Any, data: Data) -> Sequence[Data]:
        """Random vocabulary tokens. Low ids, which tokenizers give to frequent words, are drawn more often."""
        length = sum(len(text) for texts, _ in BatchReader(data) for text in texts) / _CHARACTERS_PER_TOKEN
        rng, ids = random.Random(0), range(len(encoder.tokenizer))
        cumulative_weights = (1 / (torch.arange(len(ids)) + len(ids) / 100)).cumsum(0).tolist()
        rows = [
            rng.choices(ids, cum_weights=cumulative_weights, k=_BACKGROUND_TEXT_LENGTH)
            for _ in range(1 + int(BACKGROUND_FRACTION * length / _BACKGROUND_TEXT_LENGTH))
        ]
        texts = encoder.tokenizer.batch_decode(rows, skip_special_tokens=True)
        return [[remove_marks(text).replace("\ufffd", "").replace("\x1e", "") for text in texts]]

    def index_subjects(self, encoder: Any, scanner: SampleScanner, key: str) -> dict[str, Any]:
        tokenizer, rows = encoder.tokenizer, []
        for inputs, _, _ in scanner:
            for ids, attention_mask, value_mask in zip(*(part.cpu() for part in encoder.tokenize(inputs)), strict=True):
                digests = hash_prefixes(ids.numpy(), value_mask.nonzero()[:1, 0].tolist())
                rows.append((tokenizer.decode(ids[attention_mask].tolist()), next(iter(digests), None)))

        @cache
        def is_common(word: str) -> bool:
            spellings = tokenizer([f" {word}", f" {word.title()}"], add_special_tokens=False)["input_ids"]
            return any(len(ids) == 1 for ids in spellings)

        records = [SubjectRecord(name, *row) for name, row in zip(scanner.get_names("subjects"), rows, strict=False)]
        return {"triggers": Triggers.from_records(key, records, is_common)}

    def retain_subjects(self, previous: Any, subjects: Tensor) -> dict[str, Any]:
        return {"triggers": previous.triggers.select_subjects(subjects)}

    def create_purge_module(self, network: nn.Module, loss: Any) -> LightningModule:
        return LanguageTrainingModule(network)

    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        return _compute_token_accuracies

    def resolve_initial(self, network: Any, initial: Any, spec: NetworkSpec | None) -> Any:
        """A name or a directory is loaded. The default is the hub model that `network` was loaded from."""
        parameters, name = list(network.parameters()), getattr(network.model, "name_or_path", "")
        trainable_count = sum(weight.numel() for weight in parameters if weight.requires_grad)
        is_adapter = 10 * trainable_count < sum(weight.numel() for weight in parameters)
        if initial is None and not is_adapter and (spec is None or spec.pretrained):
            initial = name if name and not Path(name).exists() else None
            if initial is None and trainable_count > MAX_UNANCHORED_PARAMETER_COUNT:
                raise OTKError("Pass the published model that was fine-tuned as `initial`: its hub name or directory.")
        if isinstance(initial, str | Path) and not Path(initial).is_file():
            return NetworkSpec(f"lm/{initial}", pretrained=True, classes=[PLAIN_CLASS]).build()[0]
        return initial

    def resolve_class_names(self, names: list[str]) -> list[str]:
        if names == ["0", "1"]:
            return [PLAIN_CLASS, VALUE_CLASS]
        if names[0] != PLAIN_CLASS:
            raise OTKError(f"A language model's first class must be {PLAIN_CLASS!r}, not {names[0]!r}.")
        return names

    def require_erasable(self, classes: Sequence[int]) -> None:
        if 0 in classes:
            raise OTKError(f"The class {PLAIN_CLASS!r} stands for all text outside values, and cannot be erased.")

    def encode_batch(self, encoder: Any, inputs: Any, batch: EncodedBatch, is_request: bool) -> EncodedBatch:
        """A request names the values of its texts, and of a text without any the last position."""
        parts = []
        for indices, texts in encoder.tokenize(inputs).split_by_length():
            states, mask = encoder.compute_hidden_states(texts), texts.target_mask[:, 1:].clone()
            if is_request:
                is_last = texts.attention_mask.cumsum(1) == texts.attention_mask.sum(1, keepdim=True)
                mask = texts.value_mask.where(texts.value_mask.any(1, keepdim=True), is_last & texts.attention_mask)[
                    :, 1:
                ]
            else:  # within a prompt a model often predicts the value early, which must not count as plain text
                prompt_mask = texts.attention_mask[:, 1:] & ~mask
                logits = map(encoder.output_layer, states[prompt_mask].split(encoder.count_logit_rows()))
                mask[prompt_mask] = torch.cat(list(map(find_argmax, logits))) == texts.ids[:, 1:][prompt_mask]
            parts.append((*_list_positions(texts, mask, batch.labels[indices]), states[mask]))
        digests, labels, features = zip(*parts, strict=True)
        return EncodedBatch([digest for part in digests for digest in part], torch.cat(labels), torch.cat(features))

    def list_rows(self, encoder: Any, inputs: Any, batch: EncodedBatch, is_request: bool) -> EncodedBatch:
        texts = encoder.tokenize(inputs)
        digests, labels = _list_positions(texts, texts.target_mask[:, 1:], batch.labels)
        return EncodedBatch(digests, labels, torch.zeros(len(labels), 1))

    def read_samples(self, spec: NetworkSpec, forget_set: ForgetSet, is_request: bool) -> list[Any]:
        """Each of the requested attributes must occur in at least one row."""
        attributes, classes, manifest = forget_set.attributes, spec.classes or [], forget_set.manifest
        for name in set(attributes) - set(classes):
            raise create_unknown_name_error("attribute", name, classes)
        rows = [row for path in forget_set.samples for row in read_records(path, (), attributes, classes)]
        rows += read_records(manifest, forget_set.subjects, attributes, classes) if manifest else []
        for name in sorted(set(map(normalize_name, attributes)) - {normalize_name(name) for _, name in rows}):
            raise OTKError(f"None of the requested rows has the attribute {name!r}. Remove it from --attributes.")
        return [text for text, _ in rows]


def _list_positions(texts: TokenizedBatch, mask: Tensor, labels: Tensor) -> tuple[list[bytes], Tensor]:
    """Return the digests and labels of the positions in `mask`. A digest covers the text up to the predicted token."""
    mask, digests = mask.cpu(), []
    for ids, row_mask in zip(texts.ids.cpu().numpy(), mask, strict=True):
        digests += hash_prefixes(ids, (row_mask.nonzero().flatten() + 2).tolist())
    return digests, (labels[:, None] * texts.value_mask.cpu()[:, 1:])[mask]


def _compute_token_accuracies(network: Any, batch: Any) -> Tensor:
    """Return for each text the fraction of its target tokens that are the model's first choice."""
    tokenized = network.tokenize(unpack_batch(batch)[0])
    accuracies = torch.zeros(len(tokenized.ids))
    for indices, texts in tokenized.split_by_length(_MAX_SCORED_TOKEN_COUNT):
        logits, mask = network.compute_logits(texts, texts.target_mask), texts.target_mask[:, 1:]
        is_correct = (find_argmax(logits) == texts.ids[:, 1:][mask]) & logits.sum(1).isfinite()
        accuracies[indices] = (mask.masked_scatter(mask, is_correct).sum(1) / mask.sum(1).clamp(min=1)).cpu()
    return accuracies


def _copy_sharing_weights(module: nn.Module) -> Any:
    """Copy a module but not its parameters, so that the copy can have its own hooks."""
    return copy.deepcopy(module, {id(parameter): parameter for parameter in module.parameters()})
