"""One, two and three processes under Lightning DDP give the same results."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import purge_cases
import pytest
import servers
import torch
from blobs import create_proxied_model

import otk


def run_python(*args):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    }
    process = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=600, env=environment
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    otk.save(create_proxied_model(), directory / "start.otk")
    for world_size in (1, 2, 3):
        otk.save(purge_cases.create_model(subjects="user-0"), directory / f"purged-{world_size}.otk")
    worker = Path(__file__).with_name("distributed_worker.py")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda world_size: run_python(worker, directory, world_size), (1, 2, 3)))
    return {
        (world_size, rank): torch.load(directory / f"{world_size}-{rank}.pt")
        for world_size in (1, 2, 3)
        for rank in range(world_size)
    }


@pytest.mark.parametrize(("world_size", "rank"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)])
def test_every_rank_matches_single_process(results, world_size, rank):
    single_process, multi_process = results[1, 0], results[world_size, rank]
    assert multi_process.keys() == single_process.keys() and "error on all ranks" in single_process
    for name, tensors in single_process.items():
        tolerance = {"metric": 1e-9, "quantizer": 1e-4}.get(name.split()[0], 2e-3)
        for actual, expected in zip(multi_process[name], tensors, strict=True):
            assert torch.allclose(actual.double(), expected.double(), rtol=tolerance, atol=tolerance), name


def test_padding_samples_are_not_counted(results):
    assert results[3, 2]["knockout"][-1].tolist() == [1, 2, 40]
    assert results[3, 2]["knockout"][0].sum().item() == pytest.approx(479 - 43)
    assert results[3, 2]["callback"][2].tolist() == [119, 80, 120, 0]


def test_purge_passes_its_check_and_removes_the_samples(results):
    assert results[3, 0]["purge"][0].all()


def test_cli_attaches_and_erases_on_two_ranks(image_directory, checkpoint):
    devices = ["--trainer.devices", 2, "--trainer.accelerator", "cpu", "--json"]
    outputs = json.loads(
        run_python("-m", "otk", "attach", "--model.weights", checkpoint, "--data", image_directory, *devices)
    )
    receipt = json.loads(run_python("-m", "otk", "unlearn", "--samples", image_directory / "train/red", *devices))
    assert (outputs["samples"], receipt["removed"]) == (120, 40)
    assert otk.load("model.otk").erased_classes == [2]


def test_cli_runs_on_two_torchrun_nodes(image_directory, checkpoint):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        servers.find_free_port(),
    ]
    command = ["-m", "otk", "attach", "--model.weights", checkpoint, "--data", image_directory, "--json"]
    command += ["--trainer.num_nodes", 2, "--trainer.accelerator", "cpu"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda rank: run_python(*launch, "--node-rank", rank, *command), range(2))
    assert (json.loads(first)["samples"], second) == (120, "")
    assert otk.load("model.otk").proxy.statistics.counts.sum().item() == pytest.approx(120)
