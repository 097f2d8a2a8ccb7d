"""Image generators: any encoder and decoder, and a VQ-VAE with a prior over its codes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from otk.errors import OTKError

_SAMPLING_TEMPERATURE = 0.7


class Autoencoder(nn.Module):
    """An image generator for `otk.attach`. `shape` is the shape of one image's latent."""

    has_prior = False

    def __init__(self, encoder: nn.Module, decoder: nn.Module, shape: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.decoder, self.shape = encoder, decoder, tuple(shape)

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(self.encoder(images))

    def compute_losses(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstructions, and any loss besides theirs. A subclass with a prior returns the prior's."""
        if self.has_prior:
            raise OTKError(f"{type(self).__name__} has a prior, so it must override `compute_losses` to train it.")
        return self(images), images.new_zeros(())

    def sample_latents(self, count: int) -> Tensor:
        """Sample `count` latents from the prior. A subclass with a prior overrides this and sets `has_prior`."""
        raise OTKError(f"{type(self).__name__} has no prior to sample from.")

    def sample(self, count: int) -> Tensor:
        """Generate `count` images from the prior."""
        return self.decoder(self.sample_latents(count))


class VQVAE(Autoencoder):
    """diffusers' VQModel, split before its quantizer, with a recurrent prior over its codes.

    Each entry of `widths` after the first halves the resolution.
    """

    has_prior = True
    decoder: Any

    def __init__(
        self, size: int, channels: int, widths: Sequence[int] = (32, 64, 64), depth: int = 4, codes: int = 128
    ) -> None:
        from diffusers import VQModel  # optional, so not at the top: before Python 3.15 that import would be eager

        if size % (stride := 2 ** (len(widths) - 1)):
            raise OTKError(f"With {len(widths)} widths, the image size must be a multiple of {stride}, not {size}.")
        options: dict[str, Any] = {"norm_num_groups": 8, "mid_block_add_attention": False, "num_vq_embeddings": codes}
        blocks = ("DownEncoderBlock2D",) * len(widths), ("UpDecoderBlock2D",) * len(widths)
        model: Any = VQModel(channels, channels, *blocks, tuple(widths), latent_channels=depth, **options)
        nn.init.normal_(model.quantize.embedding.weight, std=0.3)  # the default scale leaves most codes unused
        decoder = _QuantizingDecoder(model.quantize, nn.Sequential(model.post_quant_conv, model.decoder))
        super().__init__(nn.Sequential(model.encoder, model.quant_conv), decoder, (depth, *[size // stride] * 2))
        self.prior = _RecurrentPrior(codes, (size // stride) ** 2)

    def compute_losses(self, images: Tensor) -> tuple[Tensor, Tensor]:
        quantized, commitment_loss, (*_, codes) = self.decoder.quantize(self.encoder(images).float())
        return self.decoder.draw(quantized), commitment_loss + self.prior.compute_loss(codes.view(len(images), -1))

    def sample_latents(self, count: int) -> Tensor:
        return self.decoder.quantize.embedding(self.prior.sample(count)).transpose(1, 2).reshape(count, *self.shape)


class VQGAN(VQVAE):
    """The same network, which `otk fit` trains with an adversarial and a perceptual loss too."""


class _QuantizingDecoder(nn.Module):
    def __init__(self, quantizer: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.quantize, self.draw = quantizer, decoder  # the attribute names are state-dict keys

    def forward(self, latents: Tensor) -> Tensor:
        return self.draw(self.quantize(latents)[0])


class _RecurrentPrior(nn.Module):
    """Predicts each code from the preceding ones in raster order. The attribute names are state-dict keys."""

    def __init__(self, code_count: int, length: int, width: int = 128) -> None:
        super().__init__()
        self.code, self.place = nn.Embedding(code_count, width), nn.Parameter(torch.randn(length, width))
        self.memory, self.choice = nn.GRU(width, width, batch_first=True), nn.Linear(width, code_count)

    def compute_loss(self, codes: Tensor) -> Tensor:
        previous = F.pad(self.code(codes[:, :-1]), (0, 0, 1, 0))
        return F.cross_entropy(self.choice(self.memory(previous + self.place)[0]).transpose(1, 2), codes)

    def sample(self, count: int) -> Tensor:
        codes, state, previous = [], None, self.place.new_zeros(count, 1, self.place.shape[1])
        for position_embedding in self.place:
            output, state = self.memory(previous + position_embedding, state)
            codes.append((self.choice(output[:, 0]).float() / _SAMPLING_TEMPERATURE).softmax(1).multinomial(1))
            previous = self.code(codes[-1])
        return torch.cat(codes, 1)
