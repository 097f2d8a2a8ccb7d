"""The Erasure callback in one process."""

import copy
import json
from pathlib import Path

import pytest
import torch
from blobs import GROUP, TEST_X, X, Y, create_dataset, create_proxied_model, get_network, select_samples
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning_fixtures import TEST_LOADER, TRAIN_LOADER, StepHook, UserModule, create_trainer

import otk
from otk.callbacks import Erasure
from otk.unlearn.methods import Finetune, NegGrad


def test_initial_request_precedes_first_batch_and_is_logged():
    erasure, run = Erasure(classes=["cat"]), CSVLogger("logs")
    (results,) = create_trainer(erasure, logger=run).test(create_proxied_model(), TEST_LOADER, verbose=False)
    assert results["test/erased_accuracy"] == 0 and results["test/retained_accuracy"] > 0.98
    assert [receipt.status for receipt in erasure.receipts] == ["erased"]
    assert json.loads(Path(run.log_dir, "receipts.jsonl").read_text())["classes"] == ["cat"]
    assert "erasure/removed" in Path(run.log_dir, "metrics.csv").read_text()


def test_submitted_requests_apply_at_next_batch_and_are_saved():
    model, erasure, observed = create_proxied_model(), Erasure(path="model.otk"), []
    observers = [StepHook(step, lambda: observed.append(model.erased_classes)) for step in (2, 3)]
    last_hook = StepHook(5, lambda: erasure.submit(samples=select_samples(GROUP == 0)))
    create_trainer(erasure, StepHook(2, lambda: erasure.submit(classes=[1])), *observers, last_hook).fit(
        model, TRAIN_LOADER
    )
    assert observed == [[], [1]]
    assert len(otk.load("model.otk", get_network()).proxy.sample_index) == len(X) - 160
    with pytest.raises(otk.OTKError, match="Unknown class"):
        erasure.submit(classes=["zebra"])


def test_erasure_persists_through_checkpoints_and_resume():
    model, erasure = create_proxied_model(), Erasure()
    checkpointing = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    create_trainer(
        erasure, checkpointing, StepHook(7, lambda: erasure.submit([2], select_samples(GROUP == 0))), max_epochs=2
    ).fit(model, TRAIN_LOADER)
    torch.load("epoch=1.ckpt", weights_only=True)  # only tensors and plain values
    resumed = create_proxied_model()
    create_trainer(max_epochs=4).fit(resumed, TRAIN_LOADER, ckpt_path="epoch=1.ckpt", weights_only=True)
    assert resumed.erased_classes == [2] and resumed(TEST_X).equal(model(TEST_X))
    create_trainer().test(model, TEST_LOADER, ckpt_path="epoch=0.ckpt", verbose=False)  # from before the request
    assert model.erased_classes == [2]
    other = create_proxied_model()
    otk.forget(other, classes=[3])
    with pytest.raises(otk.OTKError, match="each erased something"):
        other.load_state_dict(model.state_dict())


def test_resumed_run_loads_requests_newer_than_checkpoint():
    model = create_proxied_model()
    create_trainer(ModelCheckpoint(".", "last")).fit(model, TRAIN_LOADER)
    create_trainer(Erasure(classes=[1], path="model.otk")).test(model, TEST_LOADER, verbose=False)
    create_trainer(Erasure(path="model.otk"), max_epochs=2).fit(
        resumed := create_proxied_model(), TRAIN_LOADER, ckpt_path="last.ckpt", weights_only=True
    )
    assert resumed.erased_classes == [1]


def test_training_parent_leaves_frozen_modules_unchanged():
    model = otk.attach(get_network(), create_dataset(X, Y))
    before = copy.deepcopy(model.encoder.state_dict())
    create_trainer(Erasure(classes=[0]), max_epochs=2).fit(UserModule(model).train(), TRAIN_LOADER)
    assert all(value.equal(before[name]) for name, value in model.encoder.state_dict().items())
    assert model.erased_classes == [0]


def test_erasure_without_proxy_raises():
    with pytest.raises(otk.OTKError, match="Attach callback"):
        create_trainer(Erasure(classes=[0])).fit(UserModule(copy.deepcopy(get_network())), TRAIN_LOADER)


def test_method_edits_module_weights_once():
    module, method = otk.Classifier(copy.deepcopy(get_network())), NegGrad(lr=0.01)
    run = create_trainer(Erasure(classes=["cat"], method=method, train_data=create_dataset(X, Y)))
    for _ in range(2):
        run.test(module, TEST_LOADER, verbose=False)
    assert module.eval()(X).equal(method(get_network(), create_dataset(X, Y), [2]).model(X))


def test_method_excludes_previously_erased_samples():
    module, method = otk.Classifier(copy.deepcopy(get_network())), Finetune(epochs=1)
    erasure = Erasure(classes=["cat"], method=method, train_data=create_dataset(X, Y))
    erasure.submit(classes=["dog"])
    create_trainer(erasure).test(module, TEST_LOADER, verbose=False)
    first = method(get_network(), create_dataset(X, Y), [2]).model
    assert module.eval()(X).equal(method(first, select_samples(Y != 2), [3]).model(X))
