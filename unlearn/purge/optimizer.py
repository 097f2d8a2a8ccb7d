"""The optimizer of a purge. It turns each weight matrix away from its old value, while it fits the retained data."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM, SECOND_MOMENT_WEIGHT = 0.85, 0.02
WARMUP_FRACTION = 0.05
MAX_RATE = 0.15
"""The longest step, relative to a tensor's radius. A run that would need longer ones misses its target."""
_INITIAL_EFFICIENCY = 9.0
"""The growth of a squared offset per squared rate, until the run has measured it."""
VECTOR_RATE_FACTOR = 0.15
"""Without anchors, the radius of a normalization's scale is far above what training changes, so vectors move slower."""
MIN_DECAY_FRACTION = 0.75
"""Where the data pins a matrix, its steps cancel out and never outgrow the limit. It is shrunk at this part of the
planned pace regardless."""
MAX_BLOCK_HEIGHT = 128
"""The work of orthogonalization grows with it. On whole matrices it would add 40 % to a ResNet-18's step."""
_CONTROL_INTERVAL = 8
_MAX_CPU_GROUP_SIZE = 2**18
"""Tensors are updated in groups, which saves an accelerator most launches. On a CPU a group must fit the cache."""
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 4


class RotationPlan(NamedTuple):
    """What a run is to do. A tensor's offset is its difference from its anchor, and its radius that offset's norm."""

    step_count: int
    target: float
    """The fraction of the old offset to carry over."""
    head_names: Collection[str]
    """The parameters of the output layer."""
    anchors: Mapping[str, Tensor]
    """The published weights that were fine-tuned, by parameter name. The default anchor is zero."""
    max_scale: float = 1.0
    """The multiple of its radius to which a matrix's offset may grow."""

    @property
    def initial_scale(self) -> float:
        """Published weights are a good start, so a fine-tuned network is first moved most of the way back."""
        return min(1, self.target * self.max_scale) if self.anchors else 1

    @property
    def total_decay(self) -> float:
        """The negative logarithm of the factor by which scaling back must shrink the old offset."""
        return max(0, math.log(self.initial_scale / self.max_scale / self.target))

    @property
    def total_growth(self) -> float:
        """How much the steps must add to a squared offset, in squared radii, to reach `target`."""
        final_scale = min(self.max_scale, self.initial_scale / self.target)
        return final_scale**2 * (1 + 2 * self.total_decay) - self.initial_scale**2


class RotationOptimizer(torch.optim.Optimizer):
    """Takes steps relative to each tensor's radius, and scales each matrix back when its offset outgrows the limit.

    The final offset is a multiple of the old one, plus a weighted sum of the steps. The peak rate is adjusted during
    the run, so that the old part ends at the plan's target. Without anchors, hidden matrices follow orthogonalized
    momentum, as in Muon. All other tensors follow Adam's direction.
    """

    @torch.no_grad()
    def __init__(self, module: nn.Module, plan: RotationPlan) -> None:
        parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        progress = {"lr": 0.0, "step": 0, "peak": 0.0, "squared_rates": 0.0}
        super().__init__([{"params": list(parameters.values()), **progress}], {})
        self.plan, self.anchors, count = plan, dict[Tensor, Tensor](), plan.step_count
        steps = torch.arange(count, dtype=torch.float64)
        self.schedule = ((steps + 1) / max(1, WARMUP_FRACTION * count)).minimum((count - steps) / count)
        self.min_decays = (
            MIN_DECAY_FRACTION * plan.total_decay * self.schedule.square().cumsum(0) / self.schedule.square().sum()
        )
        embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
        matrices, hidden_matrices = list[Tensor](), list[Tensor]()
        for name, weight in parameters.items():
            anchor = self.anchors[weight] = plan.anchors.get(name, weight.new_zeros(())).to(weight)
            state = self.state[weight] = {"radius": (weight - anchor).norm(), "momentum": torch.zeros_like(weight)}
            weight.lerp_(anchor, 1 - plan.initial_scale)
            is_matrix = weight.ndim > 1 and 1 < len(weight) < weight.numel()
            is_hidden = is_matrix and name not in plan.head_names and weight not in embeddings
            if plan.anchors or not is_hidden:
                state["second_moment"] = torch.zeros_like(weight)
            if is_matrix and state["radius"]:
                state["gradient_mass"] = weight.new_zeros(len(weight))
                state |= {"scale": weight.new_tensor(plan.initial_scale), "decay": weight.new_zeros(())}
                state["growth"] = weight.new_zeros(())
                (hidden_matrices if is_hidden else matrices).append(weight)
        self.measured_weights = dict.fromkeys(hidden_matrices or matrices)  # a linear model has only its head
        self.groups = self._group_weights(sorted(parameters.values(), key=lambda weight: weight.shape))

    @property
    def carried_over(self) -> float:
        """The old offset's part of the current one: the geometric mean over the hidden matrices that are in use."""
        # Moving towards published weights removes what was learned. Moving towards zero may change no output.
        min_scale = 1 if self.plan.anchors else 0
        decay = self._average_matrices(lambda state: state["decay"] + state["scale"].clamp(min=min_scale).log())
        return self.plan.initial_scale * math.exp(-decay)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        (group,) = self.param_groups
        if group["step"] % _CONTROL_INTERVAL == 0:
            group["peak"] = self._plan_peak_rate(group["step"], group["squared_rates"])
        rate = group["lr"] = group["peak"] * float(self.schedule[group["step"]])
        min_decay = float(self.min_decays[group["step"]])
        with torch.autocast(group["params"][0].device.type, enabled=False):
            for members in self.groups:
                if weights := [weight for weight in members if weight.grad is not None]:
                    self._update_weights(weights, rate, min_decay * (weights[0] in self.measured_weights))
        group["step"] += 1
        group["squared_rates"] += rate**2
        if group["step"] == len(self.schedule):
            self._reset_unused_rows()
        return loss

    def _average_matrices(self, measure: Callable[[dict[str, Tensor]], Tensor]) -> float:
        states = [self.state[weight] for weight in self.measured_weights]
        if not states:
            return 0
        masses = torch._foreach_norm([state["gradient_mass"] for state in states], 1)
        columns = {key: torch.stack([state[key] for state in states]) for key in ("scale", "decay", "growth")}
        is_used = torch.stack(masses) != 0
        return float((measure(columns) * is_used).sum() / is_used.sum().clamp(min=1))

    def _group_weights(self, weights: Sequence[Tensor]) -> list[list[Tensor]]:
        """Partition `weights` into lists whose members follow the same rule."""
        groups, sizes = defaultdict[Any, list[Tensor]](list), defaultdict[Any, int](int)
        for weight in weights:
            rule = *self.state[weight], weight in self.measured_weights, self.anchors[weight].ndim > 0
            sizes[rule] += weight.numel() * weight.is_cpu
            groups[rule, sizes[rule] // _MAX_CPU_GROUP_SIZE].append(weight)
        return list(groups.values())

    def _plan_peak_rate(self, step: int, squared_rates: float) -> float:
        """Return the peak rate with which the rest of the schedule reaches the target, at the efficiency so far."""
        growth, total = max(0, self._average_matrices(lambda state: state["growth"])), self.plan.total_growth
        initial_peak = math.sqrt(total / _INITIAL_EFFICIENCY / float(self.schedule.square().sum()))
        prior = 0.1 * total + 1e-12
        efficiency = (growth + prior) / (squared_rates + prior / _INITIAL_EFFICIENCY)
        peak = math.sqrt(max(0, total - growth) / efficiency / float(self.schedule[step:].square().sum()))
        return min(max(peak, initial_peak / 2), 2 * initial_peak, MAX_RATE)

    def _update_weights(self, weights: list[Tensor], rate: float, min_decay: float) -> None:
        states = {key: [self.state[weight][key] for weight in weights] for key in self.state[weights[0]]}
        gradients, radii = [weight.grad.to_dense() for weight in weights], torch.stack(states["radius"])  # type: ignore[union-attr]
        torch._foreach_lerp_(states["momentum"], gradients, 1 - MOMENTUM)
        directions: Sequence[Tensor] = torch._foreach_lerp(gradients, states["momentum"], MOMENTUM)
        if moments := states.get("second_moment"):
            torch._foreach_mul_(moments, 1 - SECOND_MOMENT_WEIGHT)
            torch._foreach_addcmul_(moments, gradients, gradients, SECOND_MOMENT_WEIGHT)
            torch._foreach_add_(roots := torch._foreach_sqrt(moments), 1e-12)
            torch._foreach_div_(list(directions), roots)
        else:
            directions = orthogonalize_matrices(directions)
        rate *= 1 if "scale" in states or self.plan.anchors else VECTOR_RATE_FACTOR
        step_sizes = radii * rate / _compute_norms(directions).clamp(min=1e-20)
        torch._foreach_addcmul_(weights, list(directions), step_sizes.unbind(), -1)
        if "scale" not in states:
            return
        row_norms = [torch.linalg.vector_norm(values, dim=tuple(range(1, values.ndim))) for values in gradients]
        torch._foreach_add_(states["gradient_mass"], row_norms)
        if anchors := [self.anchors[weight] for weight in weights if self.anchors[weight].ndim]:
            torch._foreach_sub_(weights, anchors)
        scales, old_scales, decays = (
            _compute_norms(weights) / radii,
            *map(torch.stack, (states["scale"], states["decay"])),
        )
        factors = (self.plan.max_scale / scales).minimum((decays - min_decay).exp()).clamp(max=1)
        torch._foreach_mul_(weights, factors.unbind())
        if anchors:
            torch._foreach_add_(weights, anchors)
        torch._foreach_add_(states["growth"], (scales.square() - old_scales.square()).unbind())
        torch._foreach_copy_(states["scale"], (scales * factors).unbind())
        torch._foreach_sub_(states["decay"], factors.log().unbind())

    def _reset_unused_rows(self) -> None:
        """Return to its anchor each row that got no gradient, such as the embedding of a word of erased texts."""
        for weight, state in self.state.items():
            if "gradient_mass" in state:
                is_used = state["gradient_mass"] != 0
                weight.copy_(weight.where(is_used.view(-1, *[1] * (weight.ndim - 1)), self.anchors[weight]))


def _compute_norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))


def orthogonalize_matrices(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Move the singular values of each tensor, flattened to a matrix, towards 1. Equal neighbors share one batch."""
    results: list[Tensor] = []
    for _, members in itertools.groupby(tensors, lambda tensor: (tensor.shape, tensor.stride())):
        batch = list(members)
        # The order of the columns has no effect, so that of the memory saves two transposing copies.
        order = [0, *sorted(range(1, batch[0].ndim), key=lambda dim: -batch[0].stride()[dim])]
        stacked = torch.stack([tensor.permute(order) for tensor in batch])
        stacked = _orthogonalize_blocks(stacked.flatten(2)).reshape(stacked.shape)
        results += stacked.movedim(list(range(1, stacked.ndim)), [dim + 1 for dim in order])
    return results


def _orthogonalize_blocks(matrices: Tensor) -> Tensor:
    """Divide the shorter side of each matrix into equal blocks, of at most `MAX_BLOCK_HEIGHT`."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_blocks(matrices.mT).mT
    count, height, width = matrices.shape
    block_count = math.ceil(height / MAX_BLOCK_HEIGHT)
    padded = F.pad(matrices, (0, 0, 0, -height % block_count)) if height % block_count else matrices
    return _run_newton_schulz(padded.reshape(count * block_count, -1, width)).view(count, -1, width)[:, :height]


def _run_newton_schulz(matrices: Tensor) -> Tensor:
    """The iterations run on the Gram matrix of the rows, which for a convolution is several times less work."""
    gram = matrices @ matrices.mT
    gram /= (scale := torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True).clamp(min=1e-30))
    (constant, linear, quadratic), transform = _NEWTON_SCHULZ_COEFFICIENTS, None
    for index in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=linear, alpha=quadratic)
        factor.diagonal(dim1=1, dim2=2).add_(constant)
        transform = factor if transform is None else factor @ transform
        if index + 1 < _NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return transform / scale.sqrt() @ matrices
