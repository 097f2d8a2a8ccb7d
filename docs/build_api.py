"""Generate the API reference from the docstrings, and fail if it lacks a public name. Usage: build_api.py OUTPUT."""

import importlib
import sys
from pathlib import Path

import pdoc
from bs4 import BeautifulSoup

PACKAGES = (
    "otk",
    "otk.callbacks",
    "otk.data",
    "otk.metrics",
    "otk.proxy",
    "otk.tasks",
    "otk.unlearn.erasers",
    "otk.unlearn.methods",
)
"""Their `__all__` is public."""
OTHER_NAMES = {
    "otk.errors": ["Unavailable"],
    "otk.metrics.language": ["extraction_strength", "forget_quality", "min_k_score", "model_utility", "truth_ratio"],
    "otk.networks.registry": ["NETWORKS", "RegisteredNetwork"],
    "otk.proxy.config": ["Settings"],
    "otk.serving.client": ["connect"],
    "otk.unlearn.ascent": ["ascend"],
    "otk.unlearn.audit.base": ["Auditor"],
    "otk.unlearn.audit.report": ["AuditReport"],
    "otk.unlearn.methods": ["Job", "Method"],
    "otk.unlearn.receipt": ["Check", "Cost", "PurgeRecord"],
}
"""The names that the manual relies on, by module, whatever `__all__` says."""


def resolve_public_names() -> dict[str, list[str]]:
    """Return the public names by module. It resolves lazy imports, since pdoc reads a module's `__dict__`."""
    public_names = dict(OTHER_NAMES)
    for package_name in PACKAGES:
        package = importlib.import_module(package_name)
        vars(package).update({name: getattr(package, name) for name in package.__all__})
        public_names[package_name] = [*package.__all__, *OTHER_NAMES.get(package_name, ())]
    return public_names


def find_missing_names(public_names: dict[str, list[str]], output_directory: Path) -> list[str]:
    """Return the names whose page has no section for them."""
    missing_names = []
    for module_name, names in public_names.items():
        page = BeautifulSoup((output_directory / f"{module_name.replace('.', '/')}.html").read_text(), "html.parser")
        missing_names += [f"{module_name}.{name}" for name in names if not page.find("section", id=name)]
    return missing_names


def build_reference(output_directory: Path) -> None:
    public_names = resolve_public_names()
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*public_names, output_directory=output_directory)
    if missing_names := find_missing_names(public_names, output_directory):
        raise SystemExit(f"The API reference lacks {', '.join(missing_names)}.")


if __name__ == "__main__":
    build_reference(Path(sys.argv[1]))
