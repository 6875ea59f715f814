"""How much the model's outputs depend on its tensors, from gradients of random projections of the outputs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.algorithms.equalization import Channels
from fxquant.algorithms.metrics import without_offset
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.cache import SpillList
from fxquant.distillation.data import share_of
from fxquant.distillation.dead_values import without_dead_values
from fxquant.distillation.evaluation import Evaluator, progress
from fxquant.distillation.ranks import Ranks
from fxquant.errors import unless_out_of_memory
from fxquant.graph import analysis
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.layers import widened
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.graph.trees import Noise, tensors_in

_BATCHES_WITH_GRADIENTS = 8
_PROJECTIONS = 8  # for each sample; they leave a layer's noise uncertain by under a decibel


class _Gradients:
    """One float run of a graph, which keeps the `values` of some nodes and can differentiate by them."""

    @torch.enable_grad()
    def __init__(self, graph: Captured, call: Call, nodes: Collection[fx.Node], evaluator: Callable[..., Any]) -> None:
        self.values: dict[fx.Node, Tensor] = {}

        def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
            x = evaluator(graph, node, values)
            if node in nodes and x.numel():
                x = self.values[node] = x if x.requires_grad else x.detach().requires_grad_().clone()
            return x

        self.outputs = [y for y in tensors_in(analysis.run(graph, call, evaluate=evaluate)) if y.requires_grad]
        finite = [widened(y.detach()).nan_to_num(0, 0, 0) for y in self.outputs]
        self.sizes = [y.square().mean().sqrt().add(1e-6) for y in finite]
        self.signal = sum(
            float((without_offset(y) / size).square().sum()) for y, size in zip(finite, self.sizes, strict=True)
        )

    def draws(self, count: int) -> Iterator[dict[fx.Node, Tensor]]:
        """Their squares estimate the Gauss-Newton matrix. There are none after an argmax or some in-place writes."""
        for left in reversed(range(count if self.outputs and self.values else 0)):
            directions = [
                without_offset(torch.randn_like(y)) / size for y, size in zip(self.outputs, self.sizes, strict=True)
            ]
            gradients: Any = None
            with unless_out_of_memory():
                inputs = list(self.values.values())
                gradients = torch.autograd.grad(self.outputs, inputs, directions, bool(left), materialize_grads=True)
            if gradients is None:
                return
            yield dict(zip(self.values, gradients, strict=True))


def measure_channels(
    graph: Captured,
    calls: SpillList,
    axes: BatchAxes | None,
    tensors: Mapping[fx.Node, Channels],
    peaked: set[fx.Node],
    ranks: Ranks,
) -> None:
    """The peaks of the nodes in `peaked` come from all the calls, and the rest from a few samples.

    A conv has channels that fire for few images. Over tokens, far fewer samples tell as much.
    """
    watchers = without_dead_values(ops(graph), {node: tensors[node].see for node in peaked})
    evaluator = Evaluator(in_float=set(graph.graph.nodes))
    few = range(len(calls))[:: max(1 if axes else 8, len(calls) // _BATCHES_WITH_GRADIENTS)]
    has_tokens = all(channels.axis == -1 and len(node.meta["shape"]) > 2 for node, channels in tensors.items())
    peak_share, gradient_share = (0.6, 1 / 24) if has_tokens else (1, 1 / 5)
    with torch.no_grad():
        for index in progress(share_of(range(len(calls)), peak_share), "measuring channels"):
            analysis.run(graph, calls[index], analysis.watching(watchers), evaluator)
        for call in (calls[index] for index in few):
            if axes:
                size = call.batch_size(axes)
                wanted = math.ceil(size * len(calls) * gradient_share / len(few))
                call = call.resized(axes, min(size, max(2, wanted)))
            run = _Gradients(graph, call, tensors, evaluator)
            gradients = next(run.draws(1), {})
            while run.values:  # without gradients all channels count the same
                node, x = run.values.popitem()
                tensors[node].see_gradient(x, gradients.pop(node) if gradients else torch.ones_like(x))
    for channels in tensors.values():
        channels.settle(ranks.add_up, ranks.gather)


def noise_alone(graph: Captured, calls: Iterable[Call], quantized: Callable[[Op, Tensor], Tensor]) -> dict[str, Noise]:
    """By layer path: the noise in the float outputs if `quantized(layer, input)` stood in for that layer alone.

    It is the first-order effect, so one run serves all layers. Without gradients it is the noise at the layer.
    """
    layers, evaluator = (
        {op.node: op for op in ops(graph) if is_own_layer(op)},
        Evaluator(in_float=set(graph.graph.nodes)),
    )
    noises: dict[str, Noise] = defaultdict(Noise)
    errors: dict[fx.Node, Tensor] = {}

    def evaluate(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        y = evaluator(graph, node, values)
        if node in layers:
            with torch.no_grad():
                errors[node] = widened(quantized(layers[node], analysis.arguments(graph, node, values)[0][0])) - y
        return y

    for call in calls:
        run, is_differentiable = _Gradients(graph, call, layers, evaluate), False
        for gradients in run.draws(_PROJECTIONS):
            for node, gradient in gradients.items():
                by_sample = (gradient * errors[node]).reshape(len(gradient), -1).sum(1)
                noises[layers[node].path].noise += float(by_sample.square().sum()) / _PROJECTIONS
            is_differentiable = True
        for node, y in () if is_differentiable else run.values.items():
            noises[layers[node].path].add(y, y + errors[node])
        for path in {layers[node].path for node in run.values} if is_differentiable else ():
            noises[path].signal += run.signal
    return noises
