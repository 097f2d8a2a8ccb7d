"""The proxy is inserted between a generator's encoder and decoder.

One row of features is an image's whole latent. One cell of its grid shows a stroke or a patch of skin, which all
classes share.
"""

__lazy_modules__ = ["timm"]

import heapq
from collections.abc import Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import unpack_batch
from otk.data.feature_cache import EncodedBatch
from otk.data.identities import SampleScanner
from otk.data.loader import BatchReader, Data
from otk.networks.autoencoder import VQGAN, Autoencoder
from otk.networks.spec import NetworkSpec
from otk.networks.split import Encoder, create_frozen_copy, create_trainable_copy, forward_in_chunks
from otk.tasks.base import Scorer, Task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.training import Training, TrainingModule, unwrap_network
from otk.utilities.precision import cast_to_module

PERCEPTUAL_NETWORK = "resnet18.a1_in1k"
RECONSTRUCTION_WEIGHT, ADVERSARIAL_WEIGHT = 4, 0.05
_MAX_VARIED_COUNT, _SHIFT_FRACTION = 1024, 1 / 16


class GeneratorTrainingModule(TrainingModule):
    """Trains a VQ-VAE on its squared error. A VQ-GAN adds a perceptual loss and a patch critic."""

    def __init__(self, network: nn.Module | NetworkSpec, training: Training = Training()) -> None:
        super().__init__(network, training)
        self.critic: nn.Module | None = None
        if isinstance(self.network, VQGAN):
            options: dict[str, Any] = {"pretrained": True, "features_only": True, "out_indices": (0, 1, 2)}
            self.perceiver = create_frozen_copy(timm.create_model(PERCEPTUAL_NETWORK, **options))
            first, second, last = nn.Conv2d(3, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1), nn.Conv2d(64, 1, 3, 1, 1)
            self.critic = nn.Sequential(first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), last)

    def compute_loss(self, inputs: Any, labels: Tensor) -> Tensor:
        fake, loss = self.network.compute_losses(inputs)
        loss = loss + RECONSTRUCTION_WEIGHT * F.mse_loss(fake.float(), inputs)
        if self.critic is None:
            return loss
        real, fake = inputs.expand(-1, 3, -1, -1), fake.expand(-1, 3, -1, -1)
        for expected, actual in zip(self.perceiver.eval()(real), self.perceiver(fake), strict=True):
            loss = loss + (F.normalize(expected.float()) - F.normalize(actual.float())).square().sum(1).mean()
        if not self.training:
            return loss
        # One optimizer trains both networks, so each one's loss is detached from the other's weights.
        critic_weights = {name: weight.detach() for name, weight in self.critic.named_parameters()}
        adversarial_loss = -torch.func.functional_call(self.critic, critic_weights, fake).mean()
        critic_loss = (1 - self.critic(real)).relu().mean() + (1 + self.critic(fake.detach())).relu().mean()
        is_warmed_up = 3 * self.global_step >= self.trainer.estimated_stepping_batches
        return loss + critic_loss + ADVERSARIAL_WEIGHT * adversarial_loss * is_warmed_up


class ProxiedGenerator(ProxiedModel):
    """Calling it reconstructs images."""

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """Draw images from the generator's prior, through the proxy."""
        head: Any = self.head
        return self.compute_outputs(self.proxy, head.generator.sample_latents(count).flatten(1))[1]

    def compute_batch_metrics(self, batch: Any) -> dict[str, Tensor]:
        images: Any = unpack_batch(batch)[0]
        return {"loss": F.mse_loss(self(images), images.float())}


class ImageGeneration(Task):
    """The classes are the images' labels."""

    name, network_type = "images", Autoencoder
    training_module_type, proxied_model_type = GeneratorTrainingModule, ProxiedGenerator

    def split_network(self, net: Any, layers: Sequence[int] | None) -> tuple[nn.Module, nn.Module]:
        generator: Any = create_frozen_copy(unwrap_network(net))
        return Encoder(generator.encoder), _DecoderHead(generator)

    def join_network(self, model: ProxiedModel) -> nn.Module:
        return create_trainable_copy(model.head.get_submodule("generator"))

    @torch.no_grad()
    def encode_variants(self, encoder: nn.Module, data: Data, digests: Sequence[bytes]) -> EncodedBatch | None:
        """Mirror and shift the images with the lowest digests."""
        max_digest, labels, features = heapq.nsmallest(_MAX_VARIED_COUNT, digests)[-1], [], []
        for images, batch_digests, batch_labels in SampleScanner(BatchReader(data)):
            if not isinstance(images, Tensor) or images.ndim != 4:
                return None
            if (mask := torch.tensor([digest <= max_digest for digest in batch_digests])).any():
                for variant in _create_variants(images[mask]):
                    features.append(forward_in_chunks(encoder, variant).float())
                    labels.append(batch_labels[mask])
        return EncodedBatch([], torch.cat(labels), torch.cat(features))

    def create_purge_module(self, network: nn.Module, loss: Any) -> LightningModule:
        return GeneratorTrainingModule(network)

    def create_scorer(self, original: nn.Module, data: Data, erased_classes: Sequence[int], loss: Any) -> Scorer:
        def compute_explained_variance(network: nn.Module, batch: Any) -> Tensor:
            """Return for each image the fraction of the variance of its batch's pixels that is reconstructed."""
            inputs: Any = unpack_batch(batch)[0]
            images = cast_to_module(inputs, network)
            return 1 - (network.eval()(images) - images).square().flatten(1).mean(1) / images.var().clamp(min=1e-12)

        return compute_explained_variance

    def compute_consistency_loss(self, expected: Tensor, actual: Tensor) -> Tensor:
        return F.mse_loss(actual, expected)


def _create_variants(images: Tensor) -> list[Tensor]:
    """Return the mirror images, and the images shifted up, down, left and right."""
    (height, width), shift = images.shape[2:], max(1, int(_SHIFT_FRACTION * min(images.shape[2:])))
    padded, corners = F.pad(images, 4 * [shift], "replicate"), ((0, 1), (2, 1), (1, 0), (1, 2))
    return [images.flip(3), *(padded[..., y * shift :, x * shift :][..., :height, :width] for y, x in corners)]


class _DecoderHead(nn.Module):
    def __init__(self, generator: Autoencoder) -> None:
        super().__init__()
        self.generator = generator

    def forward(self, features: Tensor) -> Tensor:
        return self.generator.decoder(features.unflatten(1, self.generator.shape))
