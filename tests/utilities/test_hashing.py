"""Cache keys depend on content, and on nothing else."""

import threading

import torch

from otk.utilities.hashing import compute_cache_key


def test_key_does_not_depend_on_object_identity_or_memory_layout():
    names, matrix = ["cat"], torch.arange(6).view(2, 3)
    assert compute_cache_key(names, names, matrix) == compute_cache_key(["cat"], ["cat"], matrix.T.contiguous().T)


def test_key_distinguishes_boundaries_shapes_and_dtypes():
    zeros = torch.zeros(6)
    values = [("ab", "c"), ("a", "bc"), (zeros,), (zeros.view(2, 3),), (zeros.int(),)]
    assert len({compute_cache_key(*arguments) for arguments in values}) == len(values)


def test_unserializable_value_is_always_cache_miss():
    lock = threading.Lock()
    assert compute_cache_key(lock) != compute_cache_key(lock)
