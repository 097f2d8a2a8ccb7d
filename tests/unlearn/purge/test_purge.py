import copy
from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningDataModule, LightningModule
from purge_cases import (
    CANARIES,
    COUNT,
    IDS,
    SUBJECTS,
    TRAIN,
    VALIDATION,
    Network,
    X,
    Y,
    create_model,
    fit_network,
    get_network,
    measure_accuracy,
    measure_canary_recall,
)
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import otk
from otk.io.storage import read_proxy
from otk.networks.split import hash_weights
from otk.proxy.sample_ledger import State

RETAINED = Subset(TRAIN, range(len(CANARIES), COUNT))


class AtStep(Callback):
    """Calls a function after a training step, and counts the steps."""

    def __init__(self, step=None, function=None):
        self.step, self.function, self.step_count = step, function, 0

    def on_train_batch_end(self, *_):
        self.step_count += 1
        if self.step_count == self.step:
            self.function()


def raise_interrupt():
    raise InterruptedError


@pytest.mark.parametrize(("data", "validation"), [(TRAIN, VALIDATION), (RETAINED, None)], ids=["held", "deleted"])
def test_purge_removes_memorized_samples(data, validation):
    model = create_model(subjects=["user-0"], reference="T-1")
    assert measure_canary_recall(model) == 1
    receipt = otk.purge(model, data, validation_data=validation)

    assert (receipt.ok, receipt.scope, receipt.removed) == (True, "weights", 20), receipt.message
    assert receipt.purge.requests == [model.proxy.history[0]["request_id"]]
    assert receipt.purge.skipped == len(data) - len(RETAINED)
    network = otk.unwrap(model)
    assert type(network) is Network and all(weight.requires_grad for weight in network.parameters())
    assert torch.allclose(network(X), model(X), atol=1e-5)
    assert measure_canary_recall(network) <= 0.1
    assert measure_accuracy(network, *VALIDATION.tensors) >= measure_accuracy(get_network(), *VALIDATION.tensors)
    assert measure_canary_recall(create_model()) == 1  # siblings keep their weights

    repeat = otk.forget(model, subjects=["user-0"])
    assert (repeat.ok, repeat.status, repeat.scope, repeat.already_erased) == (True, "unchanged", "weights", 20)
    assert otk.forget(model, samples=Subset(TRAIN, [3])).ok
    assert otk.purge(model, data).status == "unchanged"


def test_result_and_new_proxy_do_not_depend_on_erased_samples_that_are_passed():
    models = [create_model(ids=IDS[:20]) for _ in range(2)]
    altered = TensorDataset(torch.cat([X[:20] + 1e-3, X]), torch.cat([Y[:20], Y]))
    for model, data in zip(models, (altered, RETAINED), strict=True):
        assert otk.purge(model, data, 4).ok
    assert torch.equal(models[0](X), models[1](X))
    fresh = otk.attach(otk.unwrap(models[0]), RETAINED, tokens=40).proxy
    assert torch.equal(fresh.codebook.centroids, models[0].proxy.codebook.centroids)
    assert torch.equal(fresh.class_sums, models[0].proxy.class_sums)


def test_purged_class_is_gone_from_plain_weights():
    model = create_model(classes=[2])
    with pytest.warns(UserWarning, match="still hold"):
        assert (otk.unwrap(model)(X).argmax(1) == 2).any()
    assert otk.purge(model, TRAIN, validation_data=VALIDATION).ok
    assert model.erased_classes == [2] and not (otk.unwrap(model)(X).argmax(1) == 2).any()
    assert otk.forget(model, classes=[2]).scope == "weights"
    assert otk.forget(model, classes=[1]).scope == "output" and set(model(X).argmax(1).tolist()) == {0, 3}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"epochs": 4, "strength": 0.1}, "old weights are left"),
        ({"epochs": 0.05}, "old weights are left"),
        ({"epochs": 4, "augmented_data": TensorDataset(X, (Y + 1) % 4)}, "accuracy on 800 validation samples fell"),
        ({"epochs": 1, "augmented_data": TensorDataset(X * torch.nan, Y)}, "not finite"),
    ],
)
def test_failed_purge_changes_nothing(options, reason):
    otk.save(create_model(subjects=["user-0"]), "model.otk")
    content, model = Path("model.otk").read_bytes(), otk.load("model.otk", get_network())
    proxy = model.proxy
    for target, extra in ((model, {}), ("model.otk", {"net": get_network()})):
        receipt = otk.purge(target, TRAIN, validation_data=VALIDATION, **options, **extra)
        assert not receipt.ok and receipt.removed == 0 and reason in receipt.message
    assert model.proxy is proxy and measure_canary_recall(model) == 1
    assert Path("model.otk").read_bytes() == content and not [*Path().glob("*.ckpt"), *Path().glob(".*")]


def test_saved_model_loads_with_purged_weights_and_cannot_be_rolled_back():
    model = create_model(classes=[0])
    otk.save(model, "model.otk")
    before = otk.load("model.otk", get_network())
    assert otk.purge(model, TRAIN, 4).ok
    Path("a").mkdir()
    otk.save(model, "a/model.otk")
    Path("a").rename("b")
    assert torch.equal(otk.load("b/model.otk", Network())(X), model(X))
    with pytest.raises(otk.OTKError, match="would restore"):
        otk.save(before, "b/model.otk")


def test_requests_during_a_purge_hold_and_await_the_next():
    otk.save(create_model(subjects=["user-0"]), "model.otk")

    def send_requests():
        with otk.editing("model.otk", get_network()) as model:
            assert otk.forget(model, classes=[1]).ok
            otk.forget(model, ids=["r102"])

    trainer = {"callbacks": [AtStep(5, send_requests)]}
    receipt = otk.purge("model.otk", TRAIN, 4, net=get_network(), trainer=trainer, out="new.ckpt")
    model = otk.load("model.otk", get_network())
    assert receipt.ok and len(receipt.purge.requests) == 1 and Path("new.ckpt").exists()
    assert not (model(X).argmax(1) == 1).any()
    assert [entry["matched"] for entry in model.proxy.unpurged_requests] == [0, 1]
    assert set(otk.filter_erased(model, TRAIN).indices) == {i for i in range(20, COUNT) if Y[i] != 1} - {102}
    assert not otk.forget(model, ids=["r102"]).ok


def test_interrupted_purge_resumes():
    otk.save(create_model(subjects=["user-0"]), "model.otk")
    options, counters = {"net": get_network(), "validation_data": VALIDATION}, [AtStep(200, raise_interrupt), AtStep()]
    with pytest.raises(InterruptedError):
        otk.purge("model.otk", TRAIN, 4, trainer={"callbacks": counters[:1]}, **options)
    assert len(read_proxy("model.otk").history) == 1
    assert otk.purge("model.otk", TRAIN, 4, trainer={"callbacks": counters[1:]}, **options).ok
    assert 262 - 200 < counters[1].step_count < 262 - 170
    assert measure_canary_recall(otk.load("model.otk", Network())) <= 0.1


class UserModule(LightningModule):
    def __init__(self, noise=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.body = copy.deepcopy(get_network())
        self.body[1].requires_grad_(False)

    def forward(self, inputs):
        return self.body(inputs)

    def training_step(self, batch, batch_idx):
        SEEN.append(batch[0])
        return nn.functional.cross_entropy(self(batch[0] + self.hparams.noise * torch.randn_like(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


class UserData(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TRAIN, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(VALIDATION, 100)


SEEN = []


def test_own_training_step_sees_only_retained_samples_within_the_budget():
    model = otk.attach(UserModule(noise=0.2), UserData(), subjects=SUBJECTS, tokens=40)
    otk.forget(model, subjects="user-0")
    SEEN.clear()
    receipt = otk.purge(model, UserData(), 4)
    seen = torch.cat(SEEN)[:, 0]
    assert receipt.ok and "control_gap_after" in receipt.purge.evidence and "Frozen" in receipt.message
    assert 3.9 * len(RETAINED) < len(seen) <= 4 * len(RETAINED)
    unseen_count = int((~torch.isin(X[20:, 0], seen)).sum())
    assert not torch.isin(X[:20, 0], seen).any() and unseen_count == (model.proxy.ledger.states == State.CONTROL).sum()
    assert torch.equal(otk.unwrap(model).body[1].weight, get_network()[1].weight)
    otk.save(model, "model.otk")
    loaded = UserModule.load_from_checkpoint(model.proxy.metadata.purged_weights)
    assert loaded.hparams.noise == 0.2 and torch.allclose(loaded(X), model(X), atol=1e-5)

    otk.forget(model, subjects="user-1")
    SEEN.clear()
    assert otk.purge(model, UserData(), 4).ok
    assert torch.isin(X[40:, 0], torch.cat([seen, torch.cat(SEEN)[:, 0]])).all()  # the controls are taken back


def test_fine_tuned_network_returns_towards_its_initial_weights():
    initial = fit_network(Network(), *VALIDATION.tensors, step_count=20)
    tuned = fit_network(copy.deepcopy(initial), X, Y)
    model = otk.attach(tuned, TRAIN, subjects=SUBJECTS, tokens=40)
    otk.forget(model, subjects="user-0")
    for other, message in ((tuned, "current weights"), (nn.Linear(3, 3), "do not fit")):
        with pytest.raises(otk.OTKError, match=message):
            otk.purge(model, TRAIN, 4, initial=other)
    assert otk.purge(model, TRAIN, 4, initial=initial).ok
    assert measure_canary_recall(tuned) > 0.9 and measure_canary_recall(model) <= 0.1


def test_exact_mode_is_refitted_without_the_samples():
    options = {"mode": "exact", "random_features": 32, "trained_on_other_data": True}
    model = otk.attach(get_network(), TRAIN, ids=IDS, **options)
    assert otk.forget(model, samples=Subset(TRAIN, range(10))).ok and not model.proxy.unpurged_requests
    assert otk.forget(model, ids=IDS[:10]).ok and not otk.forget(model, ids=IDS[10:20]).ok
    assert otk.add(model, Subset(TRAIN, [30, 31])) == 0
    digest, receipt = hash_weights(model.encoder), otk.purge(model, TRAIN)
    assert (receipt.ok, receipt.scope, receipt.purge.method) == (True, "exact", "refit")
    assert torch.allclose(model(X), otk.attach(get_network(), RETAINED, **options)(X), atol=1e-3)
    with pytest.warns(UserWarning, match="20 of the samples"):
        assert otk.add(model, TRAIN) == 0 and hash_weights(model.encoder) == digest
    with pytest.raises(otk.OTKError, match="proxy is the head"):
        otk.unwrap(model)


def test_pair_is_purged_and_returned_as_a_pair():
    model = otk.attach((nn.Sequential(*list(get_network())[:3]), get_network()[3]), TRAIN, ids=IDS, tokens=40)
    otk.forget(model, ids=IDS[:20])
    assert otk.purge(model, TRAIN, 4).ok
    assert measure_canary_recall(nn.Sequential(*otk.unwrap(model))) <= 0.1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TensorDataset(X + 1, Y), {}, "Only 0 of the 1,200"),
        (TensorDataset(X, (Y + 1) % 4), {}, "labels in `train_data` differ"),
        (Subset(TRAIN, range(100)), {}, "only 80 of the 1,180"),
        (TRAIN, {"validation_data": TRAIN}, "not also a training sample"),
        (TRAIN, {"augmented_data": RETAINED}, "same samples"),
        (TRAIN, {"epochs": float("nan")}, "`epochs`"),
        (TRAIN, {"out": "a.ckpt"}, "only if `model` is a path"),
    ],
)
def test_bad_input_raises(data, options, message):
    with pytest.raises(otk.OTKError, match=message):
        otk.purge(create_model(subjects=["user-0"]), data, **options)
