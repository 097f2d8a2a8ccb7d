"""The base of the training modules."""

import copy

from blobs import get_network
from lightning.pytorch.callbacks import EarlyStopping
from lightning_fixtures import TRAIN_LOADER, create_trainer

import otk


def test_training_without_epoch_limit_updates_weights():
    module = otk.Classifier(copy.deepcopy(get_network()))
    create_trainer(EarlyStopping("train/loss", stopping_threshold=10), max_epochs=-1).fit(module, TRAIN_LOADER)
    assert not module.network[0].weight.equal(get_network()[0].weight)
