"""Widens the ops between layers, on a target that has kernels of 16 bits for them. The layers keep their 8 bits."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fxquant.accuracy.blame import layers_at
from fxquant.graph.fixed import fixed_by_sizes
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import ActivationQuantizer
from fxquant.placement.stretches import IS_WIDENED, Stretch, scales_channels, stretches_of
from fxquant.targets import target_of

WIDE_OPS = "a16"
"""What a student's list of repairs says of a widened stretch, in place of a precision."""


def narrow_stretches(student: Captured) -> dict[str, Stretch]:
    """By the name of a quantizer that no conv or Linear needs: the stretch of 8 bits that it lies in."""
    if not target_of(student).widens_ops:
        return {}
    layers = layers_at(student)
    result: dict[str, Stretch] = {}
    for prefix, graph in regions(student):
        found = ops(graph, prefix)
        for stretch in stretches_of(found, fixed_by_sizes(found)):
            if not stretch.is_wide:
                inner = [
                    op.name for op in stretch.ops if op.name in layers and all(map(scales_channels, layers[op.name]))
                ]
                result |= dict.fromkeys(inner, stretch)
    return result


def op_rounded_by(quantizer: str, stretch: Stretch) -> Op:
    """An op of the stretch that names it in messages, and that outlasts its quantizers."""
    call = next(op for op in stretch.ops if op.name == quantizer)
    members = {op.node for op in stretch.ops}
    near = [op for op in (call.source, *call.readers, *stretch.ops) if op and op.node in members]
    return next((op for op in near if op.kind != "quantize"), call)


def wide_quantizers(student: Captured) -> list[ActivationQuantizer]:
    """The quantizers of 16 bits that a file for a CPU may leave out, by computing in float there."""
    if not target_of(student).widens_ops:
        return []
    return [each for each in student.modules() if isinstance(each, ActivationQuantizer) and each.scheme.bits > 8]


@contextmanager
def marked_as_wide(student: Captured, names: Collection[str]) -> Iterator[None]:
    """A copy of the student that is made inside keeps the marks, and its quantizers can be placed by them."""
    nodes = [op.node for op in all_ops(student) if op.name in names and not op.node.meta.get(IS_WIDENED)]
    for node in nodes:
        node.meta[IS_WIDENED] = True
    try:
        yield
    finally:
        for node in nodes:
            del node.meta[IS_WIDENED]
