"""Lightning callbacks that attach, erase and audit inside a run."""

from otk.callbacks.attach import Attach
from otk.callbacks.audit import Audit
from otk.callbacks.erasure import Erasure
from otk.callbacks.exclusion import ExcludeErased

__all__ = ["Attach", "Audit", "Erasure", "ExcludeErased"]
