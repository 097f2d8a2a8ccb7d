"""A LightningModule as a user writes it, without OTK."""

import torch
from lightning import LightningModule
from torch import nn
from torchmetrics.classification import MulticlassAccuracy


class UserModule(LightningModule):
    def __init__(self):
        super().__init__()
        hidden_layers = nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8), nn.ReLU()
        self.network, self.accuracy = nn.Sequential(*hidden_layers, nn.Linear(8, 4)), MulticlassAccuracy(4)

    def forward(self, inputs):
        return self.network(inputs)

    def training_step(self, batch):
        logits = self(batch[0])
        self.accuracy.update(logits, batch[1])
        return nn.functional.cross_entropy(logits, batch[1])

    def on_train_epoch_end(self):
        self.log("accuracy", self.accuracy.compute(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)
