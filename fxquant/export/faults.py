"""Finds the op at which a file first parts from its student, by exporting ever longer beginnings of the graph.

A file that also returned its inner tensors would be quicker to check, but a runtime then fuses it otherwise, and
one that crashes returns nothing.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fxquant.errors import Error
from fxquant.export.job import ExportJob
from fxquant.export.refusals import Unverified
from fxquant.graph import dataflow
from fxquant.graph.copying import clone
from fxquant.graph.editing import Editor
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, ops
from fxquant.nn import ActivationQuantizer, BlockRotation, ChannelScale

_GROWTH = 4
"""Each beginning is at most this many times as long as the last right one.

Short beginnings are quick to export, and a fault in a repeated block shows in the first block.
"""


@contextmanager
def naming_the_op(job: ExportJob, write_and_verify: Callable[[ExportJob], Any]) -> Iterator[None]:
    """Adds the op to the message of a failed verification."""
    try:
        yield
    except Unverified as error:
        with suppress(Error), warnings.catch_warnings(action="ignore"):  # A part may fail for another reason.
            if op := _first_fault(job, write_and_verify):
                source = f" at {op.node.meta['source']}" if op.node.meta.get("source") else ""
                error.args = (f"{error.args[0]}\nThe first op that differs is `{op.name}` ({op.kind}){source}.",)
                if op.node is _steps(job.model)[0][0].node:
                    error.args = (f"{error.args[0]} It is the model's first op, so the whole file may be at fault.",)
        raise


def _first_fault(job: ExportJob, write_and_verify: Callable[[ExportJob], Any]) -> Op | None:
    steps = [] if job.model.is_opaque else _steps(job.model)
    if not steps:
        return None

    def is_right(count: int) -> bool:
        try:
            write_and_verify(job.with_model(_up_to(job.model, steps[count - 1][-1])))
        except Unverified:
            return False
        return True

    right, wrong = 0, len(steps)  # The longest beginning that is known to be right, and the shortest wrong one.
    while wrong - right > 1:
        count = min((right + wrong) // 2, _GROWTH * max(right, 1))
        if is_right(count):
            right = count
        else:
            wrong = count
    return steps[wrong - 1][0]


def _steps(model: Captured) -> list[list[Op]]:
    """Each op that computes a tensor, with the clips and quantizers after it, which a runtime fuses into it."""
    steps: list[list[Op]] = []
    for op in ops(model):
        has_tensors = bool(op.node.meta.get("bases")) or op.shape is not None
        is_read = bool(op.node.users or op.node.meta.get("writes"))
        if op.spelling is None or op.is_constant or not (has_tensors and is_read):
            continue
        is_added = isinstance(op.module, (ActivationQuantizer, BlockRotation, ChannelScale))
        follows = bool(steps) and steps[-1][-1].node in op.node.all_input_nodes
        if follows and (is_added or op.bounds or (op.kind == "getitem" and steps[-1][-1].shape is None)):
            steps[-1].append(op)
        elif not is_added:
            steps.append([op])
    return steps


def _up_to(model: Captured, last: Op) -> Captured:
    """The graph as far as `last`. It returns all the tensors that the rest would read, so that no fault is lost."""
    part = clone(model)
    found = ops(part)
    end = next(index for index, op in enumerate(found, 1) if op.node.name == last.node.name)
    rest = [op.node for op in found[end:]]
    computed = [op for op in found[:end] if op.spelling is not None and op.shape is not None and not op.is_constant]
    results = [op.node for op in computed if not set(rest).isdisjoint(dataflow.readers(op.node))]
    editor = Editor(part)
    part.graph.output_node().args = (tuple(results or [op.node for op in computed[-1:]]),)
    for node in reversed(rest[:-1]):
        part.graph.erase_node(node)
    editor.finish(annotate=False)
    return part
