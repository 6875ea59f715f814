"""Decisions on whether a size is one. `torch.export` takes it for granted that a free size is not."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import fx

from fxquant.graph import analysis, nodes
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured
from fxquant.graph.trees import difference, tensors_in, with_tensors
from fxquant.tracing.symbols import COMPARISONS


def mark_guards_that_matter_at_one(graph: Captured, call: Call, original: Callable[[Call], Any]) -> None:
    """Most such decisions only pick a faster way to the same result, and need not stop an export."""
    comparisons = (node for node in graph.graph.nodes if node.target in COMPARISONS)
    if not any(operand in (1, 2) for node in comparisons for operand in node.args):
        return
    for narrowed in _with_a_size_of_one(call):
        try:
            expected = original(narrowed)
        except Exception:  # an input that the model refuses needs no answer
            continue
        broken, actual = _past_guards(graph, narrowed)
        for guard in broken if broken and difference(expected, actual) else ():
            guard.meta["matters_at_one"] = True


def _with_a_size_of_one(call: Call) -> Iterator[Call]:
    """One axis is cut to one, alone or with those of the same length in the other inputs."""
    tensors = tensors_in(call)
    axes = [(x, axis) for x in tensors for axis in range(x.dim()) if x.shape[axis] > 1]
    for x, axis in axes:
        alike = [y for y in tensors if y.shape[axis : axis + 1] == x.shape[axis : axis + 1]]
        for group in ([x], alike) if x is alike[0] and alike[1:] else ([x],):
            yield with_tensors(call, [y.narrow(axis, 0, 1) if any(y is z for z in group) else y for y in tensors])


def _past_guards(graph: Captured, call: Call) -> tuple[list[fx.Node], Any]:
    """The guards that the call breaks, and what the graph gives all the same."""
    broken = []

    def step(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if node.target is not nodes.guard:
            return analysis.evaluate(graph, node, values)
        broken.extend([] if analysis.arguments(graph, node, values)[0][0] else [node])
        return None

    with suppress(Exception):
        return broken, call.rehearse(graph, lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), step=step))
    return broken, None
