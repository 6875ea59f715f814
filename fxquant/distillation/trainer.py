"""The gradient trainer: learns rounding, steps, biases and ranges for a run of nodes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.formats import Format, Scheme
from fxquant.graph.layers import widened
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.running.cache import Cache
from fxquant.running.evaluator import Evaluator, progress
from fxquant.running.ranks import Ranks

_ROUNDING_RATE = 0.05  # in grid steps; much more loses the closed-form rounding that training starts from
# Relative to a tensor's size, and to the coarseness of the grids. A fixed rate would drown a fine grid in Adam's noise.
_RANGE_RATE = 0.16
_LAYER_RATE = 0.05  # for steps and biases


class Snapshot:
    """The tensors of some modules, to go back to."""

    def __init__(self, modules: Iterable[nn.Module], cache: Cache) -> None:
        self._tensors = list({x: None for module in modules for x in (*module.parameters(), *module.buffers())})
        self._cache, self._values = cache, [cache.put(x.detach()) for x in self._tensors]

    def finish(self, keep: bool) -> None:
        """Keep what the modules hold now, or go back."""
        for tensor, value in zip(self._tensors, self._values, strict=True):
            if not keep:
                tensor.copy_(self._cache.get(value))
            self._cache.release(value)


class _Rounding:
    """A layer's codes as real numbers, which are pulled back onto the grid as training goes on.

    Straight-through gradients would not do: from a good rounding they push every code over its boundary in turn.
    """

    def __init__(self, layer: QuantLayer, input_mean: Tensor) -> None:
        self.layer, self.quantizer, self.input_mean = layer, layer.weight_quantizer, input_mean
        self.rows, bias = layer.float_rows()
        self.codes = self.quantizer(self.rows)[0]
        self.start = self._output_mean(self.codes)
        self.bias = bias + self.start

    def _output_mean(self, codes: Tensor) -> Tensor:
        """The bias makes up for changes of this. Otherwise Adam's steps, which all share a sign, would shift it far."""
        groups, _, channels = self.input_mean.shape
        sums = self._scaled(codes).unflatten(1, (-1, channels)).sum(1).view(groups, -1, channels)
        return (sums * self.input_mean).sum(2).flatten()

    def _scaled(self, codes: Tensor) -> Tensor:
        return codes * self.quantizer.by_column(self.quantizer.scales())

    def weights(self, *_: ActivationQuantizer) -> tuple[Tensor, Tensor]:
        filters = self.layer.geometry.to_filters(self._scaled(self.codes))
        return filters, self.bias + self.quantizer.bias_corrections - self._output_mean(self.codes)

    def _nearest(self) -> Tensor:
        return self.quantizer.grid.snap(self.codes, self.quantizer.zero_points)

    def pull(self, rate: float) -> None:
        """Move each code toward its nearest grid point by at most `rate`, and keep it within the range."""
        grid, zero_points = self.quantizer.grid, self.quantizer.zero_points
        self.codes.clamp_(grid.lowest - zero_points, grid.highest - zero_points)
        self.codes += self._nearest().sub_(self.codes).clamp_(-rate, rate)

    def commit(self) -> None:
        quantizer, codes = self.quantizer, self._nearest()
        quantizer.bias_corrections += self.start - self._output_mean(codes)
        quantizer.corrections.copy_((self._scaled(codes) - self.rows) / quantizer.by_column(quantizer.base_steps))


class _InputMeans(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self._means: dict[QuantLayer, list[Tensor]] = defaultdict(list)
        self.positions = 1
        """The most pixels or tokens that a layer was given in one batch."""

    def compute(self, layer: QuantLayer, x: Tensor, *weights: Tensor) -> Tensor:
        if x.numel():
            self.positions = max(self.positions, x.numel() // layer.geometry.in_channels)
            self._means[layer].append(
                widened(x).movedim(layer.geometry.channel_axis, -1).flatten(0, -2).mean(0) if x.dim() > 1 else x
            )
        return super().compute(layer, x, *weights)

    def mean(self, layer: QuantLayer, ranks: Ranks) -> Tensor:
        """`[groups, 1, channels]`."""
        ranks.add_up(total := sum(self._means[layer], torch.zeros_like(layer.input_factors)))
        return total.view(layer.geometry.groups, 1, -1) / max(1, ranks.total(len(self._means[layer])))


def _drop_quantization(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Leave each activation float with probability one half (QDrop), which finds flatter solutions."""
    x = inputs[0]
    like = torch.empty_like(x[:1] if x.dim() else x)  # one draw for the batch is far cheaper
    eights = x.new_empty(like.numel() // 8 + 1, dtype=torch.int64).random_()  # and one for eight values
    coins = eights.view(torch.uint8).bitwise_and_(1).as_strided(like.shape, like.stride())
    return torch.lerp(output, x, like.copy_(coins))


@dataclass
class Trainer:
    """`training` and `held_out` are this rank's batch numbers."""

    training: Sequence[int]
    held_out: Sequence[int]
    ranks: Ranks
    cache: Cache
    steps: int
    batches_per_step: Callable[[int], float]
    """Over all ranks, given the most pixels or tokens that a layer gets in a batch."""
    rate: float = 1.0
    """A factor on the usual learning rates."""
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None
    """Given the modules' parameters, the optimizer that trains them in place of the usual one."""

    @torch.no_grad()
    def train(self, modules: Sequence[nn.Module], loss_on: Callable[[int, Evaluator], Tensor]) -> None:
        """Minimize `loss_on(batch number, ...)`. The result is kept only if it is better on the batches held out."""

        def score(weights: Evaluator) -> float:
            return self.ranks.total(sum(float(loss_on(index, weights)) for index in self.held_out))

        ranges = [module for module in modules if isinstance(module, ActivationQuantizer) and module.enabled]
        layers = [m for m in modules if isinstance(m, QuantLayer) and m.weight_quantizer.enabled and not m.is_helper]
        seen = _InputMeans()
        before = score(seen) if layers else 0
        if not 0 < abs(before) < math.inf:
            return
        start = Snapshot(modules, self.cache)
        if self.optimizer:
            tensors: list[Any] = list({x: None for m in modules for x in m.parameters() if x.requires_grad})
            optimizer, roundings, unit = self.optimizer(tensors), [], 1.0
        else:
            roundings = [_Rounding(layer, seen.mean(layer, self.ranks)) for layer in layers]
            unit = abs(before)  # of the loss, or Adam's epsilon could swamp it
            groups = _parameter_groups(ranges, roundings, self.rate)
            optimizer = torch.optim.Adam(groups, fused=True)
            tensors = [tensor for group in groups for tensor in group["params"]]
        with ExitStack() as stack:
            for tensor in tensors:
                stack.callback(tensor.requires_grad_, tensor.requires_grad)
                tensor.requires_grad_()
            for quantizer in ranges:
                if quantizer.grid.bits < 8:
                    stack.enter_context(quantizer.register_forward_hook(_drop_quantization))
            draws = self._draws(seen.positions)
            for step, indices in zip(progress(range(self.steps), "training"), draws, strict=False):
                weights = Evaluator({codes.layer: codes.weights for codes in roundings})
                self._backward((loss_on(index, weights) / unit for index in indices), tensors)
                optimizer.step()
                for tensor in tensors:
                    tensor.grad = None
                for group in optimizer.param_groups if roundings else ():
                    group["lr"] *= 1 - 1 / (self.steps - step)  # a straight line to zero
                for codes in roundings:
                    codes.pull(_ROUNDING_RATE * (step / self.steps) ** 2)
        for codes in roundings:
            codes.commit()
        start.finish(keep=score(Evaluator()) < before)

    def _draws(self, positions: int) -> Iterator[list[int]]:
        per_step = math.ceil(self.batches_per_step(max(self.ranks.gather(positions))))
        epochs = (torch.randperm(len(self.training)).tolist() for _ in itertools.count())
        order = (self.training[index] for epoch in (epochs if self.training else ()) for index in epoch)
        while True:
            yield list(itertools.islice(order, -(-per_step // self.ranks.size)))

    def _backward(self, losses: Iterable[Tensor], tensors: list[Tensor]) -> None:
        """Give the tensors the gradient of the mean loss over all ranks."""
        with torch.enable_grad():
            found = list(losses)
            count = self.ranks.total(len(found))
            if any(loss.requires_grad for loss in found):
                (torch.stack(found).sum() / count).backward(inputs=tensors)
        for tensor in tensors if self.ranks.size > 1 else ():
            tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            self.ranks.add_up(tensor.grad)


def _coarseness(grid: Scheme | Format | None) -> float:
    return 2.0**-grid.bits if grid else 0.0


def _parameter_groups(ranges: list[ActivationQuantizer], roundings: list[_Rounding], factor: float) -> list[Any]:
    rated: list[tuple[float, list[Tensor]]] = []
    for quantizer in (quantizer for quantizer in ranges if quantizer.clips):
        low, high = quantizer.clips
        rated.append((_RANGE_RATE * _coarseness(quantizer.grid) * float((high - low).mean()), [low, high]))
    for codes in roundings:
        rate = _LAYER_RATE * math.hypot(
            _coarseness(codes.quantizer.grid), 2 * _coarseness(codes.layer.precision.activations)
        )
        rated.append((rate * float((codes.bias - codes.start).abs().mean()), [codes.quantizer.bias_corrections]))
        rated += [(rate, [codes.quantizer.wts_scales])] if codes.quantizer.learns_steps else []
        rated.append((_ROUNDING_RATE, [codes.codes]))
    return [{"params": tensors, "lr": rate * factor} for rate, tensors in rated]
