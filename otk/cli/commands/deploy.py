"""`otk inspect`, `otk serve` and `otk export`."""

__lazy_modules__ = ["otk.io.export"]

from pathlib import Path
from typing import Literal

from lightning import Trainer

from otk.cli.formatting import Report, create_proxy_report
from otk.cli.resolvers import DEFAULT_PROXY_PATH
from otk.io.export import export
from otk.io.storage import load, read_proxy
from otk.networks.spec import NetworkSpec


def run_inspect(proxy: Path = DEFAULT_PROXY_PATH) -> Report:
    """Show the contents of a proxy file, after verifying its checksum and its chain of receipts.

    Args:
        proxy: The file to read.
    """
    return create_proxy_report(proxy, read_proxy(proxy))


def run_serve(
    trainer: Trainer,
    model: NetworkSpec,
    role: Literal["operator", "provider"] = "operator",
    proxy: Path = DEFAULT_PROXY_PATH,
    provider: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
) -> Report:
    """Serve over HTTP. API tokens come from OTK_PREDICT_TOKEN, OTK_DELETE_TOKEN and OTK_PROVIDER_TOKEN.

    Args:
        role: The operator serves predictions and requests. The provider serves the encoder and head of --model.
        proxy: The operator's file.
        provider: The URL of a provider, which the operator uses instead of local weights.
        host: The address to bind. Any but loopback requires an API token.
        port: The port to bind.
        workers: The number of server processes.
    """
    from otk.serving.server import serve  # needs the extra `serve`, and before Python 3.15 no import is lazy

    serve(role, model, proxy, provider, str(trainer.strategy.root_device), host, port, workers)
    return Report({"status": "stopped"})


def run_export(
    trainer: Trainer, model: NetworkSpec, proxy: Path = DEFAULT_PROXY_PATH, out: Path = Path("model.pt2")
) -> Report:
    """Write the edited model in a format that needs no OTK.

    Args:
        proxy: The file to read.
        out: A .pt2 or .onnx file. If no request awaits a purge, also .pt, .safetensors or a save_pretrained directory.
    """
    proxied = load(proxy, model)
    export(proxied, out)
    return Report({"file": str(out), "classes": proxied.classes, "receipts": len(proxied.proxy.history)})
