"""Track which weights are published, and therefore not trained on the user's data."""

from torch import nn

from otk.errors import OTKError
from otk.networks.split import hash_tensors

_PUBLISHED_DIGESTS: set[str] = set()


def register_published_weights(network: nn.Module) -> None:
    """Record weights that OTK loaded from a hub. They are identified by value, so any later change is detected."""
    _PUBLISHED_DIGESTS.update(hash_tensors(network))


def is_published(network: nn.Module) -> bool:
    """Whether `network` has weights, and all of them are registered."""
    return bool(digests := set(hash_tensors(network))) and digests <= _PUBLISHED_DIGESTS


def require_published_weights(encoder: nn.Module, is_being_trained: bool = False) -> None:
    """Raise an OTKError unless all weights of `encoder` are registered and frozen, as exact mode requires."""
    if is_being_trained or not is_published(encoder):
        raise OTKError(
            "Exact mode needs an encoder that never trained on this data, or its weights keep what is erased. OTK can "
            "assume that only of published weights which it loaded itself (`pretrained`), and which have not changed. "
            "If this encoder saw only other data, set `trained_on_other_data`."
        )
