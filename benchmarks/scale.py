"""Attach, requests, a purge and an audit on synthetic features, at 100,000 and 1,000,000 samples."""

import logging
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from harness import Harness, measure_median_times, print_row
from torch.utils.data import DataLoader, Dataset, IterableDataset

import otk
from otk.data.batches import CollatedItems

FEATURE_COUNT, CLASS_COUNT = 768, 1000
SAMPLE_COUNTS = 100_000, 1_000_000


class FeatureStream(IterableDataset):
    """Classes overlap, and vary mostly along 64 directions that they share, as a real encoder's do."""

    def __init__(self, count: int) -> None:
        self.count, generator = count, torch.Generator().manual_seed(0)
        self.shared_axes = torch.randn(64, FEATURE_COUNT, generator=generator) / 8
        self.means = (
            0.25 * torch.randn(CLASS_COUNT, FEATURE_COUNT, generator=generator)
            + torch.randn(CLASS_COUNT, 64, generator=generator) @ self.shared_axes
        )

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        generator, labels = torch.Generator().manual_seed(1), torch.arange(CLASS_COUNT)
        for _ in range(self.count // CLASS_COUNT):
            noise = (
                torch.randn(CLASS_COUNT, 64, generator=generator) @ self.shared_axes
                + torch.rand(CLASS_COUNT, FEATURE_COUNT, generator=generator)
                - 0.5
            )
            yield self.means + noise, labels


def measure_size(harness: Harness, count: int) -> None:
    stream, head, path = (
        FeatureStream(count),
        torch.nn.Linear(FEATURE_COUNT, CLASS_COUNT),
        harness.work_directory / "scale.otk",
    )
    head.weight.data, head.bias.data = stream.means / 20, -stream.means.square().sum(1) / 40
    start_time = time.perf_counter()
    model = otk.attach((torch.nn.Identity(), head), DataLoader(stream, None))
    attach_seconds, statuses = time.perf_counter() - start_time, set()
    durations = sorted(
        measure_median_times(1, lambda: statuses.add(otk.forget(model, [index]).status))[0] for index in range(21)
    )
    otk.save(model, path, overwrite=True)
    print_row(
        count,
        attach_seconds,
        get_peak_gib(),
        1000 * durations[10],
        1000 * durations[-1],
        path.stat().st_size / 1e6,
        *statuses,
    )


class GeneratedRows(Dataset):
    """Rows of 64 numbers in 10 classes, which take no memory."""

    def __init__(self, count: int, start: int = 0) -> None:
        self.count, self.start, generator = count, start, torch.Generator().manual_seed(0)
        self.means, self.noise = (
            0.4 * torch.randn(10, 64, generator=generator),
            torch.randn(2, 2003, 64, generator=generator),
        )

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> CollatedItems:
        rows = torch.tensor(indices) + self.start
        noise = self.noise[0, rows % 2003] + self.noise[1, (rows // 2003 + 7 * rows) % 1999]
        return CollatedItems(self.means[rows % 10] + 0.7 * noise, (rows % 10).tolist())


def measure_lifecycle(harness: Harness, count: int, operation: str) -> None:
    """Each operation continues from the file of the one before. A request names 1 % of the ids, and is saved."""
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    train, test = DataLoader(GeneratedRows(count), 512), GeneratedRows(count // 10, count)
    optimizer, path = torch.optim.Adam(net.parameters(), 3e-3), harness.work_directory / "lifecycle.otk"
    for inputs, labels in DataLoader(GeneratedRows(50_000), 128):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    model, erased = None if operation == "attach" else otk.load(path, net), range(0, count, 101)
    run = {
        "attach": lambda: otk.save(otk.attach(net, train, ids=range(count)), path, overwrite=True),
        "request": lambda: (otk.forget(model, ids=erased), otk.save(model, path)),
        "audit": lambda: otk.audit(net, model, train_data=train, test_data=test, samples=erased),
        "purge": lambda: print(otk.purge(model, train, 1).status, end=" "),
    }[operation]
    print_row(operation, count, *measure_median_times(1, run), get_peak_gib())


def get_peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_in_process(function: Callable[..., None], *arguments: object) -> None:
    """Give `function` its own peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(function, *arguments).result()


def measure_many_classes(harness: Harness) -> None:
    """768 features, in 1,000 classes."""
    print_row("Samples", "Attach s", "Peak GiB", "Class request: median ms", "slowest ms", "File MB", "Receipts")
    for count in SAMPLE_COUNTS:
        run_in_process(measure_size, harness, count)


def measure_lifecycles(harness: Harness) -> None:
    print_row("Operation", "Samples", "Seconds", "Peak GiB")
    for count in SAMPLE_COUNTS:
        for operation in ("attach", "request", "audit", "purge"):
            run_in_process(measure_lifecycle, harness, count, operation)


if __name__ == "__main__":
    Harness.from_arguments(__doc__).run_parts(measure_many_classes, measure_lifecycles)
