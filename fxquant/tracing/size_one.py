"""Finds the guards that matter when a size is one. `torch.export` assumes that a dynamic size is never one."""

from collections.abc import Iterator

from torch import nn

from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.tracing.prepare import working_copy
from fxquant.tracing.symbols import COMPARISONS


def mark_guards_that_matter_at_one(graph: Captured, model: nn.Module, example: Call) -> None:
    """Most branches on a size of one only pick a faster way to the same result, and need not stop an export."""
    all_nodes = [node for _, region in regions(graph) for node in region.graph.nodes]
    comparisons = [node for node in all_nodes if node.target in COMPARISONS]
    if not any(operand in (1, 2) for node in comparisons for operand in node.args):  # As in `n == 1` or `n < 2`.
        return
    original = working_copy(model)
    for call in _with_a_size_of_one(example):
        messages = _guards_that_matter(graph, original, call)
        for node in all_nodes:
            if node.target is nodes.guard and node.args[1] in messages:
                node.meta["matters_at_one"] = True


def _guards_that_matter(graph: Captured, original: nn.Module, call: Call) -> list[str]:
    """The messages of the guards that `call` breaks, if the graph would give a wrong result without them."""
    broken: list[str] = []
    token = nodes.BROKEN_GUARDS.set(broken)
    try:
        actual = call.dry_run(graph)
        is_wrong = bool(broken) and difference(call.dry_run(original), actual) is not None
    except Exception:  # An error is not a wrong result.
        return []
    finally:
        nodes.BROKEN_GUARDS.reset(token)
    return broken if is_wrong else []


def _with_a_size_of_one(call: Call) -> Iterator[Call]:
    """Cut one axis at a time to a size of one, in all the inputs where that axis has the same size."""
    tensors = tensors_in(call)
    for axis, size in dict.fromkeys(pair for x in tensors for pair in enumerate(x.shape) if pair[1] > 1):
        yield with_tensors(call, [x.narrow(axis, 0, 1) if x.shape[axis : axis + 1] == (size,) else x for x in tensors])
