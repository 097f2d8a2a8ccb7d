"""`otk.forget`."""

import threading

import torch
from blobs import (
    GROUP,
    TEST_X,
    X,
    Y,
    compute_statistics,
    create_dataset,
    create_proxied_model,
    get_network,
    get_stored_statistics,
    select_samples,
)
from torch.utils.data import TensorDataset

import otk
from otk.proxy.serialization import serialize_proxy


def test_sample_request_for_whole_class_equals_class_request():
    by_samples, by_class = create_proxied_model(), create_proxied_model()
    assert otk.forget(by_samples, samples=select_samples(Y == 1)).classes_erased == ["bee"]
    otk.forget(by_class, classes=[1])
    assert by_samples(TEST_X).equal(by_class(TEST_X))


def test_repeat_and_dry_run_change_nothing():
    model = create_proxied_model()
    otk.forget(model, classes=[0])
    before = serialize_proxy(model.proxy)
    repeat = otk.forget(model, classes=["ant"])
    dry = otk.forget(model, classes=[1], dry_run=True)
    assert (repeat.status, repeat.ok) == ("unchanged", True)
    assert (dry.status, dry.removed) == ("erased", 120)
    assert dry.message.startswith("Dry run") and serialize_proxy(model.proxy) == before


def test_duplicates_are_removed_once_regardless_of_label():
    x, y = torch.cat([X, X[:1], X[:1]]), torch.cat([Y, Y[:1], torch.tensor([3])])
    model = otk.attach(get_network(), create_dataset(x, y), "paper")
    receipt = otk.forget(model, samples=TensorDataset(x[[0, 0]], torch.tensor([2, 2])))
    assert receipt.removed == 3
    assert torch.allclose(get_stored_statistics(model.proxy)[0], compute_statistics(model, X[1:], Y[1:])[0], atol=1e-3)


def test_concurrent_requests_are_all_applied():
    model = create_proxied_model()
    threads = [threading.Thread(target=otk.forget, args=(model, None, select_samples([index]))) for index in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(model.proxy.sample_index), len(model.proxy.history)) == (len(X) - 12, 12)


def test_gradients_flow_after_request_in_inference_mode():
    model = create_proxied_model()
    with torch.inference_mode():
        otk.forget(model, classes=[0], samples=select_samples(GROUP == 4))
        model(TEST_X)
    inputs = TEST_X.clone().requires_grad_()
    model.features(inputs).sum().backward()
    assert inputs.grad.isfinite().all() and inputs.grad.any()
