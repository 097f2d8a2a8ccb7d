"""The proxied model: a frozen encoder, a proxy, and a frozen head."""

from typing import Any, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn

from otk.data.batches import Inputs, count_samples, unpack_batch
from otk.data.images import Preprocessing
from otk.errors import OTKError
from otk.networks.checkpoint import read_checkpoint
from otk.networks.spec import NetworkSpec
from otk.networks.split import compute_head_logits
from otk.proxy import Proxy
from otk.proxy.serialization import deserialize_proxy, serialize_proxy
from otk.tasks.training import get_stage_name
from otk.utilities.messages import wrap_bytes
from otk.utilities.precision import cast_to_module, full_precision


class ProxiedModel(LightningModule):
    """A model that can forget. `otk.attach` and `otk.load` return one.

    It has nothing to train, so `Trainer.fit` only measures it. Its state dict holds the proxy, and loading an older
    one restores nothing that was erased.

    Attributes:
        switch: Set it to False to leave the logits of erased classes as the head gives them.
    """

    def __init__(self, encoder: nn.Module, head: nn.Module, proxy: Proxy, sibling: Self | None = None) -> None:
        super().__init__()
        self.encoder, self.proxy, self.head = encoder, proxy, head
        self._recipe: dict[str, Any] | None = sibling._recipe if sibling else None
        # In a tuple, so that a loss which is a module stays out of the state dict.
        self._loss: tuple[Any] = sibling._loss if sibling else (None,)
        self.switch, self.automatic_optimization, self.training = True, False, False
        # DDP refuses a module without a trainable parameter. Its device is the proxy's, so siblings share it.
        device = cast_to_module(cast_to_module(torch.empty(0), head), encoder).device
        self._for_ddp: nn.Parameter = sibling._for_ddp if sibling else nn.Parameter(torch.empty(0, device=device))
        for module in (encoder, head):
            if module.training:  # traversing a frozen encoder again would add half to a request's time
                module.eval()
        self.prepare_proxy(proxy)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the outputs."""
        return self.proxy.metadata.classes

    @property
    def spec(self) -> NetworkSpec | None:
        """The network's name and preprocessing, if the proxy stores them."""
        return NetworkSpec(**self.proxy.metadata.spec) if self.proxy.metadata.spec else None

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of one input, if that is a tensor of real numbers and the proxy records it."""
        shape, spec = self.proxy.metadata.input_shape, self.spec
        is_image = spec and spec.image_size and not spec.takes_text
        return tuple(shape) if shape else spec.preprocessing.shape if spec and is_image else None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How an image becomes an input, if the model takes images and the proxy records that."""
        spec = self.spec
        return spec.preprocessing if spec and spec.image_size and spec.preprocessing.shape == self.input_shape else None

    @property
    def recipe(self) -> dict[str, Any] | None:
        """How the weights were first trained, if `otk fit` or one of OTK's training modules trained them."""
        if recipe := self._recipe or getattr(getattr(self.encoder, "network", None), "recipe", None):
            return recipe if isinstance(recipe, dict) and "training" in recipe else None
        weights = self.spec and self.spec.weights
        stored = read_checkpoint(weights).get("otk", {}) if weights and weights.is_file() else {}
        return stored if "training" in stored else None

    @recipe.setter
    def recipe(self, recipe: dict[str, Any] | None) -> None:
        self._recipe = recipe

    @property
    def loss(self) -> Any:
        """What `otk.attach` got as `loss`. No file stores it."""
        return self._loss[0]

    @property
    def config(self) -> Any:
        """The configuration of a transformers model."""
        return self.encoder.get_submodule("network").config

    def can_generate(self) -> bool:
        """For `transformers.pipeline`."""
        return hasattr(self, "generate")

    def require_purged(self) -> None:
        """Refuse to hand out plain weights that still hold erased data."""
        if count := len(self.proxy.unpurged_requests):
            raise OTKError(f"Plain weights would serve the data of {count:,} requests again. Run `otk purge` first.")

    def replace_parts(self, other: Self) -> None:
        """Take over the weights, the proxy and the recipe of `other`."""
        self._modules.update(other._modules)
        self._recipe = other._recipe

    @property
    def erased_classes(self) -> list[int]:
        """The indices of the erased classes."""
        return self.proxy.erased_classes

    def with_proxy(self, proxy: Proxy) -> Self:
        """Return a model that shares this encoder and head, and that requests edit independently."""
        return type(self)(self.encoder, self.head, proxy, sibling=self)

    def prepare_proxy[P: Proxy](self, proxy: P) -> P:
        """Build the buffers of `proxy` on this model's device, so that it can be assigned to `self.proxy`."""
        # The buffers may later be used in a pass that takes gradients, or that runs in another precision.
        with torch.inference_mode(False):
            if proxy.output_switch is None:
                with torch.no_grad(), full_precision(self.head):
                    proxy.prepare_inference(self.compute_head_logits)
                if self._for_ddp.is_cpu:  # where the buffers were just built
                    return proxy
            return proxy.to(self._for_ddp.device)

    def forward(self, inputs: Inputs) -> Tensor:
        proxy = self.proxy  # read once, since another thread may replace it
        outputs = self.compute_outputs(proxy, self.encoder(inputs))[1]
        return proxy.mask_logits(outputs) if self.switch else outputs

    def features(self, inputs: Inputs) -> Tensor:
        """Return the representation that the head receives."""
        return self.apply_proxy(self.proxy, self.encoder(inputs))

    def compute_outputs(self, proxy: Proxy, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the representation and the unmasked output that `proxy` gives, on the device of `encoded`."""
        features = self.apply_proxy(proxy, encoded.to(self._for_ddp.device))
        return features.to(encoded.device), proxy.compute_logits(features, self.compute_head_logits).to(encoded.device)

    def apply_proxy(self, proxy: Proxy, encoded: Tensor) -> Tensor:
        """Pass the encoder's features through `proxy`, in float32."""
        with torch.autocast((device := self._for_ddp.device).type, enabled=False):
            return proxy(encoded.to(device, torch.float32), self.compute_head_logits).to(encoded.device)

    def compute_head_logits(self, features: Tensor) -> Tensor:
        """Return the head's output for any features."""
        return compute_head_logits(self.head, features)

    def compute_batch_metrics(self, batch: Any) -> dict[str, Tensor]:
        """Return the means over a batch that the Trainer's loops log."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: a parent's `train()` would otherwise update BatchNorm's statistics."""
        return super().train(False)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self._log_batch_metrics(batch)
        optimizer: Any = self.optimizers()
        optimizer.step()  # changes nothing, but Lightning counts steps by it, and checkpoints only on new steps

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._log_batch_metrics(batch)

    test_step = validation_step

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self(unpack_batch(batch)[0])

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD([self._for_ddp], lr=0)

    def get_extra_state(self) -> Tensor:
        return wrap_bytes(serialize_proxy(self.proxy))

    def set_extra_state(self, state: Tensor) -> None:
        stored = deserialize_proxy(state.cpu().numpy().tobytes(), "The checkpoint's proxy")
        if stored.metadata.weights_digest != self.proxy.metadata.weights_digest:
            raise OTKError("The checkpoint's proxy was made for another model.")
        if stored.includes_erasures(self.proxy):
            self.proxy = self.prepare_proxy(stored)
        elif not self.proxy.includes_erasures(stored):
            raise OTKError("The checkpoint and the model have each erased something that the other has not.")

    def _log_batch_metrics(self, batch: Any) -> None:
        inputs = unpack_batch(batch)[0]
        options = {"batch_size": count_samples(inputs), "sync_dist": not self.trainer.training}
        for name, value in self.compute_batch_metrics(batch).items():
            self.log(f"{get_stage_name(self.trainer)}/{name}", value, **options)  # type: ignore[arg-type]
