"""An audit gives the same result on one, two and three processes."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from blobs import TEST_X, TEST_Y, X, Y, create_dataset
from lightning import Trainer
from torch.utils.data import DataLoader
from user_module import UserModule

import otk
from otk.callbacks import Audit
from otk.unlearn.audit.classification import ClassificationAuditor


def check_callback(directory, rank, world_size, data):
    os.environ["LOCAL_RANK"] = str(rank)  # the processes are already running
    callback, module = Audit(**data, out=directory / f"report{rank}", classes=[2]), UserModule()
    options = {"accelerator": "cpu", "devices": world_size, "strategy": "ddp", "max_epochs": 1, "barebones": True}
    Trainer(callbacks=[callback], **options).fit(module, data["train_data"])
    assert (directory / f"report{rank}" / "audit.json").exists() == (rank == 0)
    if rank == 0:  # its BatchNorm statistics are those that a checkpoint stores
        actual = callback.report.formatter.features["unlearned"].logits
        assert actual.equal(otk.extract(module, **data).logits)
    assert callback.report.figures["unlearned"]["retain_accuracy"] > 0.5


def run_audit(directory, rank, world_size):
    torch.set_num_threads(1)
    store = f"file://{directory}/store{world_size}"
    dist.init_process_group("gloo", store, timedelta(minutes=3), world_size, rank)
    torch.manual_seed(0)
    original, edited, row_counts = UserModule(), UserModule(), []
    edited.network[0].register_forward_hook(lambda _, inputs, __: row_counts.append(len(inputs[0])))
    # The last batch is partial, and one of three ranks has no test batch. Three ranks share both references.
    data = {
        "train_data": DataLoader(create_dataset(X, Y), 50),
        "test_data": DataLoader(create_dataset(TEST_X, TEST_Y), 250),
    }
    options = {
        "samples": create_dataset(X[5:65], Y[5:65]),
        "cache": directory / f"cache{world_size}",
        "distributed": True,
    }
    auditor = ClassificationAuditor(original, edited, retrain=2, trainer={"max_epochs": 1}, **data, **options)
    report = auditor.create_report()
    encoded_count = sum(count for count in row_counts if count > 2)  # a probe has two rows
    with pytest.raises(otk.OTKError, match="is frozen"):
        otk.audit(original.requires_grad_(False), edited, retrain=1, trainer={"max_epochs": 1}, **data, **options)
    tensors = {name: view.to_tensors() for name, view in auditor.views.items()}
    torch.save(tensors, directory / f"{world_size}-{rank}.pt")
    if world_size == 2:
        check_callback(directory, rank, world_size, data)
    dist.destroy_process_group()
    return report.entries, encoded_count


def test_results_do_not_depend_on_the_number_of_processes(tmp_path):
    results = {}
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        for size in (3, 2, 1):
            results[size] = list(pool.map(run_audit, [tmp_path] * size, range(size), [size] * size))
    for size, rank_results in results.items():
        assert sum(count for _, count in rank_results) == len(X) + len(TEST_X)
        for rank, (entries, _) in enumerate(rank_results):
            expected_size = 3 if size == 3 else 1
            assert entries == results[expected_size][0][0]
            actual, expected = (torch.load(tmp_path / name) for name in (f"{size}-{rank}.pt", f"{expected_size}-0.pt"))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    shared, single = (torch.load(tmp_path / f"{size}-0.pt") for size in (3, 1))
    torch.testing.assert_close(shared["unlearned"], single["unlearned"], rtol=0, atol=0)
    assert not shared["reference"]["logits"].equal(shared["second retraining"]["logits"])
    accuracies = [results[size][0][0]["reference"].figures["test_accuracy"].value for size in (3, 1)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.15)
