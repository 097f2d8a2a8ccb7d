"""What each process does in test_distributed.py. Run alone, it gives the results of one process."""

import copy
import csv
import sys
from pathlib import Path

import purge_cases
import torch
import torch.distributed as dist
from blobs import GROUP, TEST_X, X, Y, create_dataset, get_network, get_stored_statistics, select_samples
from lightning import Callback, Trainer
from metric_cases import METRIC_CASES, N, update_metric
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import otk
from otk.callbacks import Attach, Erasure
from otk.cli import main
from otk.unlearn.methods import POURD, SSD, NegGrad


def get_state(model):
    proxy = model.proxy
    sums = (proxy.class_sums, proxy.solution) if proxy.replaces_head else get_stored_statistics(proxy)
    return [*sums, proxy.sample_index.counts, model(TEST_X).softmax(1)]


def run_worker(directory, world_size):
    options = {
        "accelerator": "cpu",
        "devices": world_size,
        "strategy": "ddp" if world_size > 1 else "auto",
        "max_epochs": 2,
    }
    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    dist.all_gather_object = None  # it pickles, and takes the largest payload times the world size on every GPU
    results, erasure = {}, Erasure(samples=select_samples(GROUP == 4))

    class SubmitInLastProcess(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1 and trainer.global_rank == world_size - 1:
                erasure.submit(classes=[3])
                erasure.submit(samples=DataLoader(select_samples([0]), collate_fn=lambda items: default_collate(items)))

    model = otk.load(directory / "start.otk", get_network())
    trainer = Trainer(callbacks=[SubmitInLastProcess(), erasure], **options)
    trainer.fit(model, DataLoader(create_dataset(X, Y), 64))
    rank = trainer.global_rank
    results["callback"] = get_state(model)

    # 479 divides by neither 2 nor 3, and a request of one sample leaves processes without any.
    uneven = create_dataset(X[:479], Y[:479])
    padded_loader = DataLoader(uneven, 50, sampler=DistributedSampler(uneven, world_size, rank))
    for mode in ("knockout", "paper", "exact"):
        model = otk.attach(
            get_network(), padded_loader, mode, random_features=64, trained_on_other_data=True, distributed=True
        )
        receipts = [
            otk.forget(model, samples=select_samples(indices), distributed=True)
            for indices in ([0], [1, 2], GROUP == 5)
        ]
        results[mode] = [*get_state(model), torch.tensor([receipt.removed for receipt in receipts])]
    for count in (257, 300):  # batches have 256 samples, so 257 leaves all ranks but the first without any
        model = otk.attach(get_network(), select_samples(slice(count)), "paper", epochs=3, distributed=True)
        codebook, up_projection = model.proxy.codebook, model.proxy.up_projection
        results[f"quantizer {count}"] = [codebook.down_projection, codebook.centroids, up_projection]
    tiny = otk.attach(
        (nn.Identity(), None),
        TensorDataset(X[:2], torch.arange(2)),
        "exact",
        random_features=4,
        trained_on_other_data=True,
        distributed=True,
    )
    results["tiny"] = get_state(tiny)
    try:
        otk.forget(model, samples=TensorDataset(torch.stack([X[9], X[9] * torch.nan]), Y[:2]), distributed=True)
    except otk.OTKError as error:
        results["error on all ranks"] = [torch.tensor("non-finite" in str(error))]

    for name, (build, _, columns) in METRIC_CASES.items():
        metric, active_rank_count = build(), max(1, world_size - 1)  # the last process sees nothing
        for indices in torch.arange(N)[rank::active_rank_count].split(400) if rank < active_rank_count else ():
            update_metric(metric, columns, indices)
        results[f"metric {name}"] = [metric.compute()]

    device_options = {name: options[name] for name in ("devices", "strategy")}
    for method in (SSD(alpha=2), NegGrad(lr=0.1, batch_size=120), POURD(epochs=2, batch_size=120)):
        net = (
            get_network() if isinstance(method, SSD | POURD) else get_network()[:1]
        )  # BatchNorm would see each shard alone
        results[type(method).__name__] = [
            method(net, create_dataset(X, Y), [2], trainer=device_options).model(TEST_X).detach()
        ]

    classifier = otk.Classifier(nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 4)), otk.Training(lr=0.1))
    attach = Attach(directory / f"trained-{world_size}.otk")
    Trainer(callbacks=[attach, Erasure(classes=[0])], **options).fit(classifier, DataLoader(uneven, 16, shuffle=True))
    trained = otk.load(attach.path, classifier)
    results["fit"] = [trained.proxy.sample_index.counts, (trained(TEST_X[1::12]).argmax(1) == 0).any()]

    method_erasure = Erasure(
        samples=select_samples(Y == 2), method=NegGrad(lr=0.1, batch_size=120), train_data=create_dataset(X, Y)
    )
    classifier, row_counts = otk.Classifier(copy.deepcopy(get_network()[:1]), otk.Training(lr=0)), []
    classifier.network.register_forward_hook(lambda _, inputs, __: row_counts.append(len(inputs[0])))
    Trainer(callbacks=[method_erasure], **options).fit(classifier, DataLoader(select_samples(slice(6)), 6))
    results["method callback"] = [classifier(TEST_X).detach(), torch.tensor(120 // world_size in row_counts)]

    if world_size == 2:
        arguments = ["--config", "digits", "--trainer.max_epochs", 1, "--model.options.width", 2, "--seeds", "[0]"]
        arguments += ["--methods", '["OutputMasking"]', "--trainer.accelerator", "cpu", "--trainer.devices", world_size]
        main(
            ["benchmark", *map(str, arguments), "--out", str(output_directory := directory / f"benchmark-{world_size}")]
        )
        rows = csv.DictReader((output_directory / "benchmark.csv").read_text("utf-8-sig").splitlines())
        assert [row["forget_accuracy"] for row in rows if row["method"] in ("knockout", "OutputMasking")] == ["0.0"] * 2

    path = directory / f"purged-{world_size}.otk"
    receipt = otk.purge(path, purge_cases.TRAIN, 4, net=purge_cases.get_network(), trainer=device_options)
    recall = purge_cases.measure_canary_recall(otk.load(path, purge_cases.Network()))
    results["purge"] = [torch.tensor([receipt.ok, recall <= 0.1, 3.9 < receipt.purge.epochs <= 4])]
    torch.save(results, directory / f"{world_size}-{rank}.pt")
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_worker(Path(sys.argv[1]), int(sys.argv[2]))
