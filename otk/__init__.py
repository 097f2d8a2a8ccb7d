"""Make a trained model forget in milliseconds, and show whether it really did."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

# In a checkout this directory lacks the subpackages that are beside it, and finds them in the installed copy.
__path__ = extend_path(__path__, __name__)
__version__ = "0.1.0"

if TYPE_CHECKING:
    from otk.errors import OTKError
    from otk.factory import attach
    from otk.io.export import export
    from otk.io.storage import editing, load, save
    from otk.networks.autoencoder import Autoencoder
    from otk.networks.language_model import LanguageModel
    from otk.networks.spec import NetworkSpec
    from otk.networks.text_encoder import TextEncoder
    from otk.serving.client import connect as connect  # not in __all__, since it needs the extra `serve`
    from otk.tasks.classifier import Classifier
    from otk.tasks.proxied_model import ProxiedModel
    from otk.tasks.training import Training
    from otk.unlearn.api import add, forget
    from otk.unlearn.audit.api import audit
    from otk.unlearn.audit.extraction import extract
    from otk.unlearn.audit.features import Features
    from otk.unlearn.audit.image_generation import audit_generator
    from otk.unlearn.audit.language import audit_language
    from otk.unlearn.exclusion import filter_erased
    from otk.unlearn.purge.api import purge, unwrap
    from otk.unlearn.receipt import Receipt

__all__ = ["attach", "forget", "add", "save", "load", "editing", "export", "Receipt", "OTKError"]  # noqa: RUF022
__all__ += ["filter_erased", "purge", "unwrap"]
__all__ += ["Features", "audit", "audit_generator", "audit_language", "extract"]
__all__ += ["Autoencoder", "Classifier", "LanguageModel", "NetworkSpec", "ProxiedModel", "TextEncoder", "Training"]

_NAMES_BY_MODULE = {
    "errors": "OTKError",
    "factory": "attach",
    "io.export": "export",
    "io.storage": "editing load save",
    "networks.autoencoder": "Autoencoder",
    "networks.language_model": "LanguageModel",
    "networks.spec": "NetworkSpec",
    "networks.text_encoder": "TextEncoder",
    "serving.client": "connect",
    "tasks.classifier": "Classifier",
    "tasks.proxied_model": "ProxiedModel",
    "tasks.training": "Training",
    "unlearn.api": "add forget",
    "unlearn.audit.api": "audit",
    "unlearn.audit.extraction": "extract",
    "unlearn.audit.features": "Features",
    "unlearn.audit.image_generation": "audit_generator",
    "unlearn.audit.language": "audit_language",
    "unlearn.exclusion": "filter_erased",
    "unlearn.purge.api": "purge unwrap",
    "unlearn.receipt": "Receipt",
}


def __getattr__(name: str) -> Any:
    """Import on first use: `otk --help` and loader workers must not wait for Lightning, or need an extra."""
    if not (module := next((module for module, names in _NAMES_BY_MODULE.items() if name in names.split()), None)):
        raise AttributeError(f"module 'otk' has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"otk.{module}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
