"""Applications and HTTP calls for the tests of the services."""

import io
from functools import cache

import torch
from blobs import create_proxied_model, get_network
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import otk
from otk.serving import protocol
from otk.serving.operator import create_operator_app
from otk.serving.provider import create_provider_app

CLASS_COUNT = 60

CENTERS = 10 * torch.eye(CLASS_COUNT)

IDENTITY_PAIR = (nn.Identity(), nn.Identity())


@cache
def attach_many_classes():
    labels = torch.arange(CLASS_COUNT).repeat(10)
    return otk.attach(IDENTITY_PAIR, TensorDataset(CENTERS[labels] + torch.randn(len(labels), CLASS_COUNT), labels))


def create_operator(net=None):
    return create_operator_app("model.otk", net or get_network(), "see", "erase")


def create_provider():
    return create_provider_app(create_proxied_model().encoder, create_proxied_model().head, "lend")


def post_tensor(http_client, path, inputs, **query):
    return http_client.post(
        path,
        content=protocol.pack_tensor("inputs", inputs),
        params=query,
        headers={"Content-Type": protocol.MEDIA_TYPE},
    )


def fetch_logits(http_client, inputs):
    return protocol.unpack_tensor(
        "outputs", post_tensor(http_client, "/predictions/tensors", inputs).raise_for_status().content
    )


def create_uploads(*files):
    return [("pictures", ("picture", file if isinstance(file, bytes) else file.read_bytes())) for file in files]


def create_png(size):
    Image.new("1", size).save(content := io.BytesIO(), "PNG")
    return content.getvalue()
