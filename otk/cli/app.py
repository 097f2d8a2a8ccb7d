"""The LightningCLI, which derives a command's options from the signature of its function."""

import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from dataclasses import fields, is_dataclass, replace
from inspect import signature
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from blake3 import blake3
from jsonargparse import Namespace, lazy_instance
from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import otk.data
from otk.cli.arguments import collect_model_options, enable_shell_syntax
from otk.cli.formatting import print_report
from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.utilities.trainer import get_trainer_defaults, isolate_trainer

_SHARED_MODULES = {"add": "unlearn", "validate": "evaluate", "test": "evaluate", "predict": "evaluate"}
_SHARED_MODULES |= {"inspect": "deploy", "serve": "deploy", "export": "deploy"}
_NESTED_GROUPS = ("model", "training")
_ALLOCATOR_WARMUP_BYTES = 31 * 2**20


class App(LightningCLI):
    """Parses the arguments of the function `run_<command>` in `otk.cli.commands`.

    The function's parameters become options. So do the fields of its dataclass parameters, with a prefix for those in
    `_NESTED_GROUPS`. It may also declare `data`, `trainer` and `trainer_options`.
    """

    def __init__(self, command: str, description: str, args: list[str]) -> None:
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", r"\s*Changing class_path")  # concerns only jsonargparse 5
        warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
        self.is_fit = command == "fit"
        self.function = resolve_name(f"otk.cli.commands.{_SHARED_MODULES.get(command, command)}:run_{command}")
        self.types = {name: parameter.annotation for name, parameter in signature(self.function).parameters.items()}
        self.groups = {name: self.types[name] for name in self.types if is_dataclass(self.types[name])}
        super().__init__(
            trainer_defaults=get_trainer_defaults() | {"max_epochs": 10, "logger": self.is_fit},
            seed_everything_default=0,
            save_config_callback=SaveConfigCallback if self.is_fit else None,
            # Without a logger it is written to the working directory, where config.yaml may be the user's own.
            save_config_kwargs={"overwrite": True, "config_filename": "otk-last-fit.yaml"},
            parser_kwargs={"prog": f"otk {command}", "description": description},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=collect_model_options(args, [field.name for field in fields(NetworkSpec)]),
            run=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", type=bool, default=False, help="Print the result as JSON.")
        parser.add_function_arguments(self.function, skip={"data", "trainer", "trainer_options", *self.groups})
        for name, group in self.groups.items():
            parser.add_class_arguments(group, name if name in _NESTED_GROUPS else None)
        if "model" in self.types and "--ckpt_path" not in parser._option_string_actions:
            parser.add_argument("--ckpt_path", type=Path | None, help="A checkpoint that overrides --model.weights.")
        if "data" in self.types:
            # jsonargparse finds a subclass by name only once it is imported, and otk.data imports lazily.
            data_types = {name: getattr(otk.data, name) for name in otk.data.__all__}
            parser.add_subclass_arguments(self.types["data"], "data", default=lazy_instance(data_types["ImageFolder"]))
        if "trainer" in self.types:
            parser.add_lightning_class_args(self.trainer_class, "trainer")
            parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        enable_shell_syntax(parser)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Keep the options first: a Trainer adds its own callbacks to the list that it is given."""
        options = vars(self.config_init.get("trainer", Namespace()))
        self.trainer_options = {
            name: list(value) if isinstance(value, list) else value for name, value in options.items()
        }
        return super().instantiate_trainer(**kwargs)

    def run_command(self) -> bool:
        """Print the command's result to standard output, and return whether it succeeded."""
        options = dict(vars(self.config_init))
        options |= {"trainer": self.trainer, "trainer_options": self.trainer_options}
        for name, group in self.groups.items():
            if name not in _NESTED_GROUPS:
                options[name] = group(**{field.name: options[field.name] for field in fields(group)})
        if "model" in options:  # classes among its options stay names, so that files can store them
            options["model"] = replace(options["model"], options=self.config.as_dict()["model"]["options"])
        if not self.is_fit and options.get("ckpt_path"):
            options["model"] = replace(options["model"], weights=options["ckpt_path"])
        isolate_trainer(self.trainer, self._get_requeue_path())
        # After freeing a block of under 32 MiB, glibc reuses blocks up to that size instead of unmapping each batch.
        bytes(_ALLOCATOR_WARMUP_BYTES)
        with redirect_stdout(sys.stderr):  # Lightning's progress bars would otherwise mix with the result
            try:
                report = self.function(**{name: options[name] for name in self.types})
            except MisconfigurationException as error:  # such as a data module without the loader for this command
                raise OTKError(str(error)) from error
        if self.trainer.is_global_zero:
            print_report(report, options["json"])
        return report.succeeded

    def _get_requeue_path(self) -> Path | None:
        """Name the checkpoint from which `fit` resumes: only the same SLURM job with the same options finds it."""
        if not self.is_fit or "SLURM_JOB_ID" not in os.environ:
            return None
        digest = blake3(self.parser.dump(self.config).encode()).hexdigest(8)
        return Path(self.trainer.default_root_dir, f"requeue-{os.environ['SLURM_JOB_ID']}-{digest}.ckpt")
