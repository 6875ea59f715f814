"""The logits of a long row would take most of the memory and the time, so quantizing computes only a few of them.

The model's head then never computes the others. `Kind.sampled` serves any model, but only drops logits that exist.
"""

import inspect
from typing import Any

from torch import fx, nn

from fxquant.errors import ModelError
from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.examples import give_example
from fxquant.graph.module import Captured
from fxquant.graph.trees import describe

_ARGUMENT = "logits_to_keep"
_KEPT = 128  # A long row keeps about as many positions as a short row has, and so costs its head no more.


def fewer_logits(model: nn.Module, sample: Any) -> dict[str, slice]:
    """The argument that picks positions evenly from rows like this one. It is empty for short rows and other models."""
    if _ARGUMENT not in inspect.signature(model.forward).parameters or not isinstance(sample, dict):
        return {}
    step = sample["input_ids"].shape[1] // _KEPT
    if step <= 1:
        return {}
    if step % 2 == 0:  # An odd step does not keep pace with the stretches that a row is joined from.
        step += 1
    return {_ARGUMENT: slice(None, None, step)}


def with_all_logits(student: Captured, given: dict[str, slice], example: Any) -> Captured:
    """A student that was made with `fewer_logits`, as if it had been made for the plain `example`."""
    if not given:
        return student
    result = clone(student)
    if not result.is_opaque:
        _keep_all(result.graph, given[_ARGUMENT])
        result.recompile()
    give_example(result, Call.of(example))
    return result


def _keep_all(graph: fx.Graph, picked: slice) -> None:
    cuts = [node for node in graph.nodes if node.args and isinstance(node.args[-1], tuple) and picked in node.args[-1]]
    if not cuts:
        raise ModelError(f"the model uses `{_ARGUMENT}` in a way of its own; use fxquant.quantize from Python")
    cut = cuts[-1]  # The head comes last.
    index = tuple(slice(None) if part == picked else part for part in cut.args[-1])
    cut.update_arg(len(cut.args) - 1, index)
    # The graph checks that it gets the slice that it was traced with. From now on it must get the default, which is 0.
    for node in graph.find_nodes(op="call_function", target=nodes.unpack):
        if getattr(node.args[0], "target", None) == _ARGUMENT:
            node.update_arg(1, describe(0))
