"""What a graph needs before `torch.jit.trace` runs it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxquant.graph import nodes
from fxquant.graph.module import Captured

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


def keep_sizes_free(graph: Captured, on_guard: Callable[[Tensor, str], None]) -> None:
    """`on_guard` gets each condition as a tensor, with its message."""
    replacements = _ON_TRACED_SIZES | {nodes.guard: on_guard}
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target in replacements:
            node.target = _on_tensors(replacements[node.target], node.target)
    graph.recompile()


def _on_tensors(special: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    def on_size(x: Any, *options: Any) -> Any:
        return (special if isinstance(x, Tensor) else usual)(x, *options)

    return on_size
