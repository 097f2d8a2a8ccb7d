"""What a request did, and what the check after it showed."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from otk.proxy.ledger import get_timestamp

Status = Literal["erased", "partial", "ineffective", "recorded", "unchanged"]
Scope = Literal["output", "weights", "exact"]

ERASED_THRESHOLD, PARTIAL_THRESHOLD = 0.99, 0.1
"""The fraction of the checked inputs that each status requires."""


@dataclass(frozen=True)
class Check:
    """Measured on the edited model."""

    basis: str
    """What was checked, in words."""
    inputs: int
    forgotten: float
    """The fraction of those inputs that passed."""
    retained_changed: float | None = None
    """The fraction of synthetic retained features that were classified correctly before the request and not after."""
    still_recognised: float = 0.0
    """The fraction of the samples of retained classes that are still given their label."""

    @property
    def status(self) -> Status:
        # A retrained model may recognize a group too, but only a reference can show that, so nothing is claimed.
        if self.forgotten >= ERASED_THRESHOLD and self.still_recognised <= 1 - ERASED_THRESHOLD:
            return "erased"
        return "partial" if self.forgotten >= PARTIAL_THRESHOLD else "ineffective"


NO_MATCH = Check("a match among the training samples", 0, 0.0)


@dataclass(frozen=True)
class Cost:
    """The effect of a request on one retained class."""

    samples: int
    degraded_fraction: float | None
    """The fraction of its synthetic features that become misclassified. None in exact mode."""


@dataclass(frozen=True)
class PurgeRecord:
    """What a purge covered, what it cost, and the evidence of its check."""

    requests: list[str]
    """The ids of the requests whose data it removed."""
    method: str
    """`rotation`, `retraining` from the initial weights, or `refit` of an exact proxy."""
    epochs: float
    """The passes over the retained data, in all attempts."""
    samples: int
    """The number of retained samples."""
    skipped: int
    """The samples of the data that were not trained on, since they are erased or the ledger does not list them."""
    evidence: dict[str, float] = field(default_factory=dict)
    """The measurements of the check, by name."""
    has_initial: bool = False
    """Whether it was given `initial`, which every later purge then needs too."""


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The outcome of one request. It holds counts and class names, and nothing of the erased samples."""

    status: Status
    message: str = ""
    mode: str
    scope: Scope
    """`output`: the weights still hold the data. `weights`: a purge removed it, as far as its check shows. `exact`: the
    model equals one that was built without it."""
    request_id: str
    """Random. A retry gets the id of the first attempt."""
    reference: str | None
    """The caller's own name for the request, such as a ticket number."""
    classes: list[str]
    """The classes that the request named."""
    samples: int
    """The number of samples that it named: the sum of the next three counts. An unknown subject counts as one."""
    matched: int
    already_erased: int
    unmatched: int
    """The samples that are neither held nor erased. They may be altered copies of samples that are still held."""
    removed: int
    """The number of training samples that left the statistics, including duplicates and those of `classes`."""
    sample_classes: list[str]
    """The classes of the matched and the already erased samples."""
    classes_erased: list[str]
    """The classes that became erased."""
    undone_requests: list[str]
    """The ids of earlier `ok` requests whose data this request causes to be recognized again."""
    causal_tokens: int
    retired_tokens: int
    """Both token counts are those that this request added."""
    check: Check
    awaiting_purge: int = 0
    """The samples that it named without their data, and that are therefore recorded but not blocked."""
    purge: PurgeRecord | None = None
    """Only in the receipt of a purge."""
    seconds: float = 0.0
    dry_run: bool = False
    time: str = field(default_factory=get_timestamp)
    costs: dict[str, Cost] = field(default_factory=dict)
    """In a dry run, the cost for each retained class that has one."""

    @property
    def ok(self) -> bool:
        """Whether all that the request named is erased, to the receipt's `scope`, and all earlier erasures hold."""
        return self.check.status == "erased" and not (self.unmatched or self.awaiting_purge or self.undone_requests)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable values."""
        return asdict(self) | {"ok": self.ok}
