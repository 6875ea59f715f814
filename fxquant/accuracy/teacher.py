"""The user's model as a student's teacher, and which of the student's tensors are still the model's."""

from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.ops import ops
from fxquant.graph.state import isolated, preserved
from fxquant.graph.tolerance import real_difference
from fxquant.nn import QuantLayer

# Training moves inner tensors about as far as the outputs. A change of basis moves them much further.
_FURTHER_DB = 12.0
_SURELY_TIED_DB = 40.0  # Tensors this close are the same tensors, however much closer the outputs are.
_RUINED_DB = 20.0  # With outputs below this, the student's own weights are no better a teacher in any basis.


class Teacher(NamedTuple):
    graph: Captured
    """The student's graph in float, which layers are solved and compared against.

    It has the model's weights if the student's tensors are tied to the model's, and otherwise the student's own.
    """
    model: nn.Module | None = None
    """What every verdict is against. None if the student, with its quantizers off, computes the same."""


def mismatch(model: Captured, other: Captured) -> str | None:
    """How a graph of `other` differs from the model's on its example, or None."""
    originals = dict(regions(model))
    for prefix, region in regions(other):
        example = region.example if prefix in originals else None
        if example:
            expected = example.dry_run(originals[prefix], originals[prefix].forward)
            actual = example.dry_run(region, region.forward)
            if problem := real_difference(expected, actual, region, example):
                return problem
    if originals.keys().isdisjoint(prefix for prefix, _ in regions(other)):
        return "another structure"
    return None


def are_tied(student: Captured, restored: Captured) -> bool:
    """False if `student`, in float, gives the outputs that it does with the model's weights, but by other tensors."""
    for prefix, graph in regions(student):
        example = graph.example
        if example and _has_other_basis(graph, fetch(restored, prefix), example):
            return False
    return True


def _has_other_basis(graph: Captured, restored: Captured, example: Call) -> bool:
    """Whether the outputs of the two graphs agree, while some layer's input or output does not."""
    layers = [op for op in ops(graph) if isinstance(op.module, QuantLayer)]
    names = {node.name for op in layers for node in (op.operands[0], op.node)}
    actual, actual_result = _run(graph, example, names)
    expected, expected_result = _run(restored, example, names)
    outputs_db = Noise().add(expected_result, actual_result).decibels
    outputs_agree = outputs_db >= _RUINED_DB
    needed_db = min(outputs_db - _FURTHER_DB, _SURELY_TIED_DB)
    return outputs_agree and any(Noise().add(expected[name], actual[name]).decibels < needed_db for name in names)


def _run(graph: Captured, call: Call, names: set[str]) -> tuple[dict[str, Tensor], object]:
    """The values of the named nodes, and the graph's result."""
    values = {}

    def keep(node: fx.Node, value: Tensor) -> None:
        if node.name in names:
            values[node.name] = value.clone()

    with isolated(seed=0), preserved(graph.modules()), torch.no_grad():
        return values, analysis.run(graph, call.copy(), keep)


def share_weights(student: nn.Module, model: nn.Module) -> bool:
    """Whether any matrix or filter bank of the model is in the student, unchanged."""
    own = [x for x in student.parameters() if x.dim() > 1]
    return any(
        torch.equal(x, y) for x in model.parameters() for y in own if x.shape == y.shape and x.device == y.device
    )
