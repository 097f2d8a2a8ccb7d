"""Trainers, modules and callbacks for the tests of Lightning runs."""

import torch
from blobs import TEST_X, TEST_Y, X, Y, create_dataset
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

TRAIN_LOADER, TEST_LOADER = (
    DataLoader(create_dataset(X, Y), 96, shuffle=True),
    DataLoader(create_dataset(TEST_X, TEST_Y), 96),
)


def create_trainer(*callbacks, **options):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    checkpointing = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return Trainer(
        callbacks=list(callbacks), enable_checkpointing=checkpointing, **defaults | {"max_epochs": 1} | options
    )


class UserModule(LightningModule):
    """A user's module, without a forward of its own."""

    def __init__(self, net):
        super().__init__()
        self.net, self.extra = net, nn.Linear(4, 4)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.extra(self.net(batch[0]).clamp(min=-50)), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class StepHook(Callback):
    def __init__(self, index, action):
        self.index, self.action = index, action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if trainer.global_step == self.index:
            self.action()
