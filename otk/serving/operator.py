"""The operator's service: predictions through a proxy file, and requests that edit it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
from fastapi import FastAPI, File, Query, Response
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, StrictInt, StrictStr
from torch import Tensor
from torch.utils.data import TensorDataset

from otk.errors import OTKError
from otk.networks.spec import NetworkSpec
from otk.networks.split import Network
from otk.serving import middleware, protocol
from otk.serving.batching import PredictionBatcher
from otk.serving.middleware import BoundedExecutor, TensorBody, TensorResponse, read_batch, read_images, require_token
from otk.serving.model_store import ModelStore
from otk.tasks import get_task
from otk.tasks.proxied_model import ProxiedModel
from otk.tasks.targets import TargetTask
from otk.unlearn.api import forget
from otk.unlearn.receipt import Receipt
from otk.unlearn.request_states import RequestState, describe_requests

ImageFiles = Annotated[list[bytes], File(min_length=1)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelled dry_run must not erase


class Options(_StrictModel):
    dry_run: bool = False
    reference: str | None = Field(None, description="Your name for the request, such as a ticket number")


class ClassRequest(_StrictModel):
    classes: list[StrictStr | StrictInt] = Field(min_length=1, max_length=100_000, description="Names or indices")


class IdRequest(_StrictModel):
    ids: list[StrictStr | StrictInt] = Field(min_length=1, max_length=100_000)


class SubjectRequest(_StrictModel):
    subjects: list[StrictStr | StrictInt] = Field(min_length=1, max_length=100_000)


class TextRequest(_StrictModel):
    texts: list[Annotated[str, Field(max_length=1_000_000)]] = Field(min_length=1)


class RowRequest(_StrictModel):
    rows: list[list[FiniteFloat]] = Field(min_length=1)


class Outcome(BaseModel):
    ok: bool = Field(description="Whether all that the request named is shown to be erased")
    receipt: Receipt


def create_operator_app(
    path: str | Path,
    net: Network | NetworkSpec | None = None,
    predict_token: str | None = None,
    delete_token: str | None = None,
    device: torch.device | str = "cpu",
    mirror_path: Path | None = None,
) -> FastAPI:
    """Create the ASGI application. `net` is as for `otk.load`. Without `delete_token`, requests are refused."""
    if delete_token and delete_token == predict_token:
        raise OTKError("`delete_token` must differ from `predict_token`.")
    store = ModelStore(path, net, device, mirror_path)
    task, spec = get_task(initial_model := store.get_model()), initial_model.spec
    if not (task.predicts_classes or isinstance(task, TargetTask)):
        raise OTKError("Language models and image generators are not served over HTTP.")
    preprocessing, shape, takes_text = initial_model.preprocessing, initial_model.input_shape, spec and spec.takes_text
    del initial_model  # its weights must not outlive a purge
    app = middleware.create_app("OTK operator", predict_token)
    batcher, edit_executor = PredictionBatcher(store.get_model), BoundedExecutor(1)
    predict_auth = require_token(predict_token, "OTK_PREDICT_TOKEN")
    delete_auth = require_token(delete_token, "OTK_DELETE_TOKEN", required=True)

    async def compute_logits(read_inputs: Callable[[], Any]) -> tuple[ProxiedModel, Tensor]:
        def read_valid_inputs() -> Any:
            if isinstance(inputs := read_inputs(), Tensor) == bool(takes_text):
                raise OTKError(f"The model takes {'texts' if takes_text else 'numbers or images'}.")
            return inputs

        return await batcher.predict_inputs(read_valid_inputs)

    async def predict_inputs(read_inputs: Callable[[], Any]) -> list[dict[str, Any]]:
        model, logits = await compute_logits(read_inputs)
        return task.describe_outputs(logits, model.classes)

    async def erase_data(options: Options, inputs: Callable[[], Tensor] | None = None, **names: Any) -> Outcome:
        def edit_proxy() -> Outcome:
            samples = TensorDataset(inputs()) if inputs else None
            with store.edit_model() as model:
                receipt = forget(model, samples=samples, reference=options.reference, dry_run=options.dry_run, **names)
            return Outcome(ok=receipt.ok, receipt=receipt)

        return await edit_executor(edit_proxy)

    @app.get("/health")
    def get_health() -> dict[str, str]:
        """Whether the proxy file can be read, and has every erasure that the server has seen."""
        store.refresh()  # a conflict answers 200, since a supervisor's restart would lose those erasures
        return {"status": "conflict", "detail": store.conflict} if store.conflict else {"status": "ok"}

    @app.get("/classes", dependencies=predict_auth)
    def get_classes() -> list[str]:
        """The class names, in the order of the logits."""
        return store.get_model().classes

    @app.post("/predictions/pictures", dependencies=predict_auth)
    async def predict_images(pictures: ImageFiles) -> list[dict[str, Any]]:
        """The likeliest class of each image, and its probability."""
        return await predict_inputs(lambda: read_images(pictures, preprocessing))

    @app.post("/predictions/texts", dependencies=predict_auth)
    async def predict_texts(request: TextRequest) -> list[dict[str, Any]]:
        """Like /predictions/pictures, for a model that takes texts."""
        middleware.require_batch_limit(len(request.texts))
        return await predict_inputs(lambda: request.texts)

    @app.post("/predictions/rows", dependencies=predict_auth)
    async def predict_rows(request: RowRequest) -> list[dict[str, Any]]:
        """Like /predictions/pictures, for a model that takes a row of numbers."""
        return await predict_inputs(lambda: middleware.read_rows(request.rows, shape))

    @app.post("/predictions/tensors", dependencies=predict_auth, response_class=TensorResponse)
    async def predict_tensors(body: TensorBody) -> Response:
        """From preprocessed inputs to logits, as the tensor outputs."""
        _, logits = await compute_logits(lambda: read_batch(body, shape))
        return TensorResponse(protocol.pack_tensor("outputs", logits))

    @app.post("/requests/classes", dependencies=delete_auth)
    async def erase_classes(request: ClassRequest, options: Annotated[Options, Query()]) -> Outcome:
        """Erase classes. The response is sent once the change is on disk. This cannot be undone."""
        return await erase_data(options, classes=request.classes)

    @app.post("/requests/ids", dependencies=delete_auth)
    async def erase_ids(request: IdRequest, options: Annotated[Options, Query()]) -> Outcome:
        """Record samples by id, like /requests/classes. The request is `ok` only once a purge has removed them."""
        return await erase_data(options, ids=request.ids)

    @app.post("/requests/subjects", dependencies=delete_auth)
    async def erase_subjects(request: SubjectRequest, options: Annotated[Options, Query()]) -> Outcome:
        """Record all samples of these subjects, like /requests/ids."""
        return await erase_data(options, subjects=request.subjects)

    @app.get("/requests", dependencies=delete_auth)
    def get_requests() -> list[RequestState]:
        """What has become of each request, oldest first."""
        return list(describe_requests(store.get_model().proxy).values())

    @app.post("/requests/pictures", dependencies=delete_auth)
    async def erase_images(pictures: ImageFiles, options: Annotated[Options, Query()]) -> Outcome:
        """Erase training images, like /requests/classes."""
        return await erase_data(options, inputs=lambda: read_images(pictures, preprocessing))

    @app.post("/requests/tensors", dependencies=delete_auth)
    async def erase_tensors(body: TensorBody, options: Annotated[Options, Query()]) -> Outcome:
        """Erase training samples that are given as preprocessed inputs, like /requests/classes."""
        return await erase_data(options, inputs=lambda: read_batch(body, shape))

    @app.get("/receipts", dependencies=delete_auth)
    def get_receipts() -> list[dict[str, Any]]:
        """The chain of receipts, oldest first."""
        return store.get_model().proxy.history

    return app
