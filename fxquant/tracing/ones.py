"""Decisions on whether a size is one. `torch.export` takes it for granted that a free size is not."""

from collections.abc import Iterator

from torch import nn

from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import difference, tensors_in, with_tensors
from fxquant.tracing.prepare import working_copy
from fxquant.tracing.symbols import COMPARISONS


def mark_guards_that_matter_at_one(graph: Captured, model: nn.Module, example: Call) -> None:
    """Most such decisions only pick a faster way to the same result, and need not stop an export."""
    found = [node for _, region in regions(graph) for node in region.graph.nodes]
    if not any(operand in (1, 2) for node in found if node.target in COMPARISONS for operand in node.args):
        return
    original = working_copy(model)
    for call in _with_a_size_of_one(example):
        broken: list[str] = []
        token = nodes.BROKEN_GUARDS.set(broken)
        try:
            actual = call.dry_run(graph)
            matters = broken and difference(call.dry_run(original), actual)
        except Exception:  # an error is no wrong result
            continue
        finally:
            nodes.BROKEN_GUARDS.reset(token)
        for node in found if matters else ():
            if node.target is nodes.guard and node.args[1] in broken:
                node.meta["matters_at_one"] = True


def _with_a_size_of_one(call: Call) -> Iterator[Call]:
    """One axis at a time is cut to one, in all the inputs where it has the same length."""
    tensors = tensors_in(call)
    for axis, size in dict.fromkeys(pair for x in tensors for pair in enumerate(x.shape) if pair[1] > 1):
        yield with_tensors(call, [x.narrow(axis, 0, 1) if x.shape[axis : axis + 1] == (size,) else x for x in tensors])
