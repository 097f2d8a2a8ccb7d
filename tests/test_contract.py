"""Each kind of model and data, through each entry point: the right result, or an error that names the cause."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning import LightningDataModule
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, TensorDataset

import otk
from otk.data.batches import collate_items, unpack_batch
from otk.unlearn.methods import Finetune

COUNT, WIDTH, NAMES = 240, 8, ["ant", "bee", "cat"]
GENERATOR = torch.Generator().manual_seed(0)
Y = torch.arange(2 * COUNT) % 3
X = 4 * torch.eye(WIDTH)[Y] + torch.randn(2 * COUNT, WIDTH, generator=GENERATOR)
TOKENS = torch.randint(4, 30, (2 * COUNT, 6), generator=GENERATOR).index_copy(1, torch.tensor([0]), Y[:, None] + 1)
TRAIN, TEST = slice(COUNT), slice(COUNT, None)


class Mlp(nn.Module):
    def __init__(self, output_count=3, wrap_output=lambda logits: logits):
        super().__init__()
        self.body, self.head, self.wrap_output = nn.Linear(WIDTH, 16), nn.Linear(16, output_count), wrap_output

    def forward(self, inputs):
        return self.wrap_output(self.head(self.body(inputs).relu()))


class TwoInputs(Mlp):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def create_pruned(pruned_name, normalized_name):
    network = Mlp()
    prune.l1_unstructured(getattr(network, pruned_name), "weight", 0.2)
    parametrizations.weight_norm(getattr(network, normalized_name))
    return network


def create_transformer():
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=16, id2label=dict(enumerate(NAMES))
    )
    return transformers.DistilBertForSequenceClassification(config)


def create_lora():
    return peft.get_peft_model(create_transformer(), peft.LoraConfig("SEQ_CLS", target_modules=["v_lin", "out_lin"]))


def compute_binary_loss(outputs, targets):
    return F.binary_cross_entropy_with_logits(outputs, targets.float())


class Kind(NamedTuple):
    create_network: Callable
    inputs: object = X
    targets: torch.Tensor = Y
    loss: Callable = F.cross_entropy
    needs_loss: bool = False

    @property
    def has_classes(self):
        return self.loss is F.cross_entropy

    def select_inputs(self, rows):
        if isinstance(self.inputs, dict):
            return {key: value[rows] for key, value in self.inputs.items()}
        return tuple(part[rows] for part in self.inputs) if isinstance(self.inputs, tuple) else self.inputs[rows]

    def call_network(self, network, rows):
        inputs = self.select_inputs(rows)
        return (
            network(**inputs)
            if isinstance(inputs, dict)
            else network(*inputs)
            if isinstance(inputs, tuple)
            else network(inputs)
        )

    def compute_outputs(self, network, rows):
        output = self.call_network(network, rows)
        return output.logits if hasattr(output, "logits") else output[0] if isinstance(output, tuple) else output

    def list_items(self, rows):
        return [(self.select_inputs(index), self.targets[index]) for index in range(2 * COUNT)[rows]]


TEXT_INPUTS = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
KINDS = {
    "plain": Kind(Mlp),
    "tuple output": Kind(lambda: Mlp(3, lambda logits: (logits, None))),
    "pruned head": Kind(lambda: create_pruned("head", "body")),
    "normalized head": Kind(lambda: create_pruned("body", "head")),
    "two inputs": Kind(TwoInputs, (X[:, :3], X[:, 3:])),
    "named inputs": Kind(TwoInputs, {"left": X[:, :3], "right": X[:, 3:]}),
    "transformer": Kind(create_transformer, TEXT_INPUTS),
    "lora": Kind(create_lora, TEXT_INPUTS),
    "one logit": Kind(lambda: Mlp(1, torch.squeeze), X, (Y == 1).long(), compute_binary_loss),
    "multi-label": Kind(Mlp, X, (X[:, :3] > 1).float(), compute_binary_loss),
    "regression": Kind(lambda: Mlp(1), X, X[:, :3].sum(1, keepdim=True) / 4, F.mse_loss, needs_loss=True),
    "embedding": Kind(lambda: Mlp(4), X, X[:, :4], lambda a, b: 1 - F.cosine_similarity(a, b).mean(), needs_loss=True),
}


@functools.cache
def train_network(name, seed=0):
    torch.manual_seed(seed)
    kind = KINDS[name]
    optimizer = torch.optim.Adam((network := kind.create_network()).parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        kind.loss(kind.compute_outputs(network, TRAIN), kind.targets[TRAIN]).backward()
        optimizer.step()
    return network.eval()


class Items(LightningDataModule):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        return DataLoader(self.kind.list_items(TRAIN), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.kind.list_items(TEST), 64)


def list_dicts(kind):
    def name_inputs(inputs):
        return inputs if isinstance(inputs, dict) else {"x": inputs}

    return [name_inputs(inputs) | {"labels": target, "note": None} for inputs, target in kind.list_items(TRAIN)]


def create_hugging_face_dataset(kind):
    columns = {
        key: value.tolist() for key, value in (kind.inputs if isinstance(kind.inputs, dict) else {"x": X}).items()
    }
    dataset = datasets.Dataset.from_dict(columns | {"label": kind.targets.tolist()}).select(range(COUNT))
    return dataset.cast_column("label", datasets.ClassLabel(names=NAMES)) if kind.has_classes else dataset


DATA_KINDS = {
    "list": lambda kind: kind.list_items(TRAIN),
    "concatenated": lambda kind: ConcatDataset([kind.list_items(slice(100)), kind.list_items(slice(100, COUNT))]),
    "data module": Items,
    "dicts": list_dicts,
    "datasets": create_hugging_face_dataset,
}
CELLS = [(name, data) for name in KINDS for data in DATA_KINDS if (name, data) != ("two inputs", "datasets")]


def attach_network(name, data):
    kind = KINDS[name]
    return otk.attach(
        train_network(name), data, ids=range(COUNT), loss=kind.loss if kind.needs_loss else None, tokens=12
    )


@pytest.mark.filterwarnings("ignore:The model is right on only")
@pytest.mark.parametrize(("name", "data_name"), CELLS)
def test_attach_forget_filter_and_methods(name, data_name):
    kind, network, data = KINDS[name], train_network(name), DATA_KINDS[data_name](KINDS[name])
    model = attach_network(name, data)
    assert torch.allclose(kind.compute_outputs(model, TEST), kind.compute_outputs(network, TEST), atol=1e-4)
    assert otk.forget(model, ids=[7]).status == "recorded"
    assert otk.forget(model, samples=kind.list_items(slice(8, 9))).matched == 1
    otk.save(model, "model.otk")
    assert set(range(COUNT)) - set(otk.filter_erased(otk.load("model.otk", network), data).indices) == {7, 8}

    if kind.has_classes or name == "multi-label":
        assert otk.forget(model, classes=["bee" if model.classes == NAMES else 1]).ok
        assert (kind.compute_outputs(model, TEST)[:, 1] < -1e30).all()
    else:
        with pytest.raises(otk.OTKError, match="has no classes" if kind.needs_loss else "all classes"):
            otk.forget(model, classes=[0])

    if not kind.has_classes:
        with pytest.raises(otk.OTKError, match=r"[Ll]abels"):
            Finetune(epochs=1)(network, data, samples=[0])
        return
    result = Finetune(epochs=1)(network, data, samples=(Y[TRAIN] == 1).numpy())
    assert result.retained.equal((Y[TRAIN] != 1).nonzero().flatten())
    for before, after in zip(network.parameters(), result.model.parameters(), strict=True):
        assert before.requires_grad or before.equal(after)


@pytest.mark.parametrize("name", KINDS)
def test_purge_audit_and_export(name):
    kind, network, data = KINDS[name], train_network(name), Items(KINDS[name])
    model, classes = attach_network(name, data), [1] if kind.has_classes or name == "multi-label" else None
    otk.forget(model, classes, ids=range(30))
    with pytest.raises(otk.OTKError, match="otk purge"):
        otk.export(model, "model.safetensors")
    receipt = otk.purge(model, data, 8, max_accuracy_loss=0.05)
    assert receipt.ok and receipt.scope == "weights", receipt.message
    plain = otk.unwrap(model)
    assert type(plain) is type(network)
    for before, after in zip(network.parameters(), plain.parameters(), strict=True):
        assert before.requires_grad == after.requires_grad and (before.requires_grad or before.equal(after))
    if classes:
        outputs = kind.compute_outputs(plain, TEST)
        assert not (outputs.argmax(1) == 1 if kind.has_classes else outputs[:, 1] > 0).any()

    report = otk.audit(network, model, train_network(name, 1), train_data=data, classes=classes, samples=range(30))
    assert (
        report["unlearned"].verdict != "not forgotten" and 0 < report["unlearned"].figures["calibrated_auc"].value < 1
    )

    otk.export(model, "model.pt")
    fresh = kind.create_network().eval()
    fresh.load_state_dict(torch.load("model.pt"))
    actual, expected = (kind.compute_outputs(net, TEST).reshape(COUNT, -1) for net in (fresh, plain))
    columns = [0, 2] if classes else slice(None)
    assert torch.allclose(actual[:, columns], expected[:, columns], atol=1e-4)
    assert not classes or (actual[:, 1] == -1e4).all()


def test_transformers_model_keeps_its_signature_and_output_type():
    model, network = attach_network("transformer", Items(KINDS["transformer"])), train_network("transformer")
    actual, expected = (net(**TEXT_INPUTS, labels=Y) for net in (model, network))
    assert type(actual) is type(expected) and torch.allclose(actual.loss, expected.loss, atol=1e-5)
    assert torch.allclose(model(*TEXT_INPUTS.values()).logits, expected.logits, atol=1e-4)
    with pytest.raises(otk.OTKError, match="bypass"):
        model(**TEXT_INPUTS, output_hidden_states=True)


def test_audit_of_a_memorizing_regression_rejects_the_original_and_accepts_a_retraining():
    targets = torch.randn(2 * COUNT, 1, generator=GENERATOR)

    def fit_network(dataset, seed):
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))
        optimizer, (inputs, expected) = torch.optim.Adam(network.parameters(), 0.02), collate_items(list(dataset))
        for _ in range(250):
            optimizer.zero_grad()
            F.mse_loss(network(inputs), expected).backward()
            optimizer.step()
        return network

    train, test = TensorDataset(X[TRAIN], targets[TRAIN]), TensorDataset(X[TEST], targets[TEST])
    original, models = fit_network(train, 0), {"retrained": fit_network(TensorDataset(*train[60:]), 5)}
    options = {"train_data": train, "test_data": test, "samples": range(60), "retrain": fit_network, "loss": F.mse_loss}
    report = otk.audit(original, models | {"unedited": copy.deepcopy(original)}, **options)
    assert (report["unedited"].verdict, report["retrained"].verdict) == ("not forgotten", "consistent with retraining")


class Batches(IterableDataset):
    def __iter__(self):
        return zip(X[TRAIN].split(100), Y[TRAIN].split(100), strict=True)


class Relabeled(TensorDataset):
    """Its attributes describe the labels before a transform."""

    classes, labels, targets = NAMES, Y[TRAIN].tolist(), Y[TRAIN].tolist()


ENTRY_POINTS = {
    "attach": lambda network, data: otk.attach(network, data, tokens=12),
    "method": lambda network, data: Finetune(epochs=0)(network, data, classes=[1]),
    "audit": lambda network, data: otk.audit(network, network, train_data=data, test_data=data, classes=[1]),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(row, "abc"[label]) for row, label in zip(X, Y, strict=True)], "Labels must be class indices"),
        (TensorDataset(X, Y - 1), "negative|from 0"),
        (TensorDataset(X, Y + 1), "reach 3|from 0 to 2"),
        (TensorDataset(X, X, Y), r"\(\(a, b\), label\)"),
        (Batches(), "batch_size=None"),
        ((X, Y), "TensorDataset"),
        ([(X[0], 0), (X[1, :3], 1)], "cannot be collated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_data_is_refused_by_name(entry_point, data, message):
    with pytest.raises(otk.OTKError, match=message):
        ENTRY_POINTS[entry_point](train_network("plain"), data)


@pytest.mark.parametrize("labels", [Y[TRAIN, None], Y[TRAIN].float(), Y[TRAIN].to(torch.uint8), F.one_hot(Y[TRAIN])])
def test_label_formats_give_the_same_classes(labels):
    data = TensorDataset(X[TRAIN], labels)
    assert otk.attach(train_network("plain"), data, tokens=12).proxy.sample_index.counts.tolist() == [80] * 3
    assert Finetune(epochs=1)(train_network("plain"), data, [1]).retained.equal((Y[TRAIN] != 1).nonzero().flatten())


def test_items_are_trusted_over_attributes():
    data, network = Relabeled(X[TRAIN], (Y[TRAIN] + 1) % 3), train_network("plain")
    assert Finetune(epochs=0)(network, data, [1]).retained.equal((Y[TRAIN] != 0).nonzero().flatten())
    with pytest.raises(otk.OTKError, match="Unknown class 'bee'"):
        Finetune(epochs=0)(network, data, ["bee"])
    data = create_hugging_face_dataset(KINDS["transformer"]).cast_column(
        "label", datasets.ClassLabel(names=NAMES[::-1])
    )
    with pytest.raises(otk.OTKError, match="id2label"):
        otk.attach(train_network("transformer"), data)


def test_unpadded_token_ids_are_padded_with_a_mask():
    inputs, _ = unpack_batch(collate_items([{"input_ids": [5, 6, 7]}, {"input_ids": [8]}]))
    assert inputs["input_ids"].tolist() == [[5, 6, 7], [8, 0, 0]] and inputs["attention_mask"].sum(1).tolist() == [3, 1]
