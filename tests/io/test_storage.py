"""Saving, loading and editing proxy files."""

import copy
import errno
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from blobs import GROUP, TEST_X, X, Y, create_dataset, create_proxied_model, get_network, select_samples

import otk
from otk.io import storage

PATH = Path("model.otk")


@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
def test_loaded_model_matches_saved_model(mode):
    model = create_proxied_model(mode)
    otk.forget(model, samples=select_samples((Y == 0) | (GROUP == 4)))
    otk.save(model, PATH)
    loaded = otk.load(PATH, get_network())
    assert loaded(TEST_X).equal(model(TEST_X)) and loaded.classes == model.classes
    for candidate in (model, loaded):
        otk.forget(candidate, samples=select_samples(GROUP == 7))
    assert loaded(TEST_X).equal(model(TEST_X)) and len(loaded.proxy.history) == 2


def test_load_accepts_any_wrapper_and_refuses_other_weights():
    otk.save(create_proxied_model(), PATH)
    for net in (otk.Classifier(get_network()), (get_network()[:-1], get_network()[-1]), torch.compile(get_network())):
        assert otk.load(PATH, net)(TEST_X).equal(create_proxied_model()(TEST_X))
    other = copy.deepcopy(get_network())
    other[1].running_mean[0] += 1e-4
    for net in (other, torch.nn.Linear(12, 4)):
        with pytest.raises(otk.OTKError, match="another model"):
            otk.load(PATH, net)
    with pytest.raises(otk.OTKError, match="does not name its network"):
        otk.load(PATH)


def test_save_refuses_to_restore_erased_data():
    first, second = create_proxied_model(), create_proxied_model()
    otk.forget(first, classes=[0])
    otk.forget(second, classes=[1])
    otk.save(first, PATH)
    repeat = otk.attach(get_network(), create_dataset(X, Y))
    for stale in (create_proxied_model(), second, repeat):
        with pytest.raises(otk.OTKError, match="records erasures"):
            otk.save(stale, PATH)
    for updated in (second, repeat):
        otk.forget(updated, classes=[0, 1])
        otk.save(updated, PATH)
    otk.save(create_proxied_model(), PATH, overwrite=True)
    assert not otk.load(PATH, get_network()).erased_classes


def test_save_refuses_to_replace_unrelated_file():
    PATH.write_text("user data")
    with pytest.raises(otk.OTKError, match="only with `overwrite`"):
        otk.save(create_proxied_model(), PATH)
    assert PATH.read_text() == "user data"


def test_full_disk_keeps_old_file_and_no_temporary_file(monkeypatch):
    model = create_proxied_model()
    otk.save(model, PATH)
    before = PATH.read_bytes()
    otk.forget(model, classes=[0])

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(otk.OTKError, match="No space left"):
        otk.save(model, PATH)
    assert PATH.read_bytes() == before and not list(Path().glob(".*tmp"))


def test_concurrent_edits_preserve_requests_symlinks_and_permissions():
    otk.save(create_proxied_model(), PATH)
    PATH.chmod(0o600)
    Path("link.otk").symlink_to(PATH)

    def erase_sample(index):
        with otk.editing("link.otk" if index % 2 else PATH, get_network()) as model:
            otk.forget(model, samples=select_samples([index]))

    threads = [threading.Thread(target=erase_sample, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(otk.load(PATH, get_network()).proxy.sample_index) == len(X) - 8
    assert Path("link.otk").is_symlink() and PATH.stat().st_mode & 0o777 == 0o600


def test_load_does_not_run_code_named_in_file():
    model = create_proxied_model()
    spec = otk.NetworkSpec("os:abort", classes=model.classes).to_dict()
    model.proxy = replace(model.proxy, metadata=replace(model.proxy.metadata, spec=spec))
    otk.save(model, PATH)
    with pytest.raises(otk.OTKError, match="never run"):
        otk.load(PATH)


def test_save_flushes_the_drive_cache_on_macos(monkeypatch):
    calls = []
    monkeypatch.setattr(storage, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, code: calls.append(code)))
    storage.replace_file(PATH.absolute(), b"content")
    assert calls == [51, 51]  # the file and its directory
