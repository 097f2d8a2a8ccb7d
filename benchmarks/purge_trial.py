"""One request on one setting of calibration_models.py: run a purge or a baseline, and attack the result."""

import copy
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from calibration_models import DEVICE, REFERENCE_COUNT, Setting, augment_images, create_generator
from lightning.pytorch.callbacks import LambdaCallback
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

import otk
from otk import metrics
from otk.data.splits import Splits
from otk.tasks import Classification
from otk.unlearn.purge.check import check_accuracy, check_removal, measure_outcomes
from otk.unlearn.purge.data import PurgeData
from otk.utilities.distributed import DistributedContext

HARDEST_FRACTION = 0.3
RELEARNING_SHOT_COUNT, RELEARNING_STEP_COUNT = 20, 60
VALIDATION_COUNT = 2000
"""This many test samples serve the purge's own check. They are among those on which accuracy is reported."""


class AugmentedData(Dataset):
    """Crops and flips, batch by batch."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        inputs = augment_images(self.inputs[indices]) if self.inputs.ndim == 4 else self.inputs[indices]
        return list(zip(inputs, self.labels[indices], strict=True))


@dataclass
class Trial:
    setting: Setting
    request: str

    def __post_init__(self) -> None:
        self.inputs, self.labels, self.test_inputs, self.test_labels = self.setting.data
        self.forget_mask = self.setting.get_forget_mask(self.request)
        self.classes = [int(self.request[-1])] if self.request.startswith("mixed") else []
        self.scattered_mask = self.forget_mask & ~torch.isin(self.labels, torch.tensor(self.classes))
        self.retained_test_mask = ~torch.isin(self.test_labels, torch.tensor(self.classes))
        self.train_data = TensorDataset(self.inputs, self.labels)
        rows = torch.randperm(len(self.test_labels), generator=create_generator(0))[:VALIDATION_COUNT]
        self.validation_data = TensorDataset(self.test_inputs[rows], self.test_labels[rows])
        is_pretrained = not self.setting.width
        self.initial = self.setting.build_network() if is_pretrained else None

    def select_targets(self, rows: Tensor) -> None:
        """Attack the training samples at `rows` instead of the request's."""
        self.scattered_mask = torch.zeros_like(self.scattered_mask).index_fill(0, rows, True)

    @property
    def is_member(self) -> Tensor:
        count = self.scattered_mask.sum()
        return torch.arange(count + self.retained_test_mask.sum()) < count

    def load_references(self) -> list[nn.Module]:
        return [self.setting.load_model(self.request, "reference", index) for index in range(REFERENCE_COUNT)]

    def load_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        """Keep each result as JSON, so that a run can be continued."""
        path = self.setting.work_directory / f"{self.setting.name}-{self.request}-{name}.json"
        if not path.exists():
            path.write_text(json.dumps(compute()))
        return json.loads(path.read_text())

    @cached_property
    def recorded_model(self) -> otk.ProxiedModel:
        """The original after the request, which names the scattered samples by id."""
        network, path = (
            self.setting.load_model(),
            self.setting.work_directory / f"{self.setting.name}-{self.request}.otk",
        )
        if not path.exists():
            model = otk.attach(network, self.train_data, ids=range(len(self.labels)))
            otk.forget(model, self.classes, ids=self.scattered_mask.nonzero().flatten())
            otk.save(model, path)
        return otk.load(path, to_channels_last(network))

    def purge_model(self, model: otk.ProxiedModel, inputs: Tensor, labels: Tensor, **options: Any) -> otk.Receipt:
        """Purge with the setting's augmentation and batch size."""
        augmented = torch.utils.data.DataLoader(AugmentedData(inputs, labels), self.setting.batch_size)
        options = {"validation_data": self.validation_data, "initial": self.initial} | options
        return otk.purge(model, TensorDataset(inputs, labels), augmented_data=augmented, **options)

    def run_purge(self, epochs: float, seed: int, strength: float = 1.0) -> dict[str, Any]:
        """Purge with the erased samples deleted. The weights are attacked even if the check rejects them."""

        def compute_result() -> dict[str, Any]:
            model, networks = self.recorded_model.with_proxy(self.recorded_model.proxy), []
            keep_network = LambdaCallback(on_train_end=lambda _, module: networks.append(module.network))
            options = {"epochs": epochs, "seed": seed, "strength": strength, "trainer": {"callbacks": [keep_network]}}
            start_time = time.process_time()
            receipt = self.purge_model(model, *self.train_data[~self.forget_mask], **options)
            seconds = time.process_time() - start_time
            state = {key: value.contiguous() for key, value in networks[-1].state_dict().items()}
            save_file(state, self.get_purged_path(epochs, seed, strength))
            return self.measure_network(networks[-1]) | {"ok": receipt.ok, "seconds": seconds} | receipt.purge.evidence

        return self.load_or_compute(f"purge-{epochs:g}-{seed}-{strength:g}", compute_result)

    def check_without_validation(self, epochs: float, seed: int, strength: float) -> bool:
        """Return whether the same purge would have passed its check without validation data."""
        carried_over, network = self.run_purge(epochs, seed, strength)["carried_over"], self.setting.build_network()
        network.load_state_dict(load_file(self.get_purged_path(epochs, seed, strength)))
        retained = TensorDataset(*self.train_data[~self.forget_mask])
        sets = PurgeData(self.recorded_model.proxy, Splits(retained, retained), seed).check_sets
        score_batch = Classification().create_scorer(network, retained, self.classes, None)
        before, after = (
            measure_outcomes(net.eval(), sets, score_batch, DistributedContext())
            for net in (self.setting.load_model(), network)
        )
        return not (check_removal(before, after, carried_over).failures or check_accuracy(before, after, 0.01).failures)

    def get_purged_path(self, epochs: float, seed: int, strength: float = 1.0) -> Any:
        return (
            self.setting.work_directory
            / f"{self.setting.name}-{self.request}-{epochs:g}-{seed}-{strength:g}.safetensors"
        )

    @torch.no_grad()
    def evaluate_network(self, network: nn.Module) -> tuple[list[float], float]:
        """Return the margins of the scattered and the test samples, and the test accuracy, among retained classes."""
        inputs = torch.cat([self.inputs[self.scattered_mask], self.test_inputs[self.retained_test_mask]])
        logits = compute_logits(network, inputs)
        logits[:, self.classes] = -1e4
        labels = torch.cat([self.labels[self.scattered_mask], self.test_labels[self.retained_test_mask]])
        accuracy = metrics.retain_accuracy(logits, labels, self.is_member)
        return metrics.label_margins(logits, labels).tolist(), float(accuracy)

    @cached_property
    def base_results(self) -> list[tuple[list[float], float]]:
        """`evaluate_network` of the original, and then of the two references."""
        return self.load_or_compute(
            "base", lambda: list(map(self.evaluate_network, (self.setting.load_model(), *self.load_references())))
        )

    def score_result(self, result: tuple[list[float], float], reference_indices: tuple[int, ...] = (1, 2)) -> dict:
        margins, references = (
            torch.tensor(result[0]),
            torch.tensor([self.base_results[i][0] for i in reference_indices]),
        )
        auc = metrics.calibrated_attack(margins, references.T, self.is_member, hardest_fraction=HARDEST_FRACTION)
        return {"accuracy": result[1], "auc": float(auc)}

    def measure_network(self, network: nn.Module) -> dict[str, float]:
        return self.score_result(self.evaluate_network(network))

    @property
    def original(self) -> dict[str, float]:
        return self.score_result(self.base_results[0])

    @property
    def retrained(self) -> dict[str, float]:
        """Means over the two references, each attacked with the other."""
        first, second = (self.score_result(self.base_results[index], (3 - index,)) for index in (1, 2))
        return {name: (first[name] + second[name]) / 2 for name in first}

    def compute_advantage_left(self, auc: float) -> float:
        return (auc - self.retrained["auc"]) / (self.original["auc"] - self.retrained["auc"])

    def measure_relearning(self, network: nn.Module) -> float:
        """Return the erased class's test AUC after a short fine-tuning on retained data and a few of its samples."""
        network, (label,) = to_channels_last(copy.deepcopy(network)).train(), self.classes
        head = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]
        with torch.no_grad():  # every model starts without the class's output
            head.weight[label], head.bias[label] = 0, 0
        shots, retained = (
            (self.labels == label).nonzero()[:RELEARNING_SHOT_COUNT, 0],
            (~self.forget_mask).nonzero()[:, 0],
        )
        recipe, generator = self.setting.recipe, create_generator(0)
        if recipe.optimizer == "sgd":
            optimizer = torch.optim.SGD(network.parameters(), recipe.lr / 10, 0.9)
        else:
            optimizer = torch.optim.AdamW(network.parameters(), recipe.lr / 10, fused=True)
        for _ in range(RELEARNING_STEP_COUNT):
            rows = torch.cat(
                [
                    part[torch.randint(len(part), (count,), generator=generator)]
                    for part, count in ((shots, 6), (retained, 58))
                ]
            )
            optimizer.zero_grad()
            F.cross_entropy(network(self.inputs[rows].to(DEVICE)), self.labels[rows].to(DEVICE)).backward()
            optimizer.step()
        inputs, labels = self.validation_data.tensors
        return float(metrics.membership_auc(compute_logits(network, inputs).log_softmax(1)[:, label], labels == label))


def to_channels_last(network: nn.Module) -> nn.Module:
    return network.to(DEVICE, memory_format=torch.channels_last)


@torch.no_grad()
def compute_logits(network: nn.Module, inputs: Tensor) -> Tensor:
    network = to_channels_last(network).eval()
    return torch.cat([network(batch.to(DEVICE)).cpu() for batch in inputs.split(128)])
