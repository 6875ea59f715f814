"""Evaluates nodes in the memory of inputs that nothing else will read.

On a CPU, writing a large result to fresh memory takes several times as long as the arithmetic of a ReLU, a product or
a quantizer. The results here are those of the plain `Evaluator`, bit for bit.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxquant.graph import analysis, dataflow
from fxquant.graph.module import Captured
from fxquant.graph.op_table import kind_of_spelling
from fxquant.graph.ops import Op
from fxquant.nn import ActivationQuantizer, ChannelClip, ChannelGain, QuantLayer
from fxquant.nn.quantizers import FixedQuantizer
from fxquant.running.evaluation import Evaluator

_BINARY = {"add": Tensor.add_, "mul": Tensor.mul_}


class _Step(NamedTuple):
    """`function` gives a node's value from the values of `inputs`, and may write to the first of them."""

    function: Callable[..., Tensor]
    inputs: list[fx.Node]


class OverwritingEvaluator(Evaluator):
    """Only the values of the nodes in `kept` may be looked at once their readers have run."""

    def __init__(self, kept: Container[fx.Node], in_float: Container[fx.Node] = ()) -> None:
        super().__init__(in_float=in_float)
        self._kept = kept
        self._steps: dict[fx.Node, _Step | None] = {}

    def __call__(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if node not in self._steps:
            self._steps[node] = self._step_for(Op(graph, node))
        step = self._steps[node]
        if step is not None and not torch.is_grad_enabled():
            inputs = [values[source.name] for source in step.inputs]
            if _can_hold_result(*inputs):
                return step.function(*inputs)
        return super().__call__(graph, node, values)

    def _step_for(self, op: Op) -> _Step | None:
        if op.node in self._in_float and is_idle_gain(op):
            return _Step(lambda x: x, op.operands[:1])
        if not _is_elementwise(op):
            return None
        if op.kind in _BINARY:
            operands: Any = op.node.args
            for first, second in (operands, operands[::-1]):
                if self._is_spare(op, first) and isinstance(second, fx.Node) and second.op != "get_attr":
                    return _Step(_BINARY[op.kind], [first, second])
            return None
        source: Any = op.node.args[0]
        if source.op != "get_attr" and self._hands_on_input(op):
            return _Step(lambda x: x, [source])
        return _Step(_in_place(op), [source]) if self._is_spare(op, source) else None

    def _is_spare(self, reader: Op, source: Any) -> bool:
        """Whether the value of `source` has memory of its own, which only `reader` reads."""
        while isinstance(source, fx.Node) and len(source.users) == 1 and source not in self._kept:
            op = reader.at(source)
            if not _is_elementwise(op):
                return isinstance(op.module, QuantLayer) and not (source in self._in_float and is_idle_gain(op))
            if not self._hands_on_input(op):
                return True
            source = op.node.args[0]
        return False

    def _rounds(self, op: Op) -> bool:
        return op.kind == "quantize" and op.module.enabled and op.node not in self._in_float

    def _hands_on_input(self, op: Op) -> bool:
        """A quantizer that is off does so. So may a clip, if the quantizer that alone reads it clips no less."""
        if op.kind == "quantize":
            return not self._rounds(op)
        if op.bounds is None or len(op.node.users) != 1 or op.node in self._kept:
            return False
        reader = op.at(next(iter(op.node.users)))
        if not (_is_elementwise(reader) and self._rounds(reader)):
            return False
        lowest, highest = reader.module.ends()
        lows, highs = _ends_of_clip(op)
        return bool((lows <= lowest).all() and (highs >= highest).all())


def is_idle_gain(op: Op) -> bool:
    """Whether the op is a `ChannelGain` that changes nothing in float, as before equalization."""
    if not isinstance(op.module, ChannelGain) or op.operands[0].op == "get_attr":
        return False
    rows, bias = op.module.float_rows()
    return bool((rows == 1).all() and not bias.any())


def _is_elementwise(op: Op) -> bool:
    """Whether the op is one whose result is known here, and which leaves its inputs as they are."""
    if not op.node.args or op.has_hooks or dataflow.writes_in_place(op.graph, op.node):
        return False
    is_torchs_own = kind_of_spelling(op.spelling) is not None
    if op.kind in _BINARY:
        return is_torchs_own and len(op.node.args) == 2 and not op.node.kwargs
    if op.node.all_input_nodes != [op.node.args[0]]:
        return False
    if op.spelling in (ActivationQuantizer, FixedQuantizer):
        return not op.module.range_shape and op.module.grid.is_uniform
    return op.spelling is ChannelClip or (is_torchs_own and (op.kind == "sigmoid" or op.bounds is not None))


def _ends_of_clip(op: Op) -> tuple[Tensor, Tensor]:
    assert op.bounds is not None
    low, high = op.bounds
    factors = op.module.factors if op.spelling is ChannelClip else torch.ones(())
    return low / factors, high / factors


def _in_place(op: Op) -> Callable[[Tensor], Tensor]:
    if op.kind == "quantize":
        scale, zero_point = op.module.scale_and_zero_point()
        return lambda x: op.module.grid.snap_(x.div_(scale), zero_point).mul_(scale)
    if op.spelling is ChannelClip:
        return partial(_clip_channels, *_ends_of_clip(op))
    if op.bounds is None:
        return Tensor.sigmoid_
    return partial(Tensor.clamp_, min=op.bounds[0], max=op.bounds[1])


def _clip_channels(lows: Tensor, highs: Tensor, x: Tensor) -> Tensor:
    """These two passes are quicker than one `clamp_` to tensors."""
    return torch.minimum(torch.maximum(x, lows, out=x), highs, out=x)


def _can_hold_result(x: Any, *others: Any) -> bool:
    if not _is_plain(x):
        return False
    if not others:
        return True
    (other,) = others
    if not _is_plain(other) or other.dim() != x.dim():
        return False
    if other.shape == x.shape and other.stride() != x.stride():  # The result's layout would be the first operand's.
        return False
    return all(size in (1, whole) for size, whole in zip(other.shape, x.shape, strict=True))


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided
