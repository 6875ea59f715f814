"""Finds the Linears whose moments are cheaper to derive from their input than to gather one by one."""

from collections import Counter
from collections.abc import Sequence

from torch import fx

from fxquant.graph.dataflow import overwritten_nodes
from fxquant.graph.neighbors import by_input
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer

# For K inputs and R rows in all, a token costs 2 K² multiply-adds by `InputMoments`, and more than 2 K R otherwise.
_FEWEST_ROWS_PER_INPUT = 1.5
_WIDEST = 2048  # The joint covariance of a wider tensor would raise the peak of memory.


def readers_by_input(layers: Sequence[Op]) -> dict[fx.Node, list[Op]]:
    """By their input: Linears over tokens with many rows together, such as q, k and v, or a language model's head."""
    calls = Counter(op.module for op in layers)
    linears = (op for op in layers if isinstance(op.module, QuantLayer) and not op.module.geometry.kernel)
    found = by_input(op for op in linears if calls[op.module] == 1 and len(op.shape or ()) > 2)
    overwritten = overwritten_nodes(layers[0].graph) if found else set()
    return {node: readers for node, readers in found.items() if node not in overwritten and _pays(readers)}


def _pays(readers: list[Op]) -> bool:
    width = readers[0].module.geometry.in_channels
    rows = sum(op.module.geometry.out_channels for op in readers)
    return width <= _WIDEST and rows >= _FEWEST_ROWS_PER_INPUT * width
