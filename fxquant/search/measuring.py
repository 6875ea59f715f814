"""The noise that each layer would cause in the outputs at each width."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from torch import Tensor, fx

from fxquant.accuracy.blame import noise_by_layer
from fxquant.algorithms import fit_scales
from fxquant.algorithms.solvers import ByScheme
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.problem import LayerProblem
from fxquant.distillation.solving import USUAL
from fxquant.formats import Precision
from fxquant.graph.copying import clone
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops
from fxquant.running.batches import Batches
from fxquant.running.float_runs import observe
from fxquant.running.outputs import predicts_tokens
from fxquant.search.widths import Candidates, Family

_MEASURED_BATCHES = 8  # More batches would steady the estimate, and each takes several backward passes.
_TIED_WIDTH = 8  # An embedding reads codes of this width.


@dataclass(frozen=True)
class LayerNoise:
    weights: int
    noises: dict[int, float]
    """By width: the noise that this layer's rounding alone leaves in the outputs, as a share of their signal."""


def measure_layers(
    teacher: Captured, candidates: dict[str, Candidates], solving: Batches, unseen: Batches
) -> dict[str, LayerNoise]:
    """Solve each layer at one width, and see what the outputs suffer. Other widths scale by their rounding error."""
    layers = [op for op in all_ops(teacher) if is_own_layer(op)]
    # At fewer bits, an embedding could not read a tied head's codes, and the file would grow by a copy of its own.
    tied = {op.name: op.module for op in layers if op.module.is_tied and _TIED_WIDTH in candidates[op.name].widths}
    layers = [op for op in layers if op.name not in tied]
    problems = _problems(teacher, layers, candidates, solving)
    ratios = {}
    solved = {}
    for name, problem in problems.items():
        problem.moments.finish(solving.ranks.add_up)
        own = candidates[name]
        at_measured = _rounding_error(problem, own.family, own.measured_width) or 1
        ratios[name] = {width: _rounding_error(problem, own.family, width) / at_measured for width in own.widths}
        problem.solve(name)
        solved[name] = problem.layer.weights()
    caused = noise_by_layer(teacher, layers, lambda op: solved[op.name], unseen, _MEASURED_BATCHES)
    measured = {
        name: LayerNoise(
            weights=fetch(teacher, name).weight.numel(),
            noises={width: ratio * caused[name] for width, ratio in ratios[name].items()},
        )
        for name in problems
    }
    return measured | {name: LayerNoise(head.weight.numel(), {_TIED_WIDTH: 0.0}) for name, head in tied.items()}


def _problems(
    teacher: Captured, layers: list[Op], candidates: dict[str, Candidates], data: Batches
) -> dict[str, LayerProblem]:
    """Each layer's least-squares problem at its measured width, with the teacher's inputs added."""
    student = clone(teacher)
    problems = {}
    readers: dict[fx.Node, list[str]] = defaultdict(list)
    for op in layers:
        layer = fetch(student, op.name)
        layer.precision = _with_weights_of(candidates[op.name].family, candidates[op.name].measured_width)
        solver = ByScheme.for_layers([layer.precision], predicts_tokens(teacher))
        problems[op.name] = LayerProblem(layer, op.module, solver, USUAL, data.ranks.size)
        readers[op.operands[0]].append(op.name)

    def see(names: list[str], x: Tensor) -> None:
        for name in names:
            problems[name].add(x, None, len(data.calls(teacher)))

    observe(teacher, data, {node: partial(see, names) for node, names in readers.items()}, "measuring inputs")
    return problems


def _with_weights_of(family: Family, width: int) -> Precision:
    return Precision.of(family.for_measuring().precision(width))


def _rounding_error(problem: LayerProblem, family: Family, width: int) -> float:
    """The squared error of rounding to nearest, with each column weighted by the variance of its input."""
    if family.group_size:  # A small group clips hardly anything, so its error goes with the square of its step.
        return (2**width - 1) ** -2
    weight, importance = problem.weight, problem.moments.variances
    scheme = _with_weights_of(family, width).weight_scheme
    limit = problem.layer.weight_quantizer.pair_limit
    if limit and not limit.binds(scheme.format):
        limit = None
    scales, zero_points = fit_scales(weight, scheme, limit, importance)
    errors = scheme.format.snap_(weight / scales, zero_points).mul_(scales).sub_(weight)
    return float(errors.square_().mul_(importance).sum())
