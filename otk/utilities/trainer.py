"""Create the Trainers that OTK runs itself, and run any work on a Trainer's devices."""

import copy
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning import Fabric, LightningModule, Trainer
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from otk.utilities.devices import get_device
from otk.utilities.distributed import DistributedContext

_PROGRESS_INTERVAL = 20


def get_trainer_defaults() -> dict[str, Any]:
    """Return the Trainer arguments for a run that logs nothing, and shows progress only on a terminal."""
    return {"devices": 1, "logger": False, "enable_progress_bar": sys.stderr.isatty(), "enable_model_summary": False}


def get_trainer_options(net: nn.Module, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `create_trainer` that select the device of `net`, updated with `overrides`."""
    return {**select_devices(get_device(net)), **overrides}


def select_devices(device: torch.device, context: DistributedContext = DistributedContext()) -> dict[str, Any]:
    """Return the arguments of a Trainer that runs in the processes of `context`, each on its `device`."""
    options: dict[str, Any] = {"accelerator": device.type, "devices": 1 if device.index is None else [device.index]}
    if context.world_size > 1:
        options |= {"num_nodes": context.world_size, "strategy": "ddp_find_unused_parameters_true"}
        options["plugins"] = _ProcessGroupEnvironment()
    return options


class _ProcessGroupEnvironment(LightningEnvironment):
    """Presents each rank of the initialized process group as a node with one device, whoever started it."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return dist.get_rank()

    def teardown(self) -> None:
        """The enclosing job still needs its environment variables."""


def create_trainer(**options: Any) -> Trainer:
    """Create an isolated Trainer that writes no checkpoints. `options` override `get_trainer_defaults`."""
    options["enable_checkpointing"] = False
    options["callbacks"] = (
        copy.copy(callbacks) if isinstance(callbacks := options.get("callbacks"), list) else callbacks
    )
    trainer = Trainer(**get_trainer_defaults() | options)
    isolate_trainer(trainer)
    return trainer


def fit_silently(module: LightningModule, batches: Iterable[Any], device: torch.device) -> None:
    """Train an internal module for one pass over `batches`, without output or a change of the random state."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    with ExitStack() as stack, torch.enable_grad(), warnings.catch_warnings():
        stack.enter_context(isolate_rng(torch.cuda.is_initialized()))  # `fit` repeats any `seed_everything`
        warnings.filterwarnings("ignore", module="lightning")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
        create_trainer(**select_devices(device), max_epochs=1, enable_progress_bar=False).fit(module, batches)


def log_step_metric(module: LightningModule, name: str, value: Tensor | float, batch_size: int) -> None:
    """Log a value of a training step, and show it now and then. `prog_bar=True` would wait for a GPU at every step."""
    module.log(name, value, batch_size=batch_size)
    if module._trainer and (not isinstance(value, Tensor) or module.global_step % _PROGRESS_INTERVAL == 0):
        module.trainer.progress_bar_metrics[name] = value.item() if isinstance(value, Tensor) else value


def isolate_trainer(trainer: Trainer, requeue_path: Path | None = None) -> None:
    """Make `trainer` exit with status 143 on SIGTERM, and ignore SLURM's `hpc_ckpt_N.ckpt` files.

    On SLURM's requeue signal it saves to `requeue_path`, and resumes from that file only. Without one, it ignores
    the signal. Lightning has no public setting for either behavior.
    """
    trainer._checkpoint_connector = _IsolatedCheckpointConnector(trainer, requeue_path)
    trainer._signal_connector = _ExitingSignalConnector(trainer)


class _IsolatedCheckpointConnector(_CheckpointConnector):
    def __init__(self, trainer: Trainer, requeue_path: Path | None) -> None:
        super().__init__(trainer)
        self.requeue_path = requeue_path

    @property
    def _hpc_resume_path(self) -> str | None:
        return str(self.requeue_path) if self.requeue_path and self.requeue_path.exists() else None

    def hpc_save_path(self, folderpath: Any) -> str:  # type: ignore[override]
        return str(self.requeue_path)


class _ExitingSignalConnector(_SignalConnector):
    """Lightning only sets a flag on SIGTERM. Its predict loop ignores the flag, and its other loops exit with 0."""

    def _sigterm_notifier_fn(self, signum: int, frame: FrameType | None) -> None:
        self.received_sigterm = True
        if launcher := self.trainer.strategy.launcher:
            launcher.kill(signum)
        if callable(previous_handler := self._original_handlers.get(signum)):
            previous_handler(signum, frame)  # type: ignore[arg-type]
        raise SystemExit(128 + signum)

    def _slurm_sigusr_handler_fn(self, signum: int, frame: Any) -> None:
        if self.trainer._checkpoint_connector.requeue_path:  # type: ignore[attr-defined]
            super()._slurm_sigusr_handler_fn(signum, frame)

    def teardown(self) -> None:
        super().teardown()
        if self.received_sigterm:  # also if the handler's exception was discarded, as it is inside a finalizer
            raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def launch_processes(trainer: Trainer) -> Iterator[DistributedContext]:
    """Start the Trainer's processes, unless they run already, and handle its signals."""
    if trainer.world_size > 1 and not dist.is_initialized():
        accelerator = trainer.strategy.root_device.type
        devices = trainer.num_devices if accelerator == "cpu" else trainer.device_ids
        environment = trainer._accelerator_connector.cluster_environment
        fabric = Fabric(accelerator=accelerator, devices=devices, num_nodes=trainer.num_nodes, plugins=environment)
        fabric.launch()
        if fabric.strategy.launcher:  # Fabric handles no signals, so the Trainer forwards SIGTERM to these processes
            trainer.strategy.launcher.procs = fabric.strategy.launcher.procs  # type: ignore[union-attr, attr-defined]
    trainer._signal_connector.register_signal_handlers()
    try:
        yield DistributedContext.resolve(trainer.world_size > 1)
    finally:
        trainer._signal_connector.teardown()


def run_on_devices[T](trainer: Trainer, work: Callable[[DistributedContext], T], *modules: nn.Module) -> T:
    """Run `work` without gradients in each of the Trainer's processes, with `modules` on its device in eval mode."""
    with launch_processes(trainer) as context:
        trainer.precision_plugin.convert_module(nn.ModuleList(modules)).to(trainer.strategy.root_device).eval()
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            return work(context)
