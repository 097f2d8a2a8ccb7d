from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningDataModule, Trainer
from purge_cases import COUNT, IDS, SUBJECTS, TRAIN, X, Y, create_model, get_network
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

import otk
from otk.callbacks import Attach, Erasure, ExcludeErased
from otk.unlearn.request_states import describe_requests

ITEMS = [{"x": x, "y": y, "id": index, "user_id": SUBJECTS[index]} for index, (x, y) in enumerate(TRAIN)]


def get_states(model):
    return [state.state for state in describe_requests(model.proxy).values()]


def test_request_by_name_is_recorded_and_not_ok():
    model = create_model()
    receipt = otk.forget(model, ids=["r1", "r25", "r25", "nobody"], subjects=["user-0", "user-99"])
    assert (receipt.ok, receipt.status, receipt.matched, receipt.unmatched) == (False, "recorded", 21, 2)
    assert "otk purge" in receipt.message and torch.equal(model(X), create_model()(X))
    repeat = otk.forget(model, ids=["r25", "nobody", "r1"], subjects=["user-99", "user-0"])
    assert (repeat.ok, repeat.already_erased, repeat.request_id) == (False, 21, receipt.request_id)
    assert not otk.forget(model, classes=[1], ids=["r100"]).ok and otk.forget(model, classes=[2]).ok
    assert get_states(model) == ["recorded", "recorded", "blocked"]
    otk.save(model, "model.otk")
    assert not any(name in Path("model.otk").read_bytes() for name in (b"user-", b"nobody", b'"r25"'))
    with pytest.raises(otk.OTKError, match="would restore"):
        otk.save(create_model(classes=[1, 2]), "model.otk")


@given(st.lists(st.tuples(st.sampled_from(["ids", "subjects", "samples"]), st.integers(0, 99)), min_size=1, max_size=4))
def test_filter_removes_exactly_what_requests_named(requests):
    model, expected = create_model(), set(range(COUNT))
    for kind, index in requests:
        otk.forget(model, **{kind: {"ids": IDS[index], "subjects": SUBJECTS[index], "samples": [TRAIN[index]]}[kind]})
        expected -= {i for i in range(100) if i == index or (kind == "subjects" and i // 20 == index // 20)}
    assert otk.filter_erased(model, TRAIN).indices == sorted(expected)
    assert otk.filter_erased(model, TensorDataset(X + 1, Y), ids=IDS).indices == sorted(expected)


@pytest.mark.parametrize("request_", [{"subjects": "user-0"}, {"ids": np.array([0])}, {"samples": ITEMS[:1]}])
def test_equal_rows_of_two_users_are_distinct_samples(request_):
    items = [*ITEMS, ITEMS[0] | {"id": -1, "user_id": "other"}]
    model = otk.attach(get_network(), items, tokens=40)
    otk.forget(model, **request_)
    indices = otk.filter_erased(model, items).indices
    assert 0 not in indices and COUNT in indices
    anonymous = [(item["x"], item["y"]) for item in items]
    assert len({0, COUNT} & set(otk.filter_erased(model, anonymous).indices)) == 1
    otk.forget(model, ids=-1)
    assert not {0, COUNT} & set(otk.filter_erased(model, anonymous).indices)


def test_erased_data_stays_out_under_new_names():
    model = create_model(ids="r0", subjects=["user-1", "not yet a user"])
    items = [ITEMS[0] | {"id": -1}, ITEMS[20] | {"x": X[0] + 1}, ITEMS[50] | {"user_id": "not yet a user"}]
    assert otk.filter_erased(model, [*items, ITEMS[60]]).indices == [3]
    with pytest.warns(UserWarning, match="not all new"):
        otk.filter_erased(model, TensorDataset(X + 1, Y))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return X[index] + torch.randn_like(X[index]), Y[index]


def test_augmented_data_is_filtered_only_by_names():
    model = create_model(ids="r3")
    assert set(range(COUNT)) - set(otk.filter_erased(model, Noisy(X), IDS).indices) == {3}
    with pytest.raises(otk.OTKError, match="random augmentation"):
        otk.filter_erased(model, Noisy(X))


def test_data_module_keeps_the_random_split_that_it_has():
    class RandomSplit(LightningDataModule):
        def setup(self, stage):
            self.train, _ = random_split(ITEMS, [0.5, 0.5])

        def train_dataloader(self):
            return DataLoader(self.train, 100)

    model = otk.attach(get_network(), data := RandomSplit(), tokens=40)
    assert otk.forget(model, ids=data.train.indices[:50]).matched == 50
    assert otk.filter_erased(model, data).indices == list(range(50, COUNT // 2))


def test_previous_carries_the_ledger_to_new_weights():
    model = create_model(classes=[3], subjects="user-0")
    assert otk.purge(model, TRAIN, 4).ok
    retained = otk.filter_erased(model, TRAIN, IDS, SUBJECTS)
    later = otk.attach(get_network(), retained, previous=model, tokens=40)
    assert later.erased_classes == [3] and not (later(X).argmax(1) == 3).any() and get_states(later) == ["removed"]
    assert otk.filter_erased(later, TRAIN).indices == retained.indices
    assert otk.forget(later, subjects="user-1").matched == 15

    with pytest.warns(UserWarning, match="315 training samples were erased earlier"):
        relapsed = otk.attach(get_network(), TRAIN, previous=model, tokens=40)
    assert len(relapsed.proxy.sample_index) == len(retained) and len(relapsed.proxy.unpurged_requests) == 1
    assert not otk.forget(relapsed, subjects="user-0").ok and "recorded" in get_states(relapsed)


def test_sample_that_got_another_id_is_not_kept_as_a_copy_of_itself():
    later = otk.attach(get_network(), TRAIN, ids=range(COUNT), previous=create_model(), tokens=40)
    otk.forget(later, ids=[5])
    assert 5 not in otk.filter_erased(later, TRAIN).indices


@pytest.mark.parametrize(
    ("attached", "request_", "message"),
    [
        ({"ids": IDS[1:]}, {}, "`ids` has 1,199 values"),
        ({"ids": X[:, 0]}, {}, "strings or integers"),
        ({}, {"ids": [1]}, "no ids at attach"),
        ({"ids": IDS}, {"ids": []}, "empty"),
        ({"ids": IDS}, {"ids": [" "]}, "empty value"),
        ({"subjects": ["USER-0", *SUBJECTS[1:]]}, {"subjects": "user-0"}, "only in case"),
    ],
)
def test_bad_names_raise(attached, request_, message):
    with pytest.raises(otk.OTKError, match=message):
        otk.forget(otk.attach(get_network(), TRAIN, tokens=40, **attached), **request_)


def test_callbacks_exclude_erased_data_and_continue_the_ledger():
    model = otk.attach(get_network(), ITEMS, tokens=40)
    otk.forget(model, subjects="user-0")
    otk.save(model, "model.otk")
    module, seen = otk.Classifier(otk.unwrap(create_model())), set()
    module.on_train_batch_start = lambda batch, _: seen.update(batch["id"].tolist())
    callbacks = [ExcludeErased("model.otk"), Attach("model.otk", options={"tokens": 40}), Erasure(ids=[50, "unknown"])]
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    Trainer(max_epochs=1, callbacks=callbacks, **options).fit(module, DataLoader(ITEMS, 100, shuffle=True))
    assert seen == set(range(20, COUNT))
    assert (callbacks[2].receipts[0].matched, callbacks[2].receipts[0].unmatched) == (1, 1)
    assert otk.filter_erased("model.otk", Subset(ITEMS, range(60))).indices == [*range(20, 50), *range(51, 60)]
