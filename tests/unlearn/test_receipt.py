"""A receipt is `ok` only if all that the request named is erased, through every interface."""

import copy
import shutil

import pytest
import servers
import torch
from blobs import (
    GROUP,
    TEST_GROUP,
    TEST_X,
    TEST_Y,
    X,
    Y,
    create_dataset,
    create_proxied_model,
    get_network,
    select_samples,
)
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import otk
from otk.callbacks import Attach, Erasure
from otk.serving.operator import create_operator_app

MODES = ["knockout", "paper", "exact"]

OUTCOME_KEYS = ("status", "scope", "matched", "already_erased", "unmatched", "removed", "reference")


def test_unmatched_samples_make_a_request_fail_and_are_never_added():
    model, samples = (
        create_proxied_model("exact"),
        TensorDataset(torch.cat([X[:1], TEST_X[:99]]), torch.cat([Y[:1], TEST_Y[:99]])),
    )
    receipt = otk.forget(model, samples=samples)
    assert (receipt.status, receipt.ok, receipt.matched, receipt.unmatched) == ("partial", False, 1, 99)
    with pytest.warns(match="100 of the samples were not added"):
        assert otk.add(model, samples) == 0


def test_new_reference_is_recorded_and_invalid_one_is_refused():
    model = create_proxied_model()
    receipts = [otk.forget(model, ["cat"], reference=reference) for reference in ("T-1", "T-2", "T-2", None)]
    assert [receipt.reference for receipt in receipts] == ["T-1", "T-2", "T-2", "T-1"]
    assert [entry["request_id"] for entry in model.proxy.history] == [receipts[3].request_id, receipts[2].request_id]
    for reference in ("a\nb", "x" * 201, 7):
        with pytest.raises(otk.OTKError, match="`reference` must be at most 200 printable"):
            otk.forget(model, ["dog"], reference=reference)


@pytest.mark.parametrize("mode", MODES)
def test_class_without_attach_samples_is_erased_or_reported(mode):
    model = otk.attach(
        get_network(), create_dataset(X[Y != 2], Y[Y != 2]), mode, random_features=8, trained_on_other_data=True
    )
    receipt = otk.forget(model, ["cat"])
    otk.save(model, "model.otk")
    model = otk.load("model.otk", get_network())
    model.switch = False
    predicted = model(TEST_X).argmax(1)
    assert (receipt.ok, receipt.classes_erased) == (2 not in predicted, ["cat"]) and (receipt.ok or mode == "paper")
    assert otk.forget(model, ["cat"]).ok == receipt.ok


def test_inputs_are_routed_to_a_class_without_attach_samples():
    model = otk.attach(get_network(), create_dataset(X[Y < 2], Y[Y < 2]))
    otk.forget(model, [0])
    assert model(TEST_X).argmax(1).equal(get_network()(TEST_X)[:, 1:].argmax(1) + 1)


def test_check_of_a_class_without_attach_samples_can_fail(monkeypatch):
    model = otk.attach(get_network(), create_dataset(X[Y != 2], Y[Y != 2]))
    monkeypatch.setattr(type(model.proxy), "forward", lambda _, features, head: features)
    assert otk.forget(model, ["cat"]).status == "ineffective"


def test_callbacks_write_the_file_whatever_a_request_holds():
    erasure = Erasure(classes=["cat"], reference="T-1")
    erasure.submit(["zebra"])
    erasure.submit(samples=TensorDataset(torch.cat([X[GROUP == 4], TEST_X[:3]])))
    erasure.submit(samples=TensorDataset(TEST_X[:5]))
    trainer = Trainer(max_steps=1, barebones=True, callbacks=[Attach("model.otk"), erasure], limit_val_batches=0)
    module = otk.Classifier(copy.deepcopy(get_network()), otk.Training(lr=0))
    with pytest.raises(otk.OTKError, match=r"was written.*zebra"):
        trainer.fit(module, DataLoader(create_dataset(X[Y != 2], Y[Y != 2]), 64))
    outcomes = [(receipt.ok, receipt.reference, receipt.matched, receipt.unmatched) for receipt in erasure.receipts]
    assert outcomes == [(True, "T-1", 0, 0), (False, None, 40, 3), (False, None, 0, 5)]
    assert otk.load("model.otk", module).erased_classes == [2]


def test_request_that_leaves_only_the_class_of_an_erased_group_names_it():
    model = create_proxied_model()
    first = otk.forget(model, samples=select_samples(GROUP == 4))
    assert otk.forget(model, [0, 2]).ok and not (model(X[GROUP == 4]).argmax(1) == 1).any()
    last = otk.forget(model, [3])
    assert (last.status, last.ok, last.undone_requests) == ("partial", False, [first.request_id])
    assert first.ok and not otk.forget(model, samples=select_samples(GROUP == 4)).ok


def test_generator_keeps_replacing_a_group_when_most_of_its_class_is_erased():
    model = otk.attach(
        otk.Autoencoder(nn.Identity(), nn.Identity(), (12,)), create_dataset(X, Y), tokens=12, temperature=1
    )
    is_replaced = torch.zeros(len(X), dtype=torch.bool)
    for indices in torch.randperm(len(X))[:400].chunk(10):
        otk.forget(model, samples=select_samples(indices[Y[indices] < 3]))
        was_replaced = is_replaced
        is_replaced = (model(X) != X).any(1)
        assert is_replaced[was_replaced].all()
    assert is_replaced.any()


@pytest.mark.parametrize("group", [0, 4, 8])
def test_logits_of_an_erased_group_lie_on_no_hyperplane(group):
    otk.forget(model := create_proxied_model(), samples=select_samples(GROUP == group))
    logits, original = (net(TEST_X[TEST_GROUP == group]).double() for net in (model, get_network()))
    smallest, expected = (torch.linalg.svdvals(item - item.mean(0))[-1] for item in (logits, original))
    assert smallest > 0.2 * expected


@pytest.mark.parametrize("mode", MODES)
def test_all_interfaces_give_the_same_outcomes(mode, cli, image_directory, checkpoint):
    options = ["--mode", mode, "--random_features", 16, "--trained_on_other_data"]
    cli("attach", "--model.weights", checkpoint, "--data", image_directory, *options)
    shutil.copy("model.otk", "served.otk")
    models = [otk.load("model.otk") for _ in range(2)]
    red, green = (sorted((image_directory / "train" / name).iterdir()) for name in ("red", "green"))
    requests = [green[:25], green[:25], [green[30], image_directory / "test/red/00.png"], red, red, red[:3]]
    outcomes, erasure = [], Erasure()
    with servers.serve_in_thread(create_operator_app("served.otk", delete_token="erase")) as url:
        for number, paths in enumerate(requests):
            reference = f"T-{requests.index(paths)}"
            samples = otk.data.Images(paths, [-1] * len(paths), models[0].classes, models[0].spec.preprocessing)
            expected = otk.forget(models[0], samples=samples, reference=reference).to_dict()
            erasure.submit(samples=samples, reference=reference)
            Trainer(callbacks=[erasure], barebones=True).predict(models[1], DataLoader(samples))
            uploads = [("pictures", path.read_bytes()) for path in paths]
            response = (
                servers.create_client(url, "erase")
                .post(f"/requests/pictures?reference={reference}", files=uploads)
                .json()
            )
            cli_receipt = cli("unlearn", "--samples", *paths, "--reference", reference, code=0 if expected["ok"] else 3)
            for actual in (
                erasure.receipts[number].to_dict(),
                response["receipt"] | {"ok": response["ok"]},
                cli_receipt,
            ):
                assert [actual[key] for key in ("ok", *OUTCOME_KEYS)] == [
                    expected[key] for key in ("ok", *OUTCOME_KEYS)
                ]
            outcomes.append(expected["ok"])
    assert outcomes[0] == outcomes[1] == (mode == "exact") and not outcomes[2] and outcomes[3] == outcomes[4]
