"""Start a service under uvicorn, in one process or several."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from otk.errors import OTKError
from otk.io.storage import read_proxy
from otk.networks.registry import USER_CODE, resolve_network
from otk.networks.spec import NetworkSpec
from otk.networks.split import find_head, split_network
from otk.serving.client import connect
from otk.serving.operator import create_operator_app
from otk.serving.protocol import LOOPBACK_HOSTS
from otk.serving.provider import create_provider_app
from otk.tasks import TASKS

_CONFIG_VARIABLE = "OTK_SERVE_PLAN"


def serve(
    role: str, spec: NetworkSpec, proxy: Path, provider: str | None, device: str, host: str, port: int, workers: int
) -> None:
    """Serve until the process is told to stop. Tokens come from the environment, which `ps` does not show."""
    token_variable = "OTK_PROVIDER_TOKEN" if role == "provider" else "OTK_PREDICT_TOKEN"
    if host not in LOOPBACK_HOSTS and not os.environ.get(token_variable):
        raise OTKError(f"Serving on {host} rather than on loopback needs a token. Set {token_variable}.")
    if workers < 1 or not 0 <= port < 2**16:
        raise OTKError(f"`workers` must be positive and `port` from 0 to 65535, but they are {workers} and {port}.")
    config = {"role": role, "spec": spec.to_dict(), "proxy": str(proxy), "provider": provider, "device": device}
    app: Any = _create_app(**config)  # also for several workers, to report an error once
    with tempfile.TemporaryDirectory() as directory:
        if workers > 1:
            os.environ[_CONFIG_VARIABLE] = json.dumps(config | {"mirror_path": str(Path(directory, "latest.otk"))})
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // workers)))
            app = f"{__name__}:{create_worker_app.__name__}"
        uvicorn.run(app, host=host, port=port, workers=workers, factory=workers > 1, access_log=False)


def create_worker_app() -> FastAPI:
    """Build the application again in a worker's process."""
    return _create_app(**json.loads(os.environ[_CONFIG_VARIABLE]))


def _create_app(role: Any, spec: Any, proxy: Any, provider: Any, device: Any, mirror_path: Any = None) -> FastAPI:
    network = NetworkSpec(**spec)
    if role == "operator":
        net = connect(provider) if provider else network
        if provider:
            torch.set_num_threads(1)  # its tensors are small, and idle threads spin where a provider may need the cores
        tokens = os.getenv("OTK_PREDICT_TOKEN"), os.getenv("OTK_DELETE_TOKEN")
        return create_operator_app(proxy, net, *tokens, device, mirror_path and Path(mirror_path))
    if not (network.weights or network.pretrained):
        raise OTKError("Name the provider's model with --model.weights FILE.")
    module, built_spec = network.build()
    if not TASKS[built_spec.task].predicts_classes or built_spec.takes_text:
        raise OTKError("A provider serves only classifiers of images or tensors.")
    # Only a proxy file knows the input of the user's own network, unless that is an image of a stated size.
    is_unknown = resolve_network(built_spec.network)[0] is USER_CODE and not network.merge_checkpoint_spec().image_size
    shape = read_proxy(proxy).metadata.input_shape if is_unknown and Path(proxy).is_file() else None
    shape = shape or list(built_spec.preprocessing.shape)
    layers = find_head(module, torch.zeros(2, *shape), optional=True)
    encoder, head = split_network(module, layers)
    token = os.getenv("OTK_PROVIDER_TOKEN")
    return create_provider_app(encoder.to(device), head.to(device), token, shape)
