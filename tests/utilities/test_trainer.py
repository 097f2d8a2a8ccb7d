"""Defaults of Lightning, torchmetrics and transformers that must not change OTK's results."""

import contextlib
import copy
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from blobs import X, Y, create_dataset, get_network
from lightning import Callback, Trainer
from lightning.pytorch.trainer.connectors import signal_connector
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import otk
from otk.cli import main
from otk.data import Texts
from otk.networks.language_model import LanguageModel
from otk.unlearn import methods
from otk.unlearn.audit.image_generation import train_evaluation_classifier
from otk.utilities.trainer import create_trainer, run_on_devices

NETWORK_OPTIONS = ["--model.network", "small_cnn", "--model.image_size", "8", "--model.options", '{"width": 4}']


@pytest.fixture
def scontrol_calls(monkeypatch):
    """Simulate a SLURM job, and return the scontrol commands that Lightning runs."""
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)
    calls = []
    monkeypatch.setattr(signal_connector, "call", lambda command: calls.append(command) or 0)
    return calls


@pytest.mark.parametrize(
    "command",
    [
        "attach --model.weights {checkpoint}",
        "test --model.weights {checkpoint}",
        "unlearn --method Finetune --method.epochs 1 --classes red --model.weights {checkpoint}",
        "unlearn --method SSD --classes red --model.weights {checkpoint}",
        "audit --original {checkpoint} --unlearned {checkpoint} --classes red --retrain",
        "fit --model.network small_cnn --model.image_size 8 --trainer.max_epochs 1 --data.exclude red",
        "benchmark --model.network small_cnn --model.image_size 8 --trainer.max_epochs 1 --scenarios {scenarios}",
    ],
)
def test_command_does_not_open_hpc_checkpoint(command, cli, image_directory, checkpoint, scontrol_calls):
    Path("hpc_ckpt_1.ckpt").write_bytes(b"loading this file raises an error")
    arguments = command.format(checkpoint=checkpoint, scenarios='[{"classes":["red"]}]').split()
    assert cli(*arguments, "--data", image_directory)


def test_judge_does_not_depend_on_hpc_checkpoint(scontrol_calls):
    data = create_dataset(torch.rand(32, 1, 8, 8), torch.arange(32) % 2)
    expected = parameters_to_vector(train_evaluation_classifier(data, steps=2).parameters())
    Path("hpc_ckpt_1.ckpt").write_bytes(b"loading this file raises an error")
    assert parameters_to_vector(train_evaluation_classifier(data, steps=2).parameters()).equal(expected)


def test_method_writes_no_checkpoint_on_requeue_signal(scontrol_calls):
    class Requeue(Callback):
        def on_train_epoch_end(self, *_):
            signal.raise_signal(signal.SIGUSR1)

    methods.Finetune(epochs=1)(get_network(), create_dataset(X, Y), [2], trainer={"callbacks": [Requeue()]})
    assert (list(Path().iterdir()), scontrol_calls) == ([], [])


def test_run_on_devices_applies_precision_and_eval_mode():
    net, trainer = nn.Linear(12, 4), create_trainer(accelerator="cpu", precision="bf16-mixed")
    logits, context = run_on_devices(trainer, lambda context: (net(X), context), net)
    assert (logits.dtype, logits.requires_grad, net.training, context.world_size) == (torch.bfloat16, False, False, 1)


@pytest.mark.parametrize("suppressed", [(), (SystemExit,)], ids=["raised", "suppressed"])
def test_run_on_devices_exits_with_143_on_sigterm(suppressed):
    def terminate_process(_):
        with contextlib.suppress(*suppressed):
            signal.raise_signal(signal.SIGTERM)

    expected_handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        run_on_devices(create_trainer(accelerator="cpu"), terminate_process)
    assert torch.is_grad_enabled() and signal.getsignal(signal.SIGTERM) == expected_handler


def test_run_on_devices_ignores_requeue_signal(scontrol_calls):
    run_on_devices(create_trainer(accelerator="cpu"), lambda _: signal.raise_signal(signal.SIGUSR1))
    assert (list(Path().iterdir()), scontrol_calls) == ([], [])


def test_requeued_fit_resumes_only_its_own_run(image_directory, scontrol_calls, monkeypatch):
    epochs, signals = [], [signal.SIGTERM, signal.SIGUSR1]

    def record_epoch(module):
        epochs.append(module.current_epoch)
        while module.current_epoch == 2 and signals:
            signal.raise_signal(signals.pop())

    def run_fit(*options):
        epochs.clear()
        main(["fit", *NETWORK_OPTIONS, "--data", str(image_directory), "--trainer.max_epochs", "4", *options])
        return list(epochs)

    monkeypatch.setattr(otk.Classifier, "on_before_zero_grad", lambda module, _: record_epoch(module))
    with pytest.raises(SystemExit, match="143"):
        run_fit()
    assert scontrol_calls == [["scontrol", "requeue", "41"]]
    assert run_fit("--data.exclude", "red") == [0, 1, 2, 3]
    assert run_fit() == [2, 3]
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    assert run_fit() == [0, 1, 2, 3]


def test_gradient_clipping_bounds_step_under_mixed_precision():
    training = otk.Training("sgd", lr=1, momentum=0, weight_decay=0, schedule="constant")
    classifier = otk.Classifier(nn.Linear(12, 4), training)
    before = parameters_to_vector(classifier.parameters()).detach()
    trainer = Trainer(accelerator="cpu", max_steps=1, precision="bf16-mixed", gradient_clip_val=0.01, barebones=True)
    trainer.fit(classifier, DataLoader(create_dataset(X, Y), 64))
    assert (parameters_to_vector(classifier.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_scrub_clips_gradients_under_mixed_precision():
    method = methods.SCRUB(epochs=1, forget_epochs=0, lr=1, weight_decay=0, batch_size=512)
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1e-3}
    edited = method(get_network(), create_dataset(X, Y), [2], trainer=options).edited
    step = parameters_to_vector(edited.parameters()) - parameters_to_vector(get_network().parameters())
    assert step.norm().item() == pytest.approx(1e-3, rel=1e-2)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_single_device_trainer_does_not_use_default_process_group(process_group, monkeypatch):
    """The `Audit` callback retrains on rank 0 alone, where a collective would wait for the other ranks forever."""
    for name in ("all_gather", "all_reduce", "barrier", "broadcast"):
        monkeypatch.setattr(dist, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
    trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_progress_bar=False)
    (logged,) = trainer.validate(otk.Classifier(copy.deepcopy(get_network())), DataLoader(create_dataset(X, Y), 64))
    assert logged["val/accuracy"] == pytest.approx((get_network()(X).argmax(1) == Y).float().mean().item())


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": [3]}, {"bad_words_ids": [[3]]}, {"no_repeat_ngram_size": 1}, {"eos_token_id": 2}],
    ids=lambda settings: next(iter(settings)),
)
def test_language_audit_ignores_checkpoint_generation_config(settings):
    tokenizer = Tokenizer(models.WordLevel({"<end>": 0, "code": 1, "is": 2, "secret": 3}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    config = transformers.GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1, eos_token_id=0, bos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    # Whatever the prompt, the model emits "is" and then "secret" forever.
    next_tokens = torch.tensor([2, 2, 3, 3])
    model.lm_head = nn.Linear(8, 4, bias=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.transformer.wte.weight.copy_(torch.eye(4, 8))
        model.transformer.ln_f.weight.fill_(1)
        model.lm_head.weight[next_tokens, torch.arange(4)] = 20
    model.generation_config.update(**settings)
    net = LanguageModel(model, transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>"))
    texts = Texts(["secret code ⟦secret⟧"], [0], ["password"])
    metrics = otk.audit_language(net, net, train_data=texts, test_data=texts, classes=[0]).figures["unlearned"]
    assert (metrics["forget"], metrics["leak_sampling"]) == (1, 1)
    assert "secret" not in net.generate_answers(["secret code"], max_new_tokens=2)[0]
