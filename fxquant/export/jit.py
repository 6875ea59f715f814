"""What a graph needs before `torch.jit.trace` runs it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fxquant.export.decompositions.pools import scaled_sizes
from fxquant.graph import nodes
from fxquant.graph.module import Captured
from fxquant.graph.ops import ops

# In a trace a size is a tensor. Python's own functions would freeze it.
_ON_TRACED_SIZES: dict[Any, Callable[..., Any]] = {
    math.ceil: lambda x: torch.ceil(x).long(),
    math.floor: lambda x: torch.floor(x).long(),
    math.trunc: Tensor.long,
    round: lambda x, *digits: torch.round(x, decimals=digits[0]) if digits else torch.round(x).long(),
    torch.sym_int: Tensor.long,
    torch.sym_float: Tensor.double,
    torch.sym_not: torch.logical_not,
}
_ROUNDINGS = (math.ceil, math.floor, math.trunc, round, torch.sym_int)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)


class ExactSizes(TorchFunctionMode):
    """While it is traced, `interpolate` works a size out from a factor in float32, and otherwise in float64."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_by_factor = func is F.interpolate and options["scale_factor"] is not None
        if is_by_factor and (options["recompute_scale_factor"] or options["mode"] == "area"):
            size = scaled_sizes(args[0], options["scale_factor"])
            options |= {"size": size, "scale_factor": None, "recompute_scale_factor": None}
        return func(*args, **options)


def resize_exactly(graph: Captured) -> None:
    """Apply `ExactSizes` to the resizing ops alone. Elsewhere it would hide whose code a tracer warning is about."""

    def exactly(function: Callable[..., Any]) -> Callable[..., Any]:
        def resize(*args: Any, **kwargs: Any) -> Any:
            with ExactSizes():
                return function(*args, **kwargs)

        return resize

    for op in ops(graph):
        if op.kind != "resize":
            continue
        function = exactly(op.spelling if op.module is None else op.module.forward)
        with graph.graph.inserting_before(op.node):
            exact = graph.graph.call_function(function, op.node.args, op.node.kwargs)
        op.node.replace_all_uses_with(exact, propagate_meta=True)
        graph.graph.erase_node(op.node)
    graph.recompile()


def keep_shapes_dynamic(graph: Captured, on_guard: Callable[[Tensor, str], None]) -> None:
    """Make the graph compute its sizes on tensors. `on_guard` gets each guard's condition and message."""
    replacements = _ON_TRACED_SIZES | {nodes.guard: on_guard}
    for node in graph.graph.nodes:
        if node.target in _ROUNDINGS:
            _compute_in_double(node.all_input_nodes[0])
        if node.op == "call_function" and node.target in replacements:
            node.target = _on_tensors(replacements[node.target], node.target)
    graph.recompile()


def _compute_in_double(node: fx.Node) -> None:
    """Python computes sizes in float64, but a tensor of integers times a float would be float32."""
    function: Any = node.target
    if function not in _ARITHMETIC or node.meta.get("shape") is not None:
        return

    def in_double(*operands: Any) -> Any:
        if function is operator.truediv or any(isinstance(x, float) for x in operands):
            operands = tuple(x.double() if isinstance(x, Tensor) else x for x in operands)
        return function(*operands)

    node.target = in_double
    for source in node.all_input_nodes:
        _compute_in_double(source)


def _on_tensors(special: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    def on_size(x: Any, *options: Any) -> Any:
        function = special if isinstance(x, Tensor) else usual
        return function(x, *options)

    return on_size
