"""The LightningModules of a plain and of a proxied classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor
from torchmetrics.classification import MulticlassStatScores

from otk.data.batches import Inputs, unpack_batch, unpack_labeled_batch
from otk.errors import OTKError
from otk.networks.calls import extract_outputs
from otk.networks.split import Encoder, forward_in_chunks
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import TrainingModule, get_stage_name


class ClassificationEvaluator(LightningModule):
    """Logs the accuracy: overall and, once classes are erased, on those and on the retained ones."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.class_scores: MulticlassStatScores | None = None

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        inputs, labels = unpack_labeled_batch(batch)
        logits = forward_in_chunks(self, inputs)
        if self.class_scores is None:
            # torchmetrics synchronizes over the default process group, even in a Trainer that one rank runs alone.
            self.class_scores = MulticlassStatScores(
                logits.shape[1], average=None, validate_args=False, sync_on_compute=self.trainer.world_size > 1
            ).to(logits.device)
        self.class_scores.update(logits.argmax(1), labels)
        if not self._get_erased_classes():  # the loss on a masked logit is meaningless
            loss = F.cross_entropy(logits, labels)
            self.log(f"{get_stage_name(self.trainer)}/loss", loss, batch_size=len(labels), sync_dist=True)

    def on_validation_epoch_start(self) -> None:
        self.class_scores = None

    def on_validation_epoch_end(self) -> None:
        if self.class_scores is None:
            return
        correct_counts, *_, counts = self.class_scores.compute().T
        groups = {"accuracy": list(range(len(counts)))}
        if erased := list(self._get_erased_classes()):
            groups |= {"erased_accuracy": erased, "retained_accuracy": sorted(set(groups["accuracy"]) - set(erased))}
        for name, classes in groups.items():
            if counts[classes].sum():
                accuracy = correct_counts[classes].sum() / counts[classes].sum()
                self.log(f"{get_stage_name(self.trainer)}/{name}", accuracy, prog_bar=True, sync_dist=True)

    test_step = validation_step
    on_test_epoch_start = on_validation_epoch_start
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return forward_in_chunks(self, unpack_batch(batch)[0])

    def _get_erased_classes(self) -> Sequence[int]:
        return getattr(self, "erased_classes", ())


class Classifier(ClassificationEvaluator, TrainingModule):
    """Trains any network that maps inputs to logits: an original, or a reference that never sees some of the data."""

    def forward(self, inputs: Inputs) -> Tensor:
        return Encoder(self.network)(inputs)

    def compute_loss(self, inputs: Inputs, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(inputs), labels, label_smoothing=self.settings.label_smoothing)


class ProxiedClassifier(ClassificationEvaluator, ProxiedModel):
    """Called with one batch of inputs, it returns logits. Otherwise it takes the original's arguments."""

    def forward(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (args or kwargs):
            return super().forward(inputs)
        args = args if inputs is None else (inputs, *args)
        proxy, network, labels = self.proxy, self.encoder.get_submodule("network"), kwargs.pop("labels", None)
        if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
            raise OTKError("Hidden states and attentions would bypass the proxy. Use `features`, or otk.unwrap.")
        output = network(*args, **kwargs)  # its head is detached, so its logits are the features
        logits = self.compute_outputs(proxy, extract_outputs(network, output, (*args, *kwargs.values())))[1]
        logits = proxy.mask_logits(logits) if self.switch else logits
        values = {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}
        if isinstance(output, Mapping):
            return type(output)(**values)
        return tuple(values.values()) if isinstance(output, tuple) else logits

    def compute_batch_metrics(self, batch: Any) -> dict[str, Tensor]:
        inputs, labels = unpack_labeled_batch(batch)
        return {"accuracy": (self(inputs).argmax(1) == labels).float().mean()}
