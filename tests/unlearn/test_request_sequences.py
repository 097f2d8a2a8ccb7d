"""Random sequences of requests, repeats, additions, saves and loads, against a model of what must hold."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import otk

# Each class is two or three digits, which overlap as real groups do. Every fifth sample is withheld from attach.
INPUTS, DIGITS = torch.tensor(load_digits().data / 16).float(), torch.tensor(load_digits().target)
CLASS_COUNT = 4
LABELS, IS_TRAINING = DIGITS % CLASS_COUNT, torch.arange(len(DIGITS)) % 5 > 0
INDICES = st.sets(st.integers(0, len(DIGITS) - 1), min_size=1, max_size=6)


@cache
def train_network():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASS_COUNT))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(INPUTS[IS_TRAINING]), LABELS[IS_TRAINING]).backward()
        optimizer.step()
    return network.eval()


def attach_samples(mode, mask):
    options = {"random_features": 32, "trained_on_other_data": True, "temperature": 3 if mode == "paper" else None}
    return otk.attach(train_network(), TensorDataset(INPUTS[mask], LABELS[mask]), mode, **options)


@cache
def attach_initial(mode):
    return attach_samples(mode, IS_TRAINING)


def create_mask(indices):
    return torch.isin(torch.arange(len(DIGITS)), torch.tensor(sorted(indices)))


class RequestSequence(RuleBasedStateMachine):
    def __init__(self, mode, outcomes):
        super().__init__()
        self.mode, self.outcomes = mode, outcomes
        self.model = attach_initial(mode).with_proxy(attach_initial(mode).proxy)
        self.is_held, self.is_erased = IS_TRAINING.clone(), torch.zeros_like(IS_TRAINING)
        self.is_blocked = torch.zeros_like(IS_TRAINING)
        self.requests, self.acknowledged = [], {}

    def send_request(self, classes, mask):
        samples = TensorDataset(INPUTS[mask]) if mask.any() else None
        covered = mask | torch.isin(LABELS, torch.tensor(classes).long())
        needs_samples = self.mode == "exact" and (covered & ~mask & self.is_held).any()
        if needs_samples or not (self.is_held & ~covered).any():
            with pytest.raises(otk.OTKError):
                otk.forget(self.model, classes, samples)
            return None
        receipt = otk.forget(self.model, classes, samples)
        expected = mask & self.is_held, mask & self.is_erased, mask & ~self.is_held & ~self.is_erased
        assert [receipt.matched, receipt.already_erased, receipt.unmatched] == [int(item.sum()) for item in expected]
        assert receipt.removed == (covered & self.is_held).sum() and not (receipt.ok and expected[2].any())
        self.is_erased |= covered & self.is_held
        self.is_held &= ~covered
        self.is_blocked |= covered
        for request_id in receipt.undone_requests:
            assert not receipt.ok and request_id in receipt.message
            self.acknowledged.pop(request_id, None)
        if receipt.ok:
            self.acknowledged[receipt.request_id] = covered & self.is_erased
        self.outcomes.add(receipt.ok)
        return receipt

    def send_new_request(self, classes, mask):
        if receipt := self.send_request(classes, mask):
            self.requests.append((classes, mask, receipt))

    @rule(digit=st.integers(0, 9), extra=st.none() | INDICES)
    def erase_group(self, digit, extra):
        mask = (DIGITS == digit) & IS_TRAINING
        self.send_new_request([], mask | create_mask(extra) if extra else mask)

    @rule(indices=INDICES)
    def erase_scattered_samples(self, indices):
        self.send_new_request([], create_mask(indices))

    @rule(index=st.integers(0, CLASS_COUNT - 1), has_samples=st.booleans())
    def erase_class(self, index, has_samples):
        self.send_new_request([index], (LABELS == index) & self.is_held & has_samples)

    @precondition(lambda self: self.requests)
    @rule(data=st.data())
    def repeat_request(self, data):
        classes, mask, first = self.requests[data.draw(st.integers(0, len(self.requests) - 1))]
        was_undone, history = first.ok and first.request_id not in self.acknowledged, self.model.proxy.history
        repeat = self.send_request(classes, mask)
        assert (repeat.status, repeat.request_id, self.model.proxy.history) == ("unchanged", first.request_id, history)
        assert repeat.ok == first.ok or was_undone

    @precondition(lambda self: self.mode == "exact")
    @rule(start=st.integers(0, len(DIGITS) - 1))
    def add_samples(self, start):
        mask = create_mask(range(start, start + 200))
        with warnings.catch_warnings(action="ignore"):
            added_count = otk.add(self.model, TensorDataset(INPUTS[mask], LABELS[mask]))
        assert added_count == (mask & ~self.is_held & ~self.is_blocked).sum()
        self.is_held |= mask & ~self.is_blocked

    @rule()
    def save_and_load(self):
        expected = self.model(INPUTS)
        with tempfile.TemporaryDirectory() as directory:
            otk.save(self.model, Path(directory, "model.otk"))
            self.model = otk.load(Path(directory, "model.otk"), train_network())
        assert self.model(INPUTS).equal(expected)

    @invariant()
    def check_acknowledged_erasures(self):
        predicted = self.model(INPUTS).argmax(1)
        if self.mode == "exact":
            if len(LABELS[self.is_held].unique()) > 1:
                expected = attach_samples("exact", self.is_held)(INPUTS).softmax(1)
                assert torch.allclose(self.model(INPUTS).softmax(1)[:, : expected.shape[1]], expected, atol=1e-2)
            return
        for mask in self.acknowledged.values():
            # In paper mode, classes and later requests are checked on synthetic features.
            assert (predicted == LABELS)[mask].sum() <= (0.01 if self.mode == "knockout" else 0.03) * mask.sum()


@pytest.mark.parametrize("mode", ["knockout", "paper", "exact"])
def test_receipts_stay_true_in_any_sequence(mode):
    outcomes = set()
    run_state_machine_as_test(
        lambda: RequestSequence(mode, outcomes), settings=settings(max_examples=25, stateful_step_count=12)
    )
    assert outcomes == {True, False}


@pytest.mark.parametrize("first_digit", range(10))
def test_acknowledged_group_survives_all_other_groups(first_digit):
    machine = RequestSequence("knockout", set())
    for digit in [first_digit, *(other for other in range(1, 8) if other != first_digit)]:
        machine.erase_group(digit, None)
        machine.check_acknowledged_erasures()
    assert not any(receipt.undone_requests for *_, receipt in machine.requests)
