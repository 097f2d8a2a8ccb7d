"""Requests that arrive before there is a proxy to serve them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from otk.data.batches import ITEM_KEYS
from otk.data.identities import SampleScanner
from otk.proxy.sample_index import compute_fingerprints, create_key
from otk.proxy.sample_ledger import hash_names
from otk.tasks.proxied_model import ProxiedModel
from otk.unlearn.request import Request, RequestArguments, normalize_classes
from otk.utilities.distributed import DistributedContext


@dataclass
class PendingRequests:
    """Keeps classes and keyed hashes, never the samples or their names, so that it can go into a checkpoint."""

    requests: list[dict[str, Any]] = field(default_factory=list)
    key: str = field(default_factory=create_key)

    def add_request(self, arguments: RequestArguments, digests: list[bytes]) -> None:
        """Store one more request, whose `arguments` are normalized, and whose samples have these `digests`."""
        request = {
            "classes": [] if arguments.classes is None else normalize_classes(arguments.classes),
            "fingerprints": compute_fingerprints(self.key, digests).unique().tolist(),
            "reference": arguments.reference,
            **{kind: hash_names(self.key, kind, getattr(arguments, kind)).unique().tolist() for kind in ITEM_KEYS},
        }
        if request not in self.requests:
            self.requests.append(request)

    def read_request(
        self, index: int, model: ProxiedModel, scanner: SampleScanner, context: DistributedContext
    ) -> Request:
        """Find a pending request's samples in the training data of `scanner`, and count those that are not there."""
        pending, indices, missing_count = self.requests[index], dict[str, list[int]](), 0
        for kind in ("fingerprints", *ITEM_KEYS):
            requested = trained = torch.tensor(pending.get(kind, []), dtype=torch.int64)
            if len(requested):
                scanner.scan_once()
                is_name = kind in ITEM_KEYS
                trained = (
                    hash_names(self.key, kind, scanner.get_names(kind))
                    if is_name
                    else compute_fingerprints(self.key, scanner.digests)
                )
            indices[kind] = torch.isin(trained, requested).nonzero().flatten().tolist()
            missing_count += int((~torch.isin(requested, trained)).sum())
        if not (any(indices.values()) or pending["classes"]) and missing_count:
            return Request(reference=pending["reference"], missing_count=missing_count)
        samples = scanner.reader.create_subset_loader(indices["fingerprints"]) if indices["fingerprints"] else None
        names = [
            list(map(scanner.get_names(kind).__getitem__, indices[kind])) if indices[kind] else None
            for kind in ITEM_KEYS
        ]
        arguments = RequestArguments(pending["classes"], samples, pending["reference"], *names)
        return replace(Request.from_arguments(model, arguments, context), missing_count=missing_count)

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain values."""
        return {"requests": self.requests, "key": self.key}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Read a state. Checkpoints from the time of format 1 merge all requests into `prints` and `classes`."""
        if "requests" in state:
            return cls(list(state["requests"]), state["key"])
        merged = {"classes": state["classes"], "fingerprints": state["prints"], "reference": None}
        return cls([merged] if state["classes"] or state["prints"] else [], state["key"])
