"""The logits of a long row would take most of the memory and the time, so quantizing computes only its last ones."""

import inspect
from typing import Any

from torch import fx, nn

from fxquant.errors import ModelError
from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.examples import give_example
from fxquant.graph.module import Captured
from fxquant.graph.state import clone
from fxquant.graph.trees import describe

_ARGUMENT = "logits_to_keep"
_KEPT = 250  # It is no power of two, so that no attention window has the same slice.


def with_last_logits(model: nn.Module, rows: list[Any]) -> list[Any]:
    """The samples as they are, unless they are long rows for a causal model that can leave logits out."""
    if _ARGUMENT not in inspect.signature(model.forward).parameters or not isinstance(rows[0], dict):
        return rows
    lengths = [row["input_ids"].shape[1] for row in rows]
    # The head must see the first positions too, which only a short row shows it.
    return [row | {_ARGUMENT: _KEPT} for row in rows] if min(lengths) <= _KEPT < max(lengths) else rows


def with_all_logits(student: Captured, example: Any) -> Captured:
    """A student that was made on `with_last_logits`, as if it had been made for the plain `example`."""
    if student.example is None or _ARGUMENT not in student.example.kwargs:
        return student
    result = clone(student)
    if not result.is_opaque:
        _keep_all(result.graph)
        result.recompile()
    give_example(result, Call.of(example))
    return result


def _keep_all(graph: fx.Graph) -> None:
    last = slice(-_KEPT, None)
    cuts = [node for node in graph.nodes if node.args and isinstance(node.args[-1], tuple) and last in node.args[-1]]
    if not cuts:
        raise ModelError(f"the model uses `{_ARGUMENT}` in a way of its own; give --length, which does without it")
    for node in cuts:
        node.update_arg(len(node.args) - 1, tuple(slice(None) if part == last else part for part in node.args[-1]))
    for node in graph.find_nodes(op="call_function", target=nodes.unpack):
        if getattr(node.args[0], "target", None) == _ARGUMENT:
            node.update_arg(1, describe(0))
