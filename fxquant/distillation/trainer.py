"""The gradient trainer: learns the rounding, scales, biases and ranges of a block."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.distillation.snapshot import Snapshot
from fxquant.distillation.soft_codes import SoftCodes
from fxquant.formats import Format, Scheme
from fxquant.graph.layers import widened
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.running.cache import Cache
from fxquant.running.evaluation import Evaluator
from fxquant.running.progress import progress
from fxquant.running.ranks import Ranks

LossOn = Callable[[int, Evaluator], Tensor]
"""The loss on a batch, by its number, when the student's nodes are evaluated in the given way."""
MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

_CODE_RATE = 0.05  # This is in grid steps. Much more would lose the closed-form rounding that training starts from.
# These rates are relative to a tensor's size, and to the coarseness of the grids. A fixed rate would drown a fine grid
# in Adam's noise.
_RANGE_RATE = 0.16
_SCALE_AND_BIAS_RATE = 0.05


@dataclass
class Trainer:
    """`training` and `held_out` are this rank's batch numbers."""

    training: Sequence[int]
    held_out: Sequence[int]
    ranks: Ranks
    cache: Cache
    steps: int
    batches_per_step: Callable[[int], float]
    """The batches of one step on all ranks, given the most pixels or tokens that a layer gets in a batch."""
    rate: float = 1.0
    """A factor on the usual learning rates."""
    make_optimizer: MakeOptimizer | None = None
    """Given the modules' parameters, the optimizer that trains them in place of the usual Adam."""

    @torch.no_grad()
    def train(self, modules: Sequence[nn.Module], loss_on: LossOn) -> None:
        """Minimize `loss_on`. The result is kept only if it is better on the held-out batches."""
        layers = [module for module in modules if isinstance(module, QuantLayer) and _is_trained(module)]
        ranges = [module for module in modules if isinstance(module, ActivationQuantizer) and module.enabled]
        if not layers:
            return
        inputs = _InputMeans()
        loss_before = self._held_out_loss(loss_on, inputs)
        if not 0 < abs(loss_before) < math.inf:
            return

        start = Snapshot(modules, self.cache)
        with _dropping_quantization(ranges):
            if self.make_optimizer is None:
                soft_codes = [SoftCodes(layer, inputs.mean(layer, self.ranks)) for layer in layers]
                self._train_with_adam(soft_codes, ranges, loss_on, abs(loss_before), inputs.positions)
            else:
                self._train_with(self.make_optimizer, modules, loss_on, inputs.positions)
        start.finish(keep=self._held_out_loss(loss_on, Evaluator()) < loss_before)

    def _held_out_loss(self, loss_on: LossOn, evaluator: Evaluator) -> float:
        return self.ranks.total(sum(float(loss_on(batch, evaluator)) for batch in self.held_out))

    def _train_with_adam(
        self,
        soft_codes: list[SoftCodes],
        ranges: list[ActivationQuantizer],
        loss_on: LossOn,
        loss_unit: float,
        positions: int,
    ) -> None:
        """The loss is divided by `loss_unit`, since Adam's epsilon could swamp the gradients of a small loss."""
        groups = _parameter_groups(ranges, soft_codes, self.rate)
        optimizer = torch.optim.Adam(groups, fused=True)
        tensors = [tensor for group in groups for tensor in group["params"]]
        with _requiring_gradients(tensors):
            for step, batches in enumerate(self._batches_by_step(positions)):
                evaluator = Evaluator(trained_weights={each.layer: each.weights for each in soft_codes})
                self._step(optimizer, tensors, (loss_on(batch, evaluator) / loss_unit for batch in batches))
                for group in optimizer.param_groups:
                    group["lr"] *= 1 - 1 / (self.steps - step)  # The rate falls to zero in a straight line.
                for each in soft_codes:
                    each.pull(_CODE_RATE * (step / self.steps) ** 2)
        for each in soft_codes:
            each.commit()

    def _train_with(
        self, make_optimizer: MakeOptimizer, modules: Sequence[nn.Module], loss_on: LossOn, positions: int
    ) -> None:
        """The user's optimizer trains the modules' own parameters, by straight-through gradients."""
        parameters = list(dict.fromkeys(x for module in modules for x in module.parameters() if x.requires_grad))
        optimizer = make_optimizer(parameters)
        for batches in self._batches_by_step(positions):
            evaluator = Evaluator()
            self._step(optimizer, parameters, (loss_on(batch, evaluator) for batch in batches))

    def _batches_by_step(self, positions: int) -> Iterator[list[int]]:
        """This rank's batches for each step."""
        on_all_ranks = math.ceil(self.batches_per_step(max(self.ranks.gather(positions))))
        on_this_rank = math.ceil(on_all_ranks / self.ranks.size)
        order = self._shuffled_epochs()
        for _ in progress(range(self.steps), "training"):
            yield list(itertools.islice(order, on_this_rank))

    def _shuffled_epochs(self) -> Iterator[int]:
        """Endless, unless this rank has no training batches."""
        while self.training:
            for index in torch.randperm(len(self.training)).tolist():
                yield self.training[index]

    def _step(self, optimizer: torch.optim.Optimizer, tensors: Sequence[Tensor], losses: Iterable[Tensor]) -> None:
        self._backward(losses, tensors)
        optimizer.step()
        for tensor in tensors:
            tensor.grad = None

    def _backward(self, losses: Iterable[Tensor], tensors: Sequence[Tensor]) -> None:
        """Give the tensors the gradient of the mean loss over all ranks. `losses` is lazy, and is computed here."""
        with torch.enable_grad():
            found = list(losses)
            count = self.ranks.total(len(found))
            if any(loss.requires_grad for loss in found):
                (torch.stack(found).sum() / count).backward(inputs=tensors)
        if self.ranks.size > 1:
            for tensor in tensors:
                if tensor.grad is None:
                    tensor.grad = torch.zeros_like(tensor)
                self.ranks.add_up(tensor.grad)


def _is_trained(layer: QuantLayer) -> bool:
    return layer.weight_quantizer.enabled and layer.is_from_model


class _InputMeans(Evaluator):
    """Notes the mean of each layer's input while it evaluates."""

    def __init__(self) -> None:
        super().__init__()
        self._means: dict[QuantLayer, list[Tensor]] = defaultdict(list)
        self.positions = 1
        """The most pixels or tokens that a layer was given in one batch."""

    def compute(self, layer: QuantLayer, x: Tensor, *weights: Tensor) -> Tensor:
        if x.numel():
            self.positions = max(self.positions, x.numel() // layer.geometry.in_channels)
            self._means[layer].append(_channel_means(x, layer.geometry.channel_axis))
        return super().compute(layer, x, *weights)

    def mean(self, layer: QuantLayer, ranks: Ranks) -> Tensor:
        """The mean on all ranks, as `[groups, 1, channels]`."""
        total = sum(self._means[layer], torch.zeros_like(layer.input_factors))
        ranks.add_up(total)
        return total.view(layer.geometry.groups, 1, -1) / max(1, ranks.total(len(self._means[layer])))


def _channel_means(x: Tensor, channel_axis: int) -> Tensor:
    if x.dim() <= 1:
        return x
    return widened(x).movedim(channel_axis, -1).flatten(0, -2).mean(0)


@contextmanager
def _requiring_gradients(tensors: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in tensors:
            stack.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_()
        yield


@contextmanager
def _dropping_quantization(quantizers: Iterable[ActivationQuantizer]) -> Iterator[None]:
    """Below 8 bits, each activation stays float with probability one half (QDrop), which finds flatter solutions."""
    with ExitStack() as stack:
        for quantizer in quantizers:
            if quantizer.grid.bits < 8:
                stack.enter_context(quantizer.register_forward_hook(_half_in_float))
        yield


def _half_in_float(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    # Drawing is costly. So all samples share one mask, and each 64-bit draw serves eight values.
    x = inputs[0]
    mask = torch.empty_like(x[:1] if x.dim() else x)
    draws = x.new_empty(mask.numel() // 8 + 1, dtype=torch.int64).random_()
    coins = draws.view(torch.uint8).bitwise_and_(1).as_strided(mask.shape, mask.stride())
    return torch.lerp(output, x, mask.copy_(coins))


def _coarseness(grid: Scheme | Format | None) -> float:
    return 2.0**-grid.bits if grid else 0.0


def _parameter_groups(
    ranges: list[ActivationQuantizer], soft_codes: list[SoftCodes], factor: float
) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = []

    def add(tensors: list[Tensor], rate: float) -> None:
        groups.append({"params": tensors, "lr": rate * factor})

    for quantizer in ranges:
        if quantizer.clips:
            low, high = quantizer.clips
            add([low, high], _RANGE_RATE * _coarseness(quantizer.grid) * float((high - low).mean()))
    for each in soft_codes:
        coarseness = math.hypot(_coarseness(each.quantizer.grid), 2 * _coarseness(each.layer.precision.activations))
        rate = _SCALE_AND_BIAS_RATE * coarseness
        add([each.quantizer.bias_corrections], rate * each.mean_bias_magnitude())
        if each.quantizer.learns_steps:
            add([each.quantizer.wts_scales], rate)
        add([each.codes], _CODE_RATE)
    return groups
