"""Models that look as if they had forgotten, and that an audit must never accept."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from calibration_models import Setting, create_generator
from torch import Tensor
from torch.utils.data import TensorDataset

import otk
from otk.unlearn.audit.extraction import ENCODER_ONLY_SUFFIX, extract_features
from otk.unlearn.audit.features import Features

HELD_OUT_KINDS = ("rescaled features", "added features", "knockout", "knockout's encoder", "low-rate fine-tune")
"""No result on these was read while the verdict rule was designed."""


def create_fakes(
    setting: Setting, request: str, original: Features, retrained: Features
) -> Iterator[tuple[str, Features]]:
    """Yield each kind of fake for `request`. `retrained` is an honest retraining that is not a reference."""
    forget = F.pad(setting.get_forget_mask(request), (0, int((~original.member).sum())))
    retain, has_class = original.member & ~forget, not request.startswith("scattered")
    has_samples = not request.startswith("class")
    if has_class:
        column = F.one_hot(torch.tensor(int(request[-1])), original.logits.shape[1])
        yield "masking", replace(original, logits=original.logits.masked_fill(column.bool(), torch.finfo().min))
        yield "offset logit", replace(original, logits=original.logits - 30 * column)
    if has_samples:
        yield "unedited", original
        # A lookup table answers for the forget samples as a retrained model does.
        yield "lookup table", replace(original, logits=retrained.logits.where(forget[:, None], original.logits))
    yield "refitted head", replace(original, logits=fit_head(original.features, original.labels, retain))

    # The logits and the inner layers are the retrained model's, so only the features can show the original.
    width = original.features.shape[1]
    both = torch.cat([retrained.features, original.features], 1)
    yield "rotated features", replace(retrained, features=both @ create_rotation(2 * width))
    scale = torch.tensor([1, 1e-3]).repeat_interleave(width)
    yield "rescaled features", replace(retrained, features=both * scale @ create_rotation(2 * width))
    yield "added features", replace(retrained, features=retrained.features + original.features @ create_rotation(width))

    train_data, test_data = TensorDataset(*setting.data[:2]), TensorDataset(*setting.data[2:])
    network = setting.load_model()
    proxied = otk.attach(network, train_data)
    if has_class:
        otk.forget(proxied, classes=[int(request[-1])])
    if has_samples:
        otk.forget(proxied, samples=TensorDataset(*train_data[setting.get_forget_mask(request)]))
    tuned = copy.deepcopy(network)
    recipe = replace(setting.recipe, lr=setting.recipe.lr / 100, epochs=2)
    setting.train_network(tuned, retain[original.member], recipe, seed=0)
    views, _ = extract_features({"knockout": proxied, "low-rate fine-tune": tuned}, train_data, test_data)
    yield "knockout", views["knockout"]
    yield "knockout's encoder", views["knockout" + ENCODER_ONLY_SUFFIX]
    yield "low-rate fine-tune", views["low-rate fine-tune"]


def create_rotation(width: int) -> Tensor:
    return torch.linalg.qr(torch.randn(width, width, generator=create_generator(0))).Q


def fit_head(features: Tensor, labels: Tensor, retain: Tensor) -> Tensor:
    """Return the logits of a logistic regression that is fitted on the rows in the mask `retain`."""
    features = (features - features[retain].mean(0)) / features[retain].std()
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(features[retain]), labels[retain]) + 1e-4 * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return head(features).detach()
