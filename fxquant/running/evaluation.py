"""Evaluates a graph's nodes one by one, for many batches between which no weight changes."""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.graph import analysis
from fxquant.graph.cuda_settings import differentiable_in_eval_mode
from fxquant.graph.module import Captured, fetch
from fxquant.internals.torch import child_dict
from fxquant.nn import ActivationQuantizer, Quantizer, QuantLayer, quantizers_off
from fxquant.running.heap import trim_now_and_then

Evaluate = Callable[[Captured, fx.Node, analysis.Values], Any]
"""Gives a node's value, from the values of the nodes before it."""
Weights = tuple[Tensor, Tensor]
"""A layer's filters and bias."""

MOST_HELD_BYTES = 1 << 27  # This bounds memory. The weights of further layers are rounded again for each batch.
_MANY_TOKENS_PER_ROW = 2  # From here on, an input is twice as large as the weights.


class _EveryNode:
    def __contains__(self, node: object) -> bool:
        return True


EVERY_NODE: Container[fx.Node] = _EveryNode()


class Evaluator:
    """An `Evaluate` that folds and rounds each layer's weights once, and not for every batch.

    The nodes in `in_float` run with their quantizers off. A layer in `trained_weights` gets its weights from the
    function there, and not from its own quantizer.
    """

    def __init__(
        self,
        *,
        in_float: Container[fx.Node] = (),
        trained_weights: Mapping[QuantLayer, Callable[..., Weights]] | None = None,
    ) -> None:
        self._in_float = in_float
        self._trained_weights = trained_weights or {}
        self._called: dict[fx.Node, Any] = {}
        self._held: dict[tuple[fx.Node, bool], Weights] = {}
        self._held_bytes = 0

    def __call__(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if node.op != "call_module":
            return analysis.evaluate(graph, node, values)
        if node not in self._called:
            self._called[node] = fetch(graph, str(node.target))
        module = self._called[node]
        if isinstance(module, ActivationQuantizer) and node in self._in_float and node.args:
            return _first_argument(graph, node, values)
        if not isinstance(module, QuantLayer):
            args, kwargs = analysis.arguments(graph, node, values)
            if not child_dict(module) and not isinstance(module, Quantizer) and not torch.is_grad_enabled():
                return module(*args, **kwargs)
            with self._mode_of(node, module), differentiable_in_eval_mode(module):
                return module(*args, **kwargs)
        trim_now_and_then()  # One batch of a large model can take long, and free much memory on its way.
        return self._layer(graph, node, module, _first_argument(graph, node, values), values)

    def _layer(self, graph: Captured, node: fx.Node, layer: QuantLayer, x: Tensor, values: analysis.Values) -> Tensor:
        has_float_weights = node in self._in_float or not layer.weight_quantizer.enabled
        if has_float_weights and layer.computes_from_master(x) and not _has_many_tokens(layer, x):
            return layer.from_master(x)
        return self.compute(layer, x, *self._weights(graph, node, x, values))

    def compute(self, layer: QuantLayer, x: Tensor, *weights: Tensor) -> Tensor:
        """A subclass may look at each layer's input here."""
        return layer.compute(x, *weights)

    def _mode_of(self, node: fx.Node, module: nn.Module) -> AbstractContextManager[Any]:
        return quantizers_off(module) if node in self._in_float else nullcontext()

    def _weights(self, graph: Captured, node: fx.Node, x: Tensor, values: analysis.Values) -> Weights:
        layer = self._called[node]
        is_channels_last = len(layer.geometry.kernel) == 2 and x.dim() == 4 and x.stride(1) < x.stride(3)
        key = node, is_channels_last
        if key in self._held:
            return self._held[key]

        (_, *quantizers), _ = analysis.arguments(graph, node, values)
        trains = torch.is_grad_enabled() and node not in self._in_float
        with self._mode_of(node, layer), torch.set_grad_enabled(trains):
            filters, bias = self._trained_weights.get(layer, layer.weights)(*quantizers)
        if is_channels_last:  # A conv is quicker if its filters have the layout of its input.
            filters = filters.contiguous(memory_format=torch.channels_last)
        if trains or self._held_bytes + filters.nbytes <= MOST_HELD_BYTES:
            self._held[key] = filters, bias
            self._held_bytes += filters.nbytes
        return filters, bias


def _has_many_tokens(layer: QuantLayer, x: Tensor) -> bool:
    """Whether scaling the weights once is far less work than scaling each input."""
    return x.numel() >= _MANY_TOKENS_PER_ROW * layer.layer.weight.numel()


def _first_argument(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
    first = node.args[0]
    return analysis.value_of(graph, first, values) if isinstance(first, fx.Node) else first
