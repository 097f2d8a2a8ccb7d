"""What interfaces.py times: each feature, on models and data that nothing was tuned on.

The networks are so small that overheads show. The images are JPEG crops of scikit-learn's sample photographs.
"""

import contextlib
import copy
import importlib.util
import io
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import DEVICE, Harness, Seconds, read_clock, run_command
from lightning import Callback, Fabric
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, Subset

import otk
from otk.callbacks import Attach, Audit, Erasure
from otk.data import ImageFolder, Profiles
from otk.data.loader import BatchReader
from otk.networks.image_classifiers import small_cnn
from otk.networks.split import Encoder, forward_in_chunks
from otk.proxy.packed_matrix import PackedSymmetricMatrix
from otk.unlearn.methods import SSD
from otk.utilities.devices import move_tensors

NETWORK, IMAGE_SIZE, CLASS_COUNT = "mobilenetv3_small_100", 96, 20


@dataclass(frozen=True)
class Feature:
    """The calls are given a fresh copy of `model`, which is also the state of the commands' and the server's file."""

    name: str
    size: int
    model: otk.ProxiedModel
    run_python: Callable[[Any], Any]
    run_baseline: Callable[[], Any]
    """The work that no implementation avoids."""
    cli_arguments: Sequence[Any] = ()
    create_callback: Callable[[], Callback] | None = None
    module: Any = None
    """A plain module for the callback's run, in place of the model."""
    http_call: tuple[str, Callable[[], dict]] | None = None
    """An HTTP path, and what is sent to it."""
    run_peer: Callable[[], Any] | None = None
    library: str = "timm"
    """What a script must import to build the network."""


def write_images(root: Path, count: int) -> Path:
    """Each class is one region of a photograph."""
    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for split, size in () if root.exists() else (("train", count), ("test", count // 5)):
        for index in range(size):
            label = index % CLASS_COUNT
            top, left = np.array([150 * (label // 2 % 2), 100 * (label // 4)]) + rng.integers(0, 100, 2)
            (directory := root / split / f"region{label:02}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(photos[label % 2][top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]).save(
                directory / f"{index}.jpg"
            )
    return root


@torch.no_grad()
def run_forward(net: Any, *datasets: Any) -> None:
    """Read the data as OTK does, in its batch and chunk sizes, and only run the network."""
    for data in datasets:
        torch.cat([forward_in_chunks(Encoder(net), inputs) for inputs, _ in BatchReader(data)]).cpu()


def read_split(root: Path, spec: otk.NetworkSpec, split: Any) -> Callable[[], Any]:
    """Return a function that gives the split without decoded images, so that no run gains from an earlier one."""
    data = ImageFolder(root)
    data.preprocessing = spec.preprocessing
    return partial(replace, data.dataset(split), cache=None)


def measure_network_time(run: Callable[[], Any], *modules: torch.nn.Module) -> Seconds:
    """Return the part of the time of `run` that passes inside `modules`."""
    times: list[float] = []
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda *_: times.append(-read_clock())))
            stack.enter_context(module.register_forward_hook(lambda *_: times.append(read_clock())))
        run()
    return Seconds(math.fsum(times))


def create_erased_copy(model: otk.ProxiedModel, **request: Any) -> otk.ProxiedModel:
    otk.forget(edited := model.with_proxy(model.proxy), **request)
    return edited


def save_untrained_network(harness: Harness, spec: otk.NetworkSpec, name: str) -> tuple[Any, otk.NetworkSpec]:
    """A network with its initial weights, which cost as much as any, in a file that names it."""
    net, built = spec.build()
    torch.save({"state_dict": net.state_dict(), "otk": {"spec": built.to_dict()}}, harness.work_directory / name)
    return net.eval().to(DEVICE), replace(built, weights=harness.work_directory / name)


class ClassifierWorkload:
    """A MobileNetV3-Small at 96 pixels, on `count` images, of which a request names `request_size`."""

    def __init__(self, harness: Harness, count: int, request_size: int) -> None:
        self.work_directory = harness.work_directory
        self.root = write_images(self.work_directory / f"crops-{count}", count)
        self.count, self.request_size, self.weights = count, request_size, harness.work_directory / "crops.ckpt"
        if not self.weights.exists():
            run = ["--trainer.max_epochs", 2, "--data.batch_size", 32, "--trainer.logger", "false"]
            network = ["--model.network", NETWORK, "--model.image_size", IMAGE_SIZE]
            run_command("fit", *network, *run, "--data", self.root, "--out", self.weights)
        self.net = otk.Classifier(otk.NetworkSpec(weights=self.weights)).eval().to(DEVICE)
        self.read_train, self.read_test = (read_split(self.root, self.net.spec, split) for split in ("train", "test"))
        self.files = self.train.items[:request_size]
        self.manifest_path = self.work_directory / "files.txt"
        self.manifest_path.write_text("\n".join(str(file.absolute()) for file in self.files))

    train = property(lambda self: self.read_train())
    test = property(lambda self: self.read_test())
    subset = property(lambda self: Subset(self.train, range(self.request_size)))

    def read_uploads(self) -> dict:
        return {"files": [("pictures", file.read_bytes()) for file in self.files]}

    def create_peer_run(self, count: int) -> Callable[[], None] | None:
        """Return a function that runs SUPREME's SSD on `count` samples, or None if SUPREME is not installed."""
        if not importlib.util.find_spec("supreme"):
            return None
        ssd = importlib.import_module("supreme.methods.unlearning_methods.ssd").ssd

        def load_batches(data: Any) -> list:
            return [(x.to(DEVICE), y, y.to(DEVICE)) for x, y in DataLoader(data, 64)]

        def run_peer() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                datasets = load_batches(Subset(self.train, range(count))), load_batches(self.train)
                ssd(Fabric(devices=1), 1, False, copy.deepcopy(self.net.network), *datasets, 1, 10)

        return run_peer

    def create_attach_feature(self, name: str, run_baseline: Callable, **options: Any) -> Feature:
        arguments = [argument for key, value in options.items() for argument in (f"--{key}", value)]
        return Feature(
            name,
            self.count,
            otk.attach(self.net, self.train, spec=self.net.spec, **options),
            lambda _: otk.attach(self.net, self.train, **options),
            lambda: (run_forward(self.net, self.train), run_baseline()),
            ["attach", "--model.weights", self.weights, "--data", self.root, *arguments],
            lambda: Attach(self.work_directory / "callback.otk", data=self.train, options=options),
            self.net,
        )

    def create_request_feature(self, name: str, model: otk.ProxiedModel, run_baseline: Callable) -> Feature:
        return Feature(
            name,
            self.request_size,
            model,
            lambda model: otk.forget(model, samples=self.subset),
            lambda: (run_forward(self.net, self.subset), run_baseline()),
            ["unlearn", "--samples", self.manifest_path],
            lambda: Erasure(samples=self.subset),
            http_call=("/requests/pictures", self.read_uploads),
        )

    def create_predict_feature(self, name: str, model: otk.ProxiedModel) -> Feature:
        return Feature(
            name,
            self.request_size,
            model,
            lambda model: run_forward(model, self.subset),
            lambda: run_forward(self.net, self.subset),
            ["predict", "--inputs", self.manifest_path],
            http_call=("/predictions/pictures", self.read_uploads),
        )

    def create_knockout_features(self) -> Iterator[Feature]:
        yield (attach_feature := self.create_attach_feature("Attach", lambda: None))
        initial_model, edited_model = attach_feature.model, create_erased_copy(attach_feature.model, classes=[0])
        probes = torch.randn(192, initial_model.head.in_features, device=DEVICE)  # those of the check
        yield Feature(
            "Class request",
            self.count,
            initial_model,
            lambda model: otk.forget(model, [0]),
            lambda: edited_model.compute_outputs(edited_model.proxy, probes),
            ["unlearn", "--classes", 0],
            lambda: Erasure([0]),
            http_call=("/requests/classes", lambda: {"json": {"classes": [0]}}),
            run_peer=self.create_peer_run(self.count // CLASS_COUNT),
        )
        yield replace(
            self.create_request_feature("Sample request", initial_model, lambda: None),
            run_peer=self.create_peer_run(self.request_size),
        )
        yield self.create_predict_feature("Predict", edited_model)
        yield Feature(
            "Audit",
            self.count,
            edited_model,
            lambda model: otk.audit(self.net, model, train_data=self.train, test_data=self.test),
            lambda: run_forward(self.net, self.train, self.test),
            ["audit", "--data", self.root, "--out", self.work_directory / "crops-audit"],
            lambda: Audit(self.train, self.test),
        )
        example = torch.zeros(2, 3, IMAGE_SIZE, IMAGE_SIZE, device=DEVICE)
        output_path = self.work_directory / "crops.pt2"
        yield Feature(
            "Export",
            self.count,
            edited_model,
            lambda model: otk.export(model, output_path),
            lambda: torch.export.save(
                torch.export.export(self.net.network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
                output_path,
            ),
            ["export", "--out", output_path],
        )

    def create_exact_features(self) -> Iterator[Feature]:
        def invert_gram() -> None:
            (gram := PackedSymmetricMatrix.from_rows(rows).to_dense()).diagonal().add_(1)
            torch.cholesky_inverse(torch.linalg.cholesky(gram))

        def update_inverse() -> None:
            inverse.add_gram(inverse.multiply_rows(rows[: self.request_size]))

        attach_feature = self.create_attach_feature(
            "Exact: attach", invert_gram, mode="exact", trained_on_other_data=True
        )
        initial_model, inverse = attach_feature.model, move_tensors(attach_feature.model.proxy.inverse_gram, DEVICE)
        rows, edited_model = (
            torch.randn(self.count, inverse.size, device=DEVICE).double(),
            create_erased_copy(initial_model, samples=self.subset),
        )
        yield attach_feature
        yield (request := self.create_request_feature("Exact: request", initial_model, update_inverse))
        addition_directory = self.work_directory / f"crops-added-{self.request_size}"
        for file in self.files:
            (addition_directory / file.parent.name).mkdir(parents=True, exist_ok=True)
            (addition_directory / file.parent.name / file.name).write_bytes(file.read_bytes())
        # `add` skips erased samples, so it starts from a model that never held these.
        remaining_data = Subset(self.train, range(self.request_size, self.count))
        incomplete_model = otk.attach(self.net, remaining_data, "exact", spec=self.net.spec, trained_on_other_data=True)
        yield Feature(
            "Exact: add",
            self.request_size,
            incomplete_model,
            lambda model: otk.add(model, self.subset),
            request.run_baseline,
            ["add", "--data", addition_directory],
        )
        yield self.create_predict_feature("Exact: predict", edited_model)

    def create_method_features(self) -> Iterator[Feature]:
        def compute_gradients() -> None:
            for data in (Subset(train := self.train, range(self.count // CLASS_COUNT)), train):
                for inputs, labels in DataLoader(data, 64):
                    torch.nn.functional.cross_entropy(self.net(inputs), labels.to(DEVICE)).backward()

        files = ["--model.weights", self.weights, "--data", self.root, "--out", self.work_directory / "crops-ssd.ckpt"]
        yield Feature(
            "SSD",
            self.count,
            otk.attach(self.net, self.test, spec=self.net.spec),
            lambda _: SSD()(self.net, self.train, [0]),
            compute_gradients,
            ["unlearn", "--method", "SSD", "--classes", 0, *files],
            lambda: Erasure([0], method=SSD(), train_data=self.train),
            self.net,
            run_peer=self.create_peer_run(self.count // CLASS_COUNT),
        )


def create_generative_features(
    task_name: str,
    library: str,
    net: Any,
    spec: otk.NetworkSpec,
    read_train: Callable,
    encode: Callable,
    arguments: list,
) -> list[Feature]:
    """Attaching and a class request, for a language model or a generator."""
    initial_model = otk.attach(net, read_train(), spec=spec)
    edited_model = create_erased_copy(initial_model, classes=[1])
    probes = torch.randn(512, math.prod(getattr(net, "shape", None) or [net.output_layer.in_features]), device=DEVICE)
    feature = partial(Feature, size=len(read_train()), model=initial_model, library=library)
    return [
        feature(
            name=f"{task_name}: attach",
            run_python=lambda _: otk.attach(net, read_train()),
            run_baseline=lambda: encode(read_train()),
            cli_arguments=["attach", "--model.weights", spec.weights, *arguments],
        ),
        feature(
            name=f"{task_name}: request",
            run_python=lambda model: otk.forget(model, [1]),
            run_baseline=lambda: edited_model.apply_proxy(edited_model.proxy, probes),
            cli_arguments=["unlearn", "--classes", 1],
        ),
    ]


def create_audit_feature(attach: Feature, audit: Callable, measure_bound: Callable, arguments: list) -> Feature:
    """The audit of a generative model. Both functions take the unlearned model."""
    model = create_erased_copy(attach.model, classes=[1])
    return replace(
        attach,
        name=attach.name.replace("attach", "audit"),
        model=model,
        run_python=audit,
        run_baseline=lambda: measure_bound(model),
        cli_arguments=["audit", *arguments, "--out", model.spec.weights.with_suffix(".audit")],
    )


def create_language_features(harness: Harness, count: int) -> Iterator[Feature]:
    """A GPT-2 of two layers and width 128, on synthetic profiles. The bounds are the time inside the network."""
    data, sizes = Profiles(count, seed=7), {"n_layer": 2, "n_embd": 128, "n_head": 4}
    net, spec = save_untrained_network(
        harness, otk.NetworkSpec("lm/distilbert/distilgpt2", options=sizes, classes=data.classes), "lm.pt"
    )
    arguments = ["--data", "Profiles", "--data.count", count, "--data.seed", 7]
    train, test = data.dataset("train"), data.dataset("test")

    def encode_texts(train: Any) -> Seconds:
        return measure_network_time(lambda: otk.attach(net, train), net.model, net.output_layer)

    def run_audit(model: otk.ProxiedModel) -> None:
        otk.audit_language(net, model, train_data=train, test_data=test)

    def measure_bound(model: Any) -> Seconds:
        return measure_network_time(lambda: run_audit(model), net.model, model.network.model)

    library = "transformers.models.gpt2.modeling_gpt2"
    features = create_generative_features("Language", library, net, spec, lambda: train, encode_texts, arguments)
    yield from (*features, create_audit_feature(features[0], run_audit, measure_bound, arguments))
    prompts = [text.partition(" ⟦")[0] for text in test.items[: count // 5]]
    yield Feature(
        "Language: generate",
        len(prompts),
        create_erased_copy(features[0].model, classes=[1]),
        lambda model: model.network.generate_answers(prompts, min_new_tokens=8, max_new_tokens=8),
        lambda: net.generate_answers(prompts, min_new_tokens=8, max_new_tokens=8),
    )


def create_generator_features(harness: Harness, count: int) -> Iterator[Feature]:
    """A narrow VQ-VAE at 32 pixels. The audit's bound includes the training of its judge."""
    root = write_images(harness.work_directory / f"crops-{count}", count)
    net, spec = save_untrained_network(
        harness, otk.NetworkSpec("vqvae", options={"widths": [16, 32, 32]}, classes=ImageFolder(root).classes), "vq.pt"
    )
    read_train, read_test = (read_split(root, spec, split) for split in ("train", "test"))

    def run_audit(model: otk.ProxiedModel) -> None:
        otk.audit_generator(net, model, train_data=read_train(), test_data=read_test())

    def run_networks(_: Any) -> None:
        judge, test = small_cnn(CLASS_COUNT, 16).to(DEVICE, memory_format=torch.channels_last), read_test()
        optimizer, batches = torch.optim.AdamW(judge.parameters(), fused=True), list(DataLoader(read_train(), 32))
        for inputs, labels in itertools.islice(itertools.cycle(batches), 600):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(judge(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()
        for _ in ("original", "unlearned"):
            run_forward(torch.nn.Sequential(net, judge.eval()), DataLoader(test, 64))
            with torch.no_grad():
                [judge(net.sample(64)) for _ in range(512 // 64)]

    def encode_images(train: Any) -> None:
        """Attach also encodes five variants each of up to 1,024 images."""
        run_forward(net.encoder, train, *5 * [Subset(train, range(min(count, 1024)))])

    library, arguments = "diffusers.models.autoencoders.vq_model", ["--data", root]
    features = create_generative_features("Generator", library, net, spec, read_train, encode_images, arguments)
    yield from (*features, create_audit_feature(features[0], run_audit, run_networks, arguments))
    yield Feature(
        "Generator: reconstruct",
        count // 40,
        create_erased_copy(features[0].model, classes=[1]),
        lambda model: run_forward(model, Subset(read_test(), range(count // 40))),
        lambda: run_forward(net, Subset(read_test(), range(count // 40))),
    )
