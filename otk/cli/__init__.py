"""The `otk` command. This module stays light, so that `otk --help` does not wait for torch."""

import gc
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path

from otk.errors import OTKError, create_unknown_name_error

COMMANDS = {
    "fit": "Train a model, with or without some of the data.",
    "attach": "Attach a proxy to a trained model, and save it.",
    "unlearn": "Erase classes or samples from a proxy file.",
    "purge": "Remove what was erased from the weights.",
    "add": "Add training samples to a proxy in exact mode.",
    "validate": "Measure accuracy on the validation data.",
    "test": "Measure accuracy on the test data.",
    "predict": "Classify images or texts.",
    "audit": "Show whether models forgot, compared with a retrained reference.",
    "benchmark": "Compare methods over requests and seeds.",
    "inspect": "Show what a proxy file contains, and its receipts.",
    "serve": "Serve predictions and requests, or an encoder and head, over HTTP.",
    "export": "Write the edited model in a format that needs no OTK.",
    "demo": "Train, erase, purge and audit on handwritten digits.",
}
BAD_INPUT, NOT_ERASED, TERMINATED = 2, 3, 128 + signal.SIGTERM
_EXTRAS = dict.fromkeys(("fastapi", "httpx", "tenacity", "uvicorn"), "serve") | {"pyarrow": "parquet"}
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "onnx")
_LAZY_IMPORTERS = ("torchmetrics", "scipy.signal")  # torchmetrics always loads scipy.signal
_LAZY_PACKAGES = ("matplotlib", "scipy", "torchmetrics", "torchvision", "transformers")


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. Exits with 2 on bad input, 3 when data is not shown to be erased, and 143 on SIGTERM."""
    args = list(sys.argv[1:] if argv is None else argv)
    if not args or args[0] in ("-h", "--help"):
        summaries = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: otk COMMAND [OPTIONS]\n\n{summaries}\n\n`otk COMMAND --help` lists a command's options.")
        return
    try:
        if args[0] not in COMMANDS:
            raise create_unknown_name_error("command", args[0], COMMANDS)
        with nullcontext() if args[0] == "serve" else _exit_on_sigterm():  # uvicorn shuts down gracefully
            _import_lightning()
            if str(Path.cwd()) not in sys.path:  # last, so that the user's files shadow no library
                sys.path.append(str(Path.cwd()))
            # Parsing imports and instantiates the user's classes, whose output must not mix with JSON.
            with redirect_stdout(sys.stderr) if "--json" in args and "--help" not in args else nullcontext():
                app = import_module("otk.cli.app").App(args[0], COMMANDS[args[0]], args[1:])
            succeeded = app.run_command()
    except OTKError as error:
        # A DataLoader worker wraps its error in a traceback, of which only the end concerns the user.
        print(f"error: {str(error).rsplit('OTKError: ', 1)[-1].strip()}", file=sys.stderr)
        raise SystemExit(BAD_INPUT) from None
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(error.name or "")):
            raise
        print(f"error: this command requires {error.name}: pip install 'otk-unlearn[{extra}]'", file=sys.stderr)
        raise SystemExit(BAD_INPUT) from None
    if not succeeded:
        raise SystemExit(NOT_ERASED)


def _import_lightning() -> None:
    """torchmetrics imports every library that any of its metrics uses. Defer those imports until their first use."""
    if sys.version_info >= (3, 15) and "lightning" not in sys.modules:
        sys.set_lazy_imports_filter(
            lambda importer, name, _: str(importer).startswith(_LAZY_IMPORTERS) and name.startswith(_LAZY_PACKAGES)
        )
        sys.set_lazy_imports("all")
        gc.disable()  # imports allocate many objects and free few
        for name in ("lightning", "torchmetrics.functional.image", "torchmetrics.classification.stat_scores"):
            import_module(name)
        gc.enable()
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM, so that locks, temporary files and workers are released."""
    is_terminated = False

    def raise_exit(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        raise SystemExit(TERMINATED)

    previous_handler = signal.signal(signal.SIGTERM, raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if is_terminated:  # also if a library discarded or wrapped the handler's exception
            raise SystemExit(TERMINATED)
