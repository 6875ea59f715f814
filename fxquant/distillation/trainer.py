"""The gradient trainer: an optimizer trains a block's roundings and quantizers, and held-out batches judge that."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.algorithms.learned_rounding import Rounding, SoftCodes
from fxquant.algorithms.metrics import Loss
from fxquant.distillation.asking import loss_at
from fxquant.distillation.descent import Descent, MakeOptimizer, adam, requiring_gradients
from fxquant.distillation.rates import frozen_with_layers, scales_as_exponents, trained_tensors
from fxquant.distillation.snapshot import Snapshot
from fxquant.distillation.soft_layer import SoftLayer, penalty_of
from fxquant.graph.layers import widened
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.running.cache import Cache
from fxquant.running.evaluation import Evaluator
from fxquant.running.progress import progress
from fxquant.running.ranks import Ranks


class Task(NamedTuple):
    """One block, as the trainer sees it."""

    name: str
    modules: dict[str, nn.Module]
    """What may be trained, by name."""
    loss: Loss | None
    loss_on: Callable[[Loss | None, int, Evaluator], Tensor]
    """A loss on a batch, by its number, when the student's nodes are evaluated in the given way."""
    always_quantized: Container[nn.Module] = ()
    """Quantizers that must not be dropped in training."""

    @property
    def layers(self) -> dict[str, QuantLayer]:
        layers = {name: module for name, module in self.modules.items() if isinstance(module, QuantLayer)}
        return {name: x for name, x in layers.items() if x.weight_quantizer.enabled and x.is_from_model}

    @property
    def ranges(self) -> dict[str, ActivationQuantizer]:
        return {name: x for name, x in self.modules.items() if isinstance(x, ActivationQuantizer) and x.enabled}

    def biases(self) -> dict[str, Tensor]:
        return {name: layer.float_rows()[1] for name, layer in self.layers.items()}

    def loss_at(self, step: int, steps: int) -> Loss | None:
        return None if self.loss is None else loss_at(self.loss, step, steps, self.name)


def takes_a_rounding(layer: QuantLayer) -> bool:
    """A quantizer of the user's own rounds by itself, with its own backward pass."""
    return layer.weight_quantizer.scheme.quantizer is None


class InputMeans(Evaluator):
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
    optimizer: MakeOptimizer = adam
    rounding: Rounding = field(default_factory=SoftCodes)

    @torch.no_grad()
    def train(self, task: Task) -> str | None:
        """Minimize the task's loss. The result stays if it is better on the held-out batches. If not, this says why."""
        if not task.layers:
            return "it has no layer to train"
        inputs = InputMeans()
        before = self._held_out_loss(task, inputs)
        if not 0 < abs(before) < math.inf:
            return f"its loss was {before} before training"

        start = Snapshot(task.modules.values(), self.cache)
        quantizers = [*task.ranges.values(), *(layer.weight_quantizer for layer in task.layers.values())]
        with (
            _dropping_quantization(x for x in task.ranges.values() if x not in task.always_quantized),
            requiring_gradients(frozen_with_layers(task.layers.values(), quantizers)),
            scales_as_exponents(quantizers),
        ):
            self.fit(task, inputs, abs(before))
        after = self._held_out_loss(task, Evaluator())
        start.finish(keep=after < before)
        return None if after < before else f"training took its held-out loss from {before:.4g} to {after:.4g}"

    def fit(self, task: Task, inputs: InputMeans, held_out_loss: float) -> None:
        """The loss is divided by `held_out_loss`, since Adam's epsilon could swamp the gradients of a small loss."""
        soft_layers = [
            SoftLayer(name, layer, self.rounding, inputs.mean(layer, self.ranks))
            for name, layer in task.layers.items()
            if takes_a_rounding(layer)
        ]
        roundings = {each.name: each.rounding for each in soft_layers}
        self.ranks.follow_first(*(x for rounding in roundings.values() for x in rounding.parameters()))
        biases = task.biases() | {each.name: each.float_bias() for each in soft_layers}
        trained = trained_tensors(task.ranges, task.layers, roundings, biases, self.rate)
        # A penalty counts in the loss of one batch, and the ranks add their terms up.
        penalty_unit = self.ranks.total(len(self.held_out)) * self.ranks.size

        def objective(step: int, batches: list[int]) -> Tensor:
            evaluator = Evaluator(trained_weights={each.layer: each.weights for each in soft_layers})
            loss = self.mean_loss(task, step, batches, evaluator, held_out_loss)
            return loss + penalty_of(roundings, step, self.steps) / penalty_unit

        with requiring_gradients(each.tensor for each in trained):
            descent = Descent.of(self.optimizer, trained, self.steps, task.name, self.ranks)
            for step, batches in enumerate(self.batches_by_step(inputs.positions)):
                descent.step(partial(objective, step, batches))
                for rounding in roundings.values():
                    rounding.after_step(step, self.steps)
        for each in soft_layers:
            each.commit(self.ranks)

    def mean_loss(self, task: Task, step: int, batches: list[int], evaluator: Evaluator, unit: float = 1.0) -> Tensor:
        """This rank's term of the mean loss on all ranks, in multiples of `unit`."""
        loss = task.loss_at(step, self.steps)
        losses = [task.loss_on(loss, batch, evaluator) / unit for batch in batches]
        count = self.ranks.total(len(losses))
        return torch.stack(losses).sum() / count if losses else torch.zeros(())

    def batches_by_step(self, positions: int) -> Iterator[list[int]]:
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

    def _held_out_loss(self, task: Task, evaluator: Evaluator) -> float:
        """Before and after training this is the loss of the last step, so that the two can be compared."""
        loss = task.loss_at(self.steps - 1, self.steps)
        return self.ranks.total(sum(float(task.loss_on(loss, batch, evaluator)) for batch in self.held_out))


def _channel_means(x: Tensor, channel_axis: int) -> Tensor:
    if x.dim() <= 1:
        return x
    return widened(x).movedim(channel_axis, -1).flatten(0, -2).mean(0)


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
