"""What ranks send each other."""

from pathlib import Path

import numpy as np
import pytest
import torch
from blobs import create_proxied_model
from hypothesis import given
from hypothesis import strategies as st

import otk
from otk.errors import Unavailable
from otk.proxy.serialization import serialize_proxy
from otk.utilities.messages import decode_message, encode_message

LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


def send_message(message):
    return decode_message(encode_message(message))


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner)))
def test_plain_values_keep_their_types(value):
    assert repr(send_message(value)) == repr(value)


def test_objects_and_tensors_arrive_whole():
    model, matrix = create_proxied_model(), torch.randn(3, 4).bfloat16()
    receipt, keys = otk.forget(model, classes=[0]), np.array([2**63 + 1], np.uint64)
    received = send_message([model.proxy, receipt, Path("a/b"), Unavailable("x"), matrix.T, matrix, keys])
    assert serialize_proxy(received[0]) == serialize_proxy(model.proxy) and received[1:3] == [receipt, Path("a/b")]
    assert repr(received[3]) == "Unavailable('x')" and received[4].equal(matrix.T) and (received[6] == keys).all()


def test_code_is_refused():
    with pytest.raises(otk.OTKError, match="function cannot be sent"):
        encode_message({"transform": lambda value: value})
