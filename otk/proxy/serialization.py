"""The proxy file's bytes: safetensors, with the plain values as JSON, and a checksum over both."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from blake3 import blake3
from torch import Tensor

from otk.errors import OTKError
from otk.proxy.base import Proxy, get_proxy_type
from otk.proxy.codebook import Codebook
from otk.proxy.config import ModelMetadata, Settings
from otk.proxy.detectors import Detectors
from otk.proxy.exact import ExactProxy
from otk.proxy.history import BLOCK_LENGTH, History
from otk.proxy.images import ImageProxy
from otk.proxy.knockout import KnockoutProxy
from otk.proxy.language import LanguageProxy
from otk.proxy.ledger import Tombstones
from otk.proxy.migrations import complete_migration, migrate_format_1, migrate_format_2, migrate_format_3
from otk.proxy.packed_matrix import PackedSymmetricMatrix
from otk.proxy.paper import PaperProxy
from otk.proxy.pass_through import BinaryLabelsProxy, CustomLossProxy
from otk.proxy.routing import GroupCounts
from otk.proxy.sample_index import SampleIndex
from otk.proxy.sample_ledger import SampleLedger, SampleRows
from otk.proxy.statistics import Statistics
from otk.proxy.triggers import Triggers
from otk.utilities.messages import wrap_bytes

FORMAT_VERSION = 4
_VALUES, _CHECKSUM = "otk.json", "otk.blake3"


def _map_keys(unrenamed: str = "", **renamed: str) -> dict[str, str]:
    return {key: key for key in unrenamed.split()} | renamed


PROXY_KEYS = _map_keys("settings tombstones ledger history", binding="metadata", members="sample_index")
_TOKEN_KEYS = PROXY_KEYS | _map_keys("codebook statistics", causal="causal_mask")
_RETIRING_KEYS = _TOKEN_KEYS | _map_keys("class_sums retired_cells", retired="retired_mask")
STORED_KEYS: dict[type, dict[str, str]] = {
    Settings: _map_keys("mode tokens width temperature delta epochs reconstruction commitment random_features seed"),
    ModelMetadata: _map_keys(
        "classes weights_digest tolerance head_layers spec task purged_weights is_purged input_shape"
    ),
    SampleIndex: _map_keys(
        "key fingerprints labels requested_classes", witnesses="feature_checksums", sealed="initial_counts"
    ),
    Tombstones: _map_keys("fingerprints labels"),
    SampleLedger: _map_keys("rows states requested_hashes requested_classes untracked_count"),
    SampleRows: _map_keys("contents labels names"),
    Codebook: _map_keys(
        "temperature", centre="center", down="down_projection", lift="inverse_projection", addresses="centroids"
    ),
    Statistics: _map_keys("cells sums", mass="counts", sealed_mass="initial_counts", floor="min_count")
    | {"sealed_token_mass": "initial_token_counts"},
    PackedSymmetricMatrix: _map_keys("size bands"),
    GroupCounts: _map_keys("classes erased", remaining="retained"),
    ExactProxy: PROXY_KEYS | _map_keys("projection class_sums", inverse="inverse_gram", solved="solution"),
    PaperProxy: _TOKEN_KEYS | _map_keys(up="up_projection"),
    KnockoutProxy: _RETIRING_KEYS
    | _map_keys("gains radii guards", centres="class_centers", detail="residual_components"),
    BinaryLabelsProxy: PROXY_KEYS,
    CustomLossProxy: PROXY_KEYS,
    Detectors: _map_keys("weight bias replacement blocked_fractions"),
    Triggers: _map_keys("hashes owners subjects named_fractions"),
    LanguageProxy: PROXY_KEYS | _map_keys("detectors triggers"),
    ImageProxy: _RETIRING_KEYS | _map_keys("squared_radius"),
}
"""For each stored type, from the key in the file to the attribute. A key never changes without a migration."""
_NESTED_TYPES = {
    "settings": Settings,
    "binding": ModelMetadata,
    "members": SampleIndex,
    "tombstones": Tombstones,
    "ledger": SampleLedger,
    "rows": SampleRows,
    "codebook": Codebook,
    "statistics": Statistics,
    "inverse": PackedSymmetricMatrix,
    "guards": GroupCounts,
    "detectors": Detectors,
    "triggers": Triggers,
}


def serialize_proxy(proxy: Proxy) -> bytes:
    """Serialize a proxy in the current format."""
    if type(proxy) not in STORED_KEYS:
        raise OTKError(f"{type(proxy).__name__} cannot be saved: add its keys to {__name__}.STORED_KEYS.")
    entries, blocks = _flatten_entries(proxy), proxy.history.blocks
    entries |= {"history": proxy.history.tail, "history.block_sizes": list(map(len, blocks))}
    entries["history.blocks"] = torch.from_numpy(np.frombuffer(bytearray().join(blocks), np.uint8))
    tensors = {key: value.contiguous() for key, value in entries.items() if isinstance(value, Tensor)}
    values = {"version": FORMAT_VERSION} | {key: value for key, value in entries.items() if key not in tensors}
    tensors[_VALUES] = wrap_bytes(json.dumps(values).encode())
    tensors[_CHECKSUM] = wrap_bytes(_compute_checksum(tensors))
    return safetensors.torch.save(tensors)


@torch.inference_mode(False)
def deserialize_proxy(content: bytes, source: str) -> Proxy:
    """Rebuild a proxy, after checking its version, checksum and receipts. `source` names it in errors."""
    try:
        tensors = safetensors.torch.load(content)
        if _VALUES not in tensors:
            raise ValueError("it is some other safetensors file")
        if tensors.pop(_CHECKSUM).numpy().tobytes() != _compute_checksum(tensors):
            raise ValueError("its checksum does not match")
        entries = json.loads(tensors[_VALUES].numpy().tobytes()) | tensors
        has_erased_vectors = entries["version"] < 3
        for version, migrate in enumerate((migrate_format_1, migrate_format_2, migrate_format_3), 1):
            entries = migrate(entries) if entries["version"] == version else entries
        if entries["version"] == FORMAT_VERSION:
            blocks = [
                block.numpy().tobytes() for block in entries["history.blocks"].split(entries["history.block_sizes"])
            ]
            entries["history"] = History.from_parts(blocks, entries["history"], entries["members.key"])
            proxy = _build_object(get_proxy_type(entries["settings.mode"], entries["binding.task"]), entries)
            return complete_migration(proxy) if has_erased_vectors else proxy
    except (safetensors.SafetensorError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise OTKError(f"{source} is damaged or is no proxy file: {error}.") from error
    raise OTKError(f"{source} has format {entries['version']}, but this OTK reads up to {FORMAT_VERSION}. Upgrade OTK.")


def continues_file(proxy: Proxy, path: Path) -> bool:
    """Whether `path` is an earlier state of `proxy` in the current format. Only the file's plain values are read."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            values = json.loads(file.get_tensor(_VALUES).tobytes())
        length = BLOCK_LENGTH * len(values["history.block_sizes"]) + len(values["history"])
        is_related = (values["version"], values["members.key"]) == (FORMAT_VERSION, proxy.sample_index.key)
        return is_related and proxy.history.starts_with(length, values["history"])
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError):
        return False


def _flatten_entries(stored: Any, prefix: str = "") -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, attribute in STORED_KEYS[type(stored)].items():
        value = getattr(stored, attribute)
        entries |= _flatten_entries(value, f"{key}.") if key in _NESTED_TYPES else {prefix + key: value}
    return entries


def _build_object(stored_type: type, entries: Mapping[str, Any], prefix: str = "") -> Any:
    def read_value(key: str) -> Any:
        return _build_object(_NESTED_TYPES[key], entries, f"{key}.") if key in _NESTED_TYPES else entries[prefix + key]

    return stored_type(**{attribute: read_value(key) for key, attribute in STORED_KEYS[stored_type].items()})


def _compute_checksum(tensors: Mapping[str, Tensor]) -> bytes:
    digest = blake3()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.numpy().reshape(-1).view("u1").data)
    return digest.digest()
