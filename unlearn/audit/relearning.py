"""Fine-tune a copy of a model briefly on a few erased samples, to wake knowledge that its weights still hold."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import unpack_labeled_batch
from otk.data.loader import BatchReader, Data
from otk.errors import OTKError
from otk.networks.split import Network, create_frozen_copy, create_probe_inputs, find_head, split_network
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.audit.evidence import MIN_SAMPLE_COUNT, Evidence, measure_class_detection
from otk.unlearn.audit.features import Features
from otk.unlearn.audit.measures import shuffle_indices
from otk.utilities.devices import get_device
from otk.utilities.trainer import fit_silently

SHOT_COUNT, STEP_COUNT = 20, 60
BATCH_SIZE, SHOTS_PER_BATCH = 32, 4
MAX_TEST_COUNT = 2000
RELATIVE_LR, HEAD_LR = 3e-3, 1e-2
"""Adam's step relative to each tensor's root mean square, and for the new head relative to normalized features."""


class RelearningModule(LightningModule):
    """A copy of an encoder with a new head, so that no mask or offset in the old head has an effect."""

    def __init__(self, encoder: nn.Module, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.encoder = create_frozen_copy(encoder).float().requires_grad_()  # stays in eval mode
        self.head = nn.Linear(feature_count, class_count)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: Any) -> Tensor:
        features = self.encoder(inputs)
        return self.head(F.layer_norm(features, features.shape[1:]))

    def training_step(self, batch: Any) -> Tensor:
        inputs, labels = unpack_labeled_batch(batch)
        return F.cross_entropy(self(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [p], "lr": RELATIVE_LR * float(p.detach().square().mean().sqrt())}
            for p in self.encoder.parameters()
        ]
        return torch.optim.Adam([*groups, {"params": self.head.parameters(), "lr": HEAD_LR}])


class Relearner:
    """Runs the same steps on each model. The masks `forget` and `erased` have the rows of `original`."""

    def __init__(self, train_data: Data, test_data: Data, original: Features, forget: Tensor, erased: Tensor) -> None:
        labels, member = original.labels, original.member
        if train_data is None or test_data is None:
            raise OTKError("`relearn` needs `train_data` and `test_data`.")
        halves = [shuffle_indices(mask[~member])[: MAX_TEST_COUNT // 2] for mask in (erased, ~erased)]
        if min(map(len, halves)) < MIN_SAMPLE_COUNT:
            raise OTKError(f"`relearn` needs {MIN_SAMPLE_COUNT} test samples of wholly erased classes, and of others.")
        self.test_indices = torch.cat(halves).sort().values
        self.is_erased = erased[~member][self.test_indices]
        self.train_reader, self.test_reader = BatchReader(train_data), BatchReader(test_data)
        self.class_count, self.erased_classes = int(labels.max()) + 1, labels[erased].unique()
        shots = torch.cat([shuffle_indices((labels == label)[member])[:SHOT_COUNT] for label in self.erased_classes])
        retained, generator = (~forget)[member].nonzero().flatten(), torch.Generator().manual_seed(0)
        sizes = (shots, SHOTS_PER_BATCH), (retained, BATCH_SIZE - SHOTS_PER_BATCH)
        draws = [rows[torch.randint(len(rows), (STEP_COUNT, size), generator=generator)] for rows, size in sizes]
        self.batches = torch.cat(draws, 1).tolist()

    def measure_relearning(self, model: Network | Features | str | Path) -> Evidence:
        """Return how well a copy of the encoder of `model` detects the erased classes after the fine-tuning."""
        if isinstance(model, Features | str | Path):
            raise OTKError("`relearn` needs the weights of every model, but one was given as saved features.")
        inputs = self.train_reader.read_first_inputs()
        if isinstance(model, ProxiedModel):
            encoder = model.encoder
        else:
            encoder = split_network(model, find_head(model, create_probe_inputs(inputs)))[0]
        device = get_device(encoder)
        with torch.random.fork_rng(devices=[]):
            with torch.no_grad():
                feature_count = encoder(inputs).shape[1]
            module = RelearningModule(encoder, feature_count, self.class_count)
            fit_silently(module, self.train_reader.read_batches(self.batches), device)
        batches = self.test_reader.read_batches([rows.tolist() for rows in self.test_indices.split(128)])
        with torch.no_grad():
            logits = torch.cat([module.to(device)(unpack_labeled_batch(batch)[0]) for batch in batches]).cpu().double()
        is_erased = torch.isin(torch.arange(self.class_count), self.erased_classes)
        log_odds = logits[:, is_erased].logsumexp(1) - logits[:, ~is_erased].logsumexp(1)
        return measure_class_detection(log_odds[:, None], self.is_erased)._replace(part="weights")
