"""What is fixed when a proxy is attached."""

from dataclasses import dataclass
from typing import Any

from otk.errors import OTKError


@dataclass(frozen=True)
class Settings:
    """The options of `otk.attach`. They are fixed for the life of the proxy.

    Args:
        mode: knockout erases classes and groups from any model; paper reproduces One-Turn Knockout; exact erases
            any samples, on an encoder that never trained on them.
        tokens: Size of the codebook. Default: a fifth of the samples, up to 2,048 or four per class.
        width: Dimension of the codebook's embedding space.
        temperature: τ, as a multiple of the mean squared distance to the nearest centroid. Default: 1 in paper mode,
            else 0.1.
        delta: δ. A codebook token is causal when the erased data uses it this many times more than the retained data.
        epochs: Epochs of post-training on the cached features. Default: 1 in paper mode, else 0.
        reconstruction: λ_rec, the weight of the reconstruction loss in post-training.
        commitment: λ_com, the weight of the commitment loss.
        random_features: In exact mode, the number of random features that are appended to the encoder's.
        seed: For every random choice.
    """

    mode: str = "knockout"
    tokens: int | None = None
    width: int = 128
    temperature: float | None = None
    delta: float = 1.5
    epochs: int | None = None
    reconstruction: float = 1.0
    commitment: float = 0.25
    random_features: int = 2560
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("tokens", "width", "temperature", "delta"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise OTKError(f"`{name}` must be positive, but is {value}.")
        for name in ("epochs", "reconstruction", "commitment", "random_features", "seed"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise OTKError(f"`{name}` must not be negative, but is {value}.")


@dataclass(frozen=True)
class ModelMetadata:
    """Identifies the model that a proxy was attached to."""

    classes: list[str]
    weights_digest: str
    tolerance: float
    """The largest change of a sample's feature checksum that rounding in the encoder explains."""
    head_layers: list[int] | None
    """The indices of the affine layers that form the head. None for a pair (encoder, head)."""
    spec: dict[str, Any] | None
    """A `NetworkSpec`, if the network can be built from its name."""
    task: str
    purged_weights: str | None = None
    """The path of the checkpoint that holds these weights, if a purge made them and they have been saved."""
    is_purged: bool = False
    """Whether a purge made these weights."""
    input_shape: list[int] | None = None
    """The shape of one input, if that is a tensor of real numbers."""
