"""What each channel of a tensor holds, and how much the model's outputs depend on it."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.distillation.cache import Shelf
from fxquant.distillation.floors import floored
from fxquant.distillation.losses import without_offset
from fxquant.distillation.streams import FixedWeights, progress
from fxquant.distillation.team import Team
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import ops
from fxquant.graph.trees import tensors_in

_BATCHES_WITH_GRADIENTS = 8
_SMALLEST_PEAK = 1 / 256  # of the largest: a channel that the data never excited must not be blown up


class Channels:
    """Statistics of one tensor along `axis`, counted from the end."""

    def __init__(self, size: int, axis: int, device: torch.device) -> None:
        self.axis = axis
        self.peaks = torch.zeros(size, device=device)
        self._log_sums = torch.zeros(3, size, dtype=torch.float64)  # on the CPU: some GPUs have no float64
        """Of the batches' peaks, to the powers 0, 1 and 2. A small tensor kept per batch would fragment the heap."""
        self.variances = torch.zeros_like(self.peaks)
        self.sensitivities = torch.zeros_like(self.peaks)
        """The squared error of the outputs for noise of variance one in the channel, up to a common factor."""

    def _by_channel(self, x: Tensor) -> Tensor:
        return widened(x.detach()).movedim(self.axis, -1).reshape(-1, len(self.peaks))

    def see(self, x: Tensor) -> None:
        if x.numel():
            rows = self._by_channel(x)
            wide = rows.reshape(-1, math.gcd(len(rows), 16) * len(self.peaks))  # long rows reduce far faster
            peaks = torch.maximum(-wide.amin(0), wide.amax(0)).view(-1, len(self.peaks)).amax(0)
            self.peaks.clamp_(min=peaks)
            logs = peaks.clamp(min=peaks.max() * 1e-4 + 1e-30).log().cpu().double()
            self._log_sums += torch.stack([torch.ones_like(logs), logs, logs.square()])

    def settle(self, team: Team) -> None:
        """Set the peaks to expect. A channel whose peak varies widely between batches will go higher on new data."""
        team.add_up(self.variances, self.sensitivities, self._log_sums)
        seen = torch.stack(team.gather(self.peaks.cpu())).amax(0).to(self.peaks.device)
        mean, mean_square = self._log_sums[1:] / self._log_sums[0].clamp(min=1)
        spread = (mean_square - mean.square()).clamp(min=0).sqrt().to(seen)
        self.peaks = (seen * (2 * spread).exp()).clamp(seen.max() * _SMALLEST_PEAK, seen.max())

    def see_gradient(self, x: Tensor, gradient: Tensor, batches: float) -> None:
        x, gradient = self._by_channel(x), self._by_channel(gradient)
        self.variances += (x - x.mean(0)).square_().mean(0) / batches
        self.sensitivities += x.sign().mul_(gradient).square_().sum(0)  # a zero is never rounded

    def divide(self, factors: Tensor) -> None:
        self.peaks /= factors
        self.variances /= factors.square()
        self.sensitivities *= factors.square()


def measure(
    graph: Captured, calls: Shelf, tensors: Mapping[fx.Node, Channels], peaked: set[fx.Node], team: Team
) -> None:
    """The peaks of the nodes in `peaked` come from all the calls, and the rest from a few."""

    def watch(node: fx.Node, x: Any) -> None:
        if node in watchers:
            watchers[node](x)

    watchers = floored(ops(graph), {node: tensors[node].see for node in peaked})
    weights = FixedWeights()
    with torch.no_grad():
        for call in progress(calls if peaked else (), "measuring channels"):
            analysis.run(graph, call.copy(), watch, weights)
    few = range(len(calls))[:: max(8, len(calls) // _BATCHES_WITH_GRADIENTS)]
    count = team.total(len(few))
    for index in few:
        for node, x, gradient in _gradients(graph, calls[index], tensors, weights):
            tensors[node].see_gradient(x, gradient, count)
    for channels in tensors.values():
        channels.settle(team)


@torch.enable_grad()
def _gradients(
    graph: Captured, call: Call, nodes: Mapping[fx.Node, Any], weights: FixedWeights
) -> Iterable[tuple[fx.Node, Tensor, Tensor]]:
    """Of a random projection of the outputs, whose square estimates the diagonal of their Gauss-Newton matrix."""
    seen: dict[fx.Node, Tensor] = {}

    def step(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        x = weights(graph, node, values)
        if node in nodes and x.numel():
            x = seen[node] = x if x.requires_grad else x.detach().requires_grad_().clone()
        return x

    outputs = [y for y in tensors_in(analysis.run(graph, call.copy(), step=step)) if y.requires_grad]
    directions = [
        without_offset(torch.randn_like(y)) / y.detach().nan_to_num(0, 0, 0).square().mean().sqrt().add(1e-6)
        for y in outputs
    ]
    # Without gradients, as after an argmax or a write to what backward needs, all channels count the same.
    gradients = tuple(torch.ones_like(x) for x in seen.values())
    if outputs and seen:
        with suppress(RuntimeError):
            gradients = torch.autograd.grad(outputs, list(seen.values()), directions, materialize_grads=True)
    return zip(seen, seen.values(), gradients, strict=True)
