"""Build a network from the user's own function or LightningModule class."""

import inspect
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser
from lightning import LightningModule

from otk.errors import OTKError
from otk.networks.image_classifiers import BuildArguments, BuiltNetwork


def is_module_class(name: str) -> bool:
    """Whether `package.module:name` is a LightningModule, which brings its own outputs and training."""
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OTKError(f"Cannot import {name!r} from the working directory or an installed package: {error}") from error
    return isinstance(target, type) and issubclass(target, LightningModule)


def build_user_network(args: BuildArguments) -> BuiltNetwork:
    """Call a function with `num_classes`, or a LightningModule's constructor with its options alone."""
    target = pkgutil.resolve_name(args.name)
    if not is_module_class(args.name):
        return BuiltNetwork(target(num_classes=args.class_count, **args.options))
    if not names_code(args.options):
        return BuiltNetwork(target(**args.options))
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(target, "model", fail_untyped=False)
    try:
        return BuiltNetwork(parser.instantiate_classes(parser.parse_object({"model": args.options})).model)
    except ArgumentError as error:
        raise OTKError(f"Bad arguments for {args.name}: {error}") from error


def read_hyperparameters(name: str, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments that `save_hyperparameters` stored, if they are plain values."""
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    stored = dict(checkpoint.get("hyper_parameters") or {})
    options = {key: value for key, value in stored.items() if key in parameters or (takes_any and key[0] != "_")}
    return {key: value for key, value in options.items() if _is_json(value) and not names_code(value)}


def names_code(value: Any) -> bool:
    """Whether `value` holds a `class_path`, which makes jsonargparse import and instantiate that class."""
    if isinstance(value, Mapping):
        return "class_path" in value or any(map(names_code, value.values()))
    return isinstance(value, list | tuple) and any(map(names_code, value))


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True
