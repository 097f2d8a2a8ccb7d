"""A mode that is defined outside the package supports the whole API."""

import pytest
from blobs import GROUP, TEST_X, TEST_Y, X, Y, create_dataset, get_network, select_samples
from nearest_mean_mode import NearestMeanProxy
from sklearn.neighbors import NearestCentroid

import otk


def attach_nearest_mean(mask):
    return otk.attach(get_network(), create_dataset(X[mask], Y[mask]), "nearest_mean", trained_on_other_data=True)


def test_custom_mode_erases_saves_and_loads():
    model, retained_mask = attach_nearest_mean(Y >= 0), (Y != 0) & (GROUP != 4)
    receipts = otk.forget(model, samples=select_samples(GROUP == 4)), otk.forget(model, ["ant"])
    assert [(receipt.ok, receipt.removed) for receipt in receipts] == [(True, 40), (True, 120)]
    otk.save(model, "model.otk")
    loaded = otk.load("model.otk", get_network())
    assert type(loaded.proxy) is NearestMeanProxy and loaded(TEST_X).equal(model(TEST_X))
    reference = NearestCentroid().fit(model.encoder(X[retained_mask]).numpy(), Y[retained_mask].numpy())
    assert loaded.proxy.tables.means[1:].numpy() == pytest.approx(reference.centroids_, abs=1e-4)
    assert loaded(TEST_X).argmax(1).tolist() == reference.predict(model.encoder(TEST_X).numpy()).tolist()


def test_custom_mode_is_audited():
    original = attach_nearest_mean(Y >= 0)
    otk.forget(model := original.with_proxy(original.proxy), ["cat"])
    report = otk.audit(original, model, train_data=create_dataset(X, Y), test_data=create_dataset(TEST_X, TEST_Y))
    before, after = (report[name].figures["forget_accuracy"].value for name in ("original", "unlearned"))
    assert before > 0.9 and after == 0


def test_check_of_custom_mode_detects_missing_subtraction(monkeypatch):
    model, subtract_samples = attach_nearest_mean(Y >= 0), NearestMeanProxy.subtract_samples
    monkeypatch.setattr(
        NearestMeanProxy, "subtract_samples", lambda proxy, index, x, y: subtract_samples(proxy, index, 0 * x, y)
    )
    assert otk.forget(model, samples=select_samples(GROUP == 4)).status == "ineffective"
