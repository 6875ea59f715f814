"""The gradient trainer: learns rounding, steps and ranges for a run of nodes."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.distillation.streams import FixedWeights, progress
from fxquant.nn import ActivationQuantizer, QuantLayer

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes one of the student's float outputs and the teacher's."""

_STEPS_PER_EPOCH = 14
_MOST_PER_STEP = 4  # cached batches are small, so a step takes several
RATES = {"rounding": 2.0, "scales": 0.1, "ranges": 0.3, "bias": 0.1}
"""How far each kind of value can travel in one training, in its own units; divided by the steps, a learning rate."""


def _parameter_groups(modules: Iterable[nn.Module], steps: int, pace: float) -> list[dict[str, Any]]:
    groups = []

    def add(kind: str, unit: float, *tensors: Tensor) -> None:
        groups.append({"params": list(tensors), "lr": pace * unit * RATES[kind] / max(steps, 100)})

    for module in modules:
        if isinstance(module, ActivationQuantizer) and module.enabled:
            add(
                "ranges",
                (module.acts_clip_max - module.acts_clip_min).item(),
                module.acts_clip_min,
                module.acts_clip_max,
            )
        elif isinstance(module, QuantLayer) and not module.is_helper and module.weight_quantizer.enabled:
            quantizer = module.weight_quantizer
            add("rounding", 1.0, quantizer.corrections)
            add("scales", 1.0, quantizer.wts_scales)
            add("bias", module.float_rows()[1].detach().abs().mean().item(), quantizer.bias_corrections)
    return groups


def drop_quantization(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Leave each activation float with probability one half (QDrop), which finds flatter solutions."""
    x = inputs[0]
    noise = (
        torch.empty(x.shape[1:], device=x.device).bernoulli_(0.5).to(x.dtype)
    )  # one draw for the batch is far cheaper
    return torch.lerp(output, x, noise)


def train(
    modules: Sequence[nn.Module],
    loss_on: Callable[[int, FixedWeights], Tensor],
    training: Sequence[int],
    held_out: Sequence[int],
    steps: int,
    pace: float = 1.0,
) -> None:
    """Minimize `loss_on(batch index)`. The result is kept only if it is better on the batches held out."""
    groups = _parameter_groups(modules, steps, pace)
    tensors = [tensor for group in groups for tensor in group["params"]]
    if not tensors:
        return

    def score() -> float:
        weights = FixedWeights()
        with torch.no_grad():
            return sum(float(loss_on(index, weights)) for index in held_out)

    before, saved = score(), [(tensor.detach().clone(), tensor.requires_grad) for tensor in tensors]
    if not 0 < abs(before) < math.inf:
        return
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    coarse = [module for module in modules if isinstance(module, ActivationQuantizer) and module.grid.bits < 8]
    hooks = [module.register_forward_hook(drop_quantization) for module in coarse]
    per_step = -(-len(training) // _STEPS_PER_EPOCH)
    order = (training[index] for _ in itertools.count() for index in torch.randperm(len(training)).tolist())
    try:
        for tensor in tensors:
            tensor.requires_grad_()
        for _ in progress(range(steps), "training"):
            with torch.enable_grad():
                weights = FixedWeights()
                losses = [loss_on(index, weights) for index in itertools.islice(order, min(per_step, _MOST_PER_STEP))]
                loss = torch.stack(losses).sum() / abs(before)  # Adam's epsilon must not swamp a small loss
                if loss.requires_grad:
                    loss.backward(inputs=tensors)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    finally:
        for hook in hooks:
            hook.remove()
        for tensor, (_, requires_grad) in zip(tensors, saved, strict=True):
            tensor.requires_grad_(requires_grad)
    if not score() < before:
        for tensor, (value, _) in zip(tensors, saved, strict=True):
            tensor.detach().copy_(value)
