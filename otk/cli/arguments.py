"""Parser actions for `--flag`, `--classes a b`, `--data DIRECTORY` and `--config RECIPE`."""

import json
import re
from argparse import Action, ArgumentParser
from collections.abc import Callable, Collection
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import yaml
from jsonargparse import get_loader

from otk.data.manifests import read_text
from otk.errors import OTKError, create_unknown_name_error

_LIST_OPTIONS = {"classes", "samples", "ids", "subjects", "attributes", "inputs", "unlearned", "reference"}
_LIST_OPTIONS |= {"model.classes", "model.mean", "model.std"}


class _ForwardingAction(Action):
    """Converts an option and its values, and calls the typed action, which also validates config files."""

    def __init__(self, target: Action, convert: Callable[[str, Any], tuple[str, str]], nargs: str | None = None):
        super().__init__(target.option_strings, target.dest, nargs)
        self.target, self.convert, self.is_repeated = target, convert, False

    def __call__(self, parser: ArgumentParser, namespace: Any, values: Any, option_string: Any = None) -> None:
        option, value = self.convert(option_string, values)
        self.target(parser, namespace, value, f"{option}+" if self.is_repeated else option)
        self.is_repeated = self.nargs == "+"  # jsonargparse appends to a list if the option ends in +


def enable_shell_syntax(parser: ArgumentParser) -> None:
    """Adapt the actions of `parser`. jsonargparse has no `nargs` for options that it derives from signatures."""
    actions = parser._option_string_actions
    for option, action in list(actions.items()):
        annotation = getattr(action, "_typehint", None)
        if bool in (annotation, *get_args(annotation)) or option in ("--data", "--method"):
            action.nargs, action.const = "?", "true"  # the actions of --data and --method also parse --data.augment
        elif option.removeprefix("--") in _LIST_OPTIONS and annotation != str | None:
            actions[option] = _ForwardingAction(action, _convert_list, "+")
    actions["-c"] = actions["--config"] = _ForwardingAction(actions["--config"], _convert_config)
    if model_action := actions.get("--model"):
        actions["--model"] = _ForwardingAction(model_action, _convert_model)
    if data_action := actions.get("--data"):
        actions["--data"] = _ForwardingAction(data_action, _convert_data)
        for name in ("exclude", "exclude_samples", "init_args.exclude", "init_args.exclude_samples"):
            actions[f"--data.{name}"] = _ForwardingAction(data_action, _convert_list, "+")


def _convert_list(option: str, values: list[str]) -> tuple[str, str]:
    is_literal = values[0].startswith("[") and values[-1].endswith("]")
    return option, " ".join(values) if is_literal else json.dumps(values, ensure_ascii=False)


def _convert_data(option: str, value: str) -> tuple[str, str]:
    is_path = not value.startswith("{") and ("/" in value or Path(value).is_dir())
    return "--data.root" if is_path else option, value


def _convert_model(option: str, value: str) -> tuple[str, str]:
    model = _parse_yaml(_read_config(value), value) if value.startswith("{") or Path(value).is_file() else value
    return option, json.dumps(_convert_class_path(model), ensure_ascii=False)


def _convert_class_path(model: Any) -> Any:
    """Rewrite Lightning's form of a model, a class path with `init_args`, as the fields of a `NetworkSpec`."""
    model = {"class_path": model} if isinstance(model, str) else model
    if not (isinstance(model, dict) and "class_path" in model):
        return model
    module_name, _, class_name = str(model.pop("class_path")).replace(":", ".").rpartition(".")
    if not module_name:
        raise OTKError(f"--model takes a class path such as my.Module, not {class_name!r}. Use --model.network.")
    options = (model.pop("init_args", None) or {}) | (model.pop("dict_kwargs", None) or {})
    return {"network": f"{module_name}:{class_name}", **({"options": options} if options else {}), **model}


def _read_config(value: str) -> str:
    return value if value.startswith("{") else read_text(Path(value))  # jsonargparse reads only UTF-8


def _parse_yaml(text: str, source: str) -> Any:
    try:
        return get_loader("yaml")(text)
    except yaml.YAMLError as error:
        raise OTKError(f"{source} is not valid YAML: {error}") from error


def collect_model_options(args: list[str], spec_fields: Collection[str]) -> list[str]:
    """Move `--model.NAME VALUE` and `--model.init_args.NAME VALUE` into `options`, if `--model` names a class."""
    if not any(arg.partition("=")[0] == "--model" for arg in args):
        return args

    def convert_option(arg: str) -> str:
        match = re.fullmatch(r"--model\.(init_args\.)?(\w+)(.*)", arg, re.DOTALL)
        return f"--model.options.{match[2]}{match[3]}" if match and (match[1] or match[2] not in spec_fields) else arg

    return list(map(convert_option, args))


def _convert_config(option: str, value: str) -> tuple[str, str]:
    if value.startswith("{") or Path(value).is_file() or Path(value).suffix:
        config = _parse_yaml(text := _read_config(value), value)
        if isinstance(config, dict) and (model := _convert_class_path(config.get("model"))) is not config.get("model"):
            text = json.dumps(config | {"model": model}, ensure_ascii=False, default=str)
        return option, text
    recipes = {Path(file.name).stem: file for file in files("otk.configs").iterdir() if file.name.endswith(".yaml")}
    if value not in recipes:
        raise create_unknown_name_error("recipe", value, sorted(recipes))
    return option, str(recipes[value])
