"""The Attach callback."""

import copy
from pathlib import Path

import pytest
from blobs import GROUP, X, get_network, select_samples
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_fixtures import TRAIN_LOADER, StepHook, UserModule, create_trainer

import otk
from otk.callbacks import Attach, Erasure


def test_attach_keeps_pending_requests_across_resume():
    def fit_and_load(epochs, *extra, **options):
        module, erasure = UserModule(copy.deepcopy(get_network())), Erasure()
        callbacks = [erasure, Attach("model.otk", network="net"), ModelCheckpoint(".", "{epoch}")]
        create_trainer(*callbacks, *(create_callback(erasure) for create_callback in extra), max_epochs=epochs).fit(
            module, TRAIN_LOADER, **options
        )
        return otk.load("model.otk", module.net)

    first = fit_and_load(1, lambda erasure: StepHook(2, lambda: erasure.submit(["dog"], select_samples(GROUP == 1))))
    Path("model.otk").unlink()
    resumed = fit_and_load(2, ckpt_path="epoch=0.ckpt", weights_only=True)
    for model in (first, resumed):
        assert model.erased_classes == [3] and len(model.proxy.sample_index) == len(X) - 160
    with pytest.raises(otk.OTKError, match="records erasures"):
        create_trainer(Attach("model.otk", network="net")).fit(UserModule(copy.deepcopy(get_network())), TRAIN_LOADER)


def test_unknown_mode_is_refused_before_training():
    trainer = create_trainer(Attach("model.otk", "knokout", network="net"))
    with pytest.raises(otk.OTKError, match="Did you mean 'knockout'"):
        trainer.fit(UserModule(copy.deepcopy(get_network())), TRAIN_LOADER)
    assert trainer.global_step == 0
