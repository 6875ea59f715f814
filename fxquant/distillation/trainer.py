"""The gradient trainer: learns rounding, steps, biases and ranges for a run of nodes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.distillation.streams import FixedWeights, progress
from fxquant.nn import ActivationQuantizer, Quantizer, QuantLayer

Loss = Callable[[Tensor, Tensor], Tensor]
"""Takes one of the student's float outputs and the teacher's."""

_STEPS_PER_EPOCH = 14
_MOST_PER_STEP = 4  # cached batches are small, so a step takes several
_ROUNDING_RATE = 0.02  # in grid steps; much more loses the closed-form rounding that training starts from
_RATE = 0.01  # for steps, biases and ranges, relative to their size


class Snapshot:
    """All that distillation can change in some modules, to go back to."""

    def __init__(self, *modules: nn.Module) -> None:
        quantizers = (inner for module in modules for inner in module.modules() if isinstance(inner, Quantizer))
        self._saved = [(x, x.clone()) for quantizer in quantizers for x in quantizer.state_dict().values()]

    def restore(self) -> None:
        for tensor, value in self._saved:
            tensor.copy_(value)


class _Rounding:
    """A layer's codes as real numbers, which are pulled back onto the grid as training goes on.

    Straight-through gradients would not do: from a good rounding they push every code over its boundary in turn.
    """

    def __init__(self, layer: QuantLayer) -> None:
        self.layer, self.quantizer = layer, layer.weight_quantizer
        self.codes = self.quantizer(layer.float_rows()[0])[0].detach()
        self.zero_points = self.quantizer.wts_offsets.detach()[:, None]

    def pull(self, rate: float) -> None:
        """Move each code toward its nearest grid point by at most `rate`, and keep it within the range."""
        grid = self.quantizer.grid
        self.codes.clamp_(grid.lowest - self.zero_points, grid.highest - self.zero_points)
        self.codes += (self.codes.round() - self.codes).clamp_(-rate, rate)

    @contextmanager
    def relaxed(self) -> Iterator[None]:
        """Inside, the layer uses `codes` whatever its step is. Afterwards its corrections give them, rounded."""
        quantizer = self.quantizer
        hook = quantizer.register_forward_hook(lambda _, inputs, result: (self.codes, result[1]))
        try:
            yield
        finally:
            hook.remove()
        rows = self.layer.float_rows()[0]
        steps = quantizer(rows)[1][:, None]
        quantizer.corrections.copy_((self.codes.round() * steps - rows) / quantizer.base_steps[:, None])


def _drop_quantization(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Leave each activation float with probability one half (QDrop), which finds flatter solutions."""
    x = inputs[0]
    dropped = torch.empty(x.shape[1:], device=x.device).bernoulli_(0.5)  # one draw for the batch is far cheaper
    return torch.lerp(output, x, dropped.to(x.dtype))


@torch.no_grad()
def train(
    modules: Sequence[nn.Module],
    loss_on: Callable[[int, FixedWeights], Tensor],
    training: Sequence[int],
    held_out: Sequence[int],
    steps: int,
    rounding: bool,
) -> None:
    """Minimize `loss_on(batch index, ...)`. The result is kept only if it is better on the batches held out."""
    ranges = [module for module in modules if isinstance(module, ActivationQuantizer) and module.enabled]
    layers = [m for m in modules if isinstance(m, QuantLayer) and m.weight_quantizer.enabled and not m.is_helper]

    def score() -> float:
        weights = FixedWeights()
        return sum(float(loss_on(index, weights)) for index in held_out)

    before = score() if layers else 0
    if not 0 < abs(before) < math.inf:
        return
    start = Snapshot(*ranges, *layers)
    roundings = [_Rounding(layer) for layer in layers]
    groups = _parameter_groups(ranges, roundings, rounding)
    tensors = [tensor for group in groups for tensor in group["params"]]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    per_step = min(-(-len(training) // _STEPS_PER_EPOCH), _MOST_PER_STEP)
    order = (training[index] for _ in itertools.count() for index in torch.randperm(len(training)).tolist())
    with ExitStack() as stack:
        for codes in roundings:
            stack.enter_context(codes.relaxed())
        for tensor in tensors:
            stack.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_()
        for quantizer in ranges:
            if rounding and quantizer.grid.bits < 8:
                stack.enter_context(quantizer.register_forward_hook(_drop_quantization))
        for step in progress(range(steps), "training"):
            with torch.enable_grad():
                weights = FixedWeights()
                losses = [loss_on(index, weights) for index in itertools.islice(order, per_step)]
                loss = torch.stack(losses).sum() / abs(before)  # Adam's epsilon must not swamp a small loss
                if loss.requires_grad:
                    loss.backward(inputs=tensors)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            for codes in roundings if rounding else ():
                codes.pull(_ROUNDING_RATE * (step / steps) ** 2)
    if not score() < before:
        start.restore()


def _parameter_groups(ranges: list[ActivationQuantizer], roundings: list[_Rounding], rounding: bool) -> list[Any]:
    rated: list[tuple[float, list[Tensor]]] = []
    for quantizer in ranges:
        span = float(quantizer.acts_clip_max - quantizer.acts_clip_min)
        rated.append((_RATE * span, [quantizer.acts_clip_min, quantizer.acts_clip_max]))
    for codes in roundings:
        typical_bias = float(codes.layer.float_rows()[1].abs().mean())
        rated.append((_RATE * typical_bias, [codes.quantizer.bias_corrections]))
        rated.append((_RATE, [codes.quantizer.wts_scales]))
        rated += [(_ROUNDING_RATE, [codes.codes])] if rounding else []
    return [{"params": tensors, "lr": rate} for rate, tensors in rated]
