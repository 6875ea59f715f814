"""Whether a model is the one that a student was made from, and whether the student can take its weights again."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, fetch, join, opaque_modules, regions
from fxquant.graph.ops import ops
from fxquant.graph.state import isolated, preserved, unwrap
from fxquant.graph.tolerance import real_difference
from fxquant.graph.trees import named_tensors, without_caches
from fxquant.nn import QuantLayer
from fxquant.tracing.tracer import is_leaf

_SIGNED_LAYERS = 16
_SIGNS_PER_LAYER = 64
_LEAST_AGREEMENT = 0.75  # The signs of models that were trained apart agree by chance, which is half of the time.

# Training moves inner tensors about as far as the outputs. A change of basis moves them much further.
_FURTHER_DB = 12.0
_SURELY_TIED_DB = 40.0  # Tensors this close are the same tensors, however much closer the outputs are.
_RUINED_DB = 20.0  # With outputs below this, the student's own weights are no better a teacher in any basis.


def weight_signs(model: nn.Module) -> dict[str, str]:
    """The signs of a few weights of a few layers. They survive a cast and most of a fine-tuning, unlike a digest."""
    weights = [(name, x) for name, x in model.named_parameters() if x.dim() > 1 and x.numel()]
    return {name: _signs(x) for name, x in weights[:: math.ceil(len(weights) / _SIGNED_LAYERS) or 1]}


def _signs(weight: Tensor) -> str:
    picked = torch.arange(0, weight.numel(), math.ceil(weight.numel() / _SIGNS_PER_LAYER), device=weight.device)
    return "".join("+" if is_positive else "-" for is_positive in (weight.detach().take(picked) > 0).tolist())


def tied_leaves(student: Captured, model: nn.Module) -> list[type[nn.Module]]:
    """The types of the modules whose results are tied. A rule kept them whole, and so must the next capture."""
    if not isinstance(model, nn.Module):
        return []
    modules = dict(unwrap(model).named_modules())
    paths = {
        join(prefix, label.rpartition("#")[0])
        for prefix, graph in regions(student)
        for label in (info_of(graph).ties or {}).values()
    }
    whole = paths - dict(regions(student)).keys() - opaque_modules(student).keys()
    return [type(module) for path, module in modules.items() if path in whole and not is_leaf(module)]


def why_not_its_model(student: Captured, model: Captured) -> str | None:
    """Why `model` is not the model that `student` was tied to, or None."""
    if signs := info_of(student).weight_signs:
        weights = dict(model.named_parameters(remove_duplicate=False))
        found = {name: _signs(weights[name]) for name in signs if name in weights}
        agreeing = sum(a == b for name in found for a, b in zip(signs[name], found[name], strict=False))
        if agreeing < _LEAST_AGREEMENT * sum(map(len, signs.values())):
            return "its passes or rules began with other weights"
    example = student.example
    problem = example and why_outputs_differ_in_form(example.dry_run(model), example.dry_run(student))
    return f"it gives {problem}" if problem else None


def why_outputs_differ_in_form(expected: Any, actual: Any) -> str | None:
    """Why `actual` cannot be compared with `expected`, whatever their values. A KV cache is no output."""
    wanted, given = (named_tensors(without_caches(result), "output") for result in (expected, actual))
    if wanted.keys() != given.keys():
        return f"the outputs {list(given)} instead of {list(wanted)}"
    # After a decision such as NMS, the number of results depends on the values.
    may_hold_decisions = not all(x.is_floating_point() for x in wanted.values())
    for name, x in wanted.items():
        if x.shape != given[name].shape and not may_hold_decisions:
            return f"an `{name}` of shape {list(given[name].shape)} instead of {list(x.shape)}"
    return None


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


def has_other_basis(student: Captured, restored: Captured) -> bool:
    """Whether `student`, in float, gives the outputs that it does with the model's weights, but by other tensors."""
    for prefix, graph in regions(student):
        example = graph.example
        if example and _has_other_basis(graph, fetch(restored, prefix), example):
            return True
    return False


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
