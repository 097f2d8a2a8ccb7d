"""What has become of each request in a proxy's history."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from otk.proxy import Proxy
from otk.proxy.ledger import find_acknowledged, get_request_id


@dataclass(frozen=True)
class RequestState:
    """The current state of one request."""

    request_id: str
    reference: str | None
    state: Literal["recorded", "blocked", "removed", "unmatched"]
    """`recorded`: never trained on again. `blocked`: also erased at the output. `removed`: no longer in the model.
    `unmatched`: it named data that the ledger does not list, whatever has become of the rest."""
    awaits_purge: bool
    waiting_seconds: int
    """Since the request, if it awaits a purge, and else 0."""


def describe_requests(proxy: Proxy) -> dict[str, RequestState]:
    """Return the state of each request by id, oldest first."""
    unpurged, blocked = (
        set(map(get_request_id, part)) for part in (proxy.unpurged_requests, find_acknowledged(proxy.history))
    )
    purged = {request_id for entry in proxy.history.purges for request_id in entry["purge"]["requests"]}
    states = {}
    for entry in proxy.history:
        awaits_purge = (request_id := get_request_id(entry)) in unpurged
        if (
            request_id in states
            or entry.get("purge")
            or not ("samples" in entry or awaits_purge or request_id in purged)
        ):
            continue
        state: Literal["recorded", "blocked", "removed", "unmatched"] = "removed"
        if awaits_purge:
            state = "blocked" if request_id in blocked else "recorded"
        elif entry.get("unmatched"):
            state = "unmatched"
        seconds = (datetime.now(UTC) - datetime.fromisoformat(entry["time"])).total_seconds() * awaits_purge
        states[request_id] = RequestState(request_id, entry.get("reference"), state, awaits_purge, max(0, int(seconds)))
    return states
