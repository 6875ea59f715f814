"""Chooses each layer's weight width for a size or an error budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.accuracy.evidence import OutputKinds
from fxquant.accuracy.judge import judge
from fxquant.accuracy.verdict import readings, worst
from fxquant.algorithms import Ridge, fit_scales
from fxquant.distillation.blocks import is_own_layer
from fxquant.distillation.solving import USUAL, LayerProblem
from fxquant.errors import ConfigError, DataError
from fxquant.formats import Precision
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import clone, isolated
from fxquant.graph.trees import Noise
from fxquant.passes import Calibrate, Distill, Repair
from fxquant.passes.insert_qat import by_exact_name, end_layers
from fxquant.patterns import Rule
from fxquant.patterns.rules import as_rules
from fxquant.running.batches import Batches, share_of
from fxquant.running.cache import Cache
from fxquant.running.data_checks import require_variation
from fxquant.running.evaluator import calls_by_graph, observe
from fxquant.running.gradients import noise_alone
from fxquant.targets import Target
from fxquant.workflow import capture_for, recipe

_MEASURED_WIDTH = 4
_MEASURED_BATCHES = 8
_MOST_TRIALS = 4

Widths = dict[str, int]


@dataclass
class _Layer:
    weights: int
    noises: dict[int, float]
    """By width: the noise that its rounding alone leaves in the outputs, as a share of their signal."""


def choose_precisions(
    model: nn.Module,
    example_inputs: Any,
    data: Any,
    *,
    bits: float | None = None,
    snr_db: float | None = None,
    widths: Iterable[int] = range(2, 9),
    activation_bits: int = 8,
    target: str | Target = "onnxruntime",
    rules: Iterable[Rule] = (),
    output_kinds: OutputKinds = None,
) -> dict[str, str]:
    """`overrides` for `quantize` that give each layer a weight width, from the noise that it was measured to cause.

    Args:
        bits: a size budget, as the most bits per weight on average.
        snr_db: or an error budget, as the lowest signal-to-noise ratio of the outputs. It is checked on held-out data.
        widths: the weight widths to choose from.
        activation_bits: for every layer, but the first and last keep at least 8.
        output_kinds: as for `quantize`.
    """
    rules, widths = as_rules(rules), _checked_widths(widths, activation_bits)
    _check_budget(bits, snr_db, widths)
    names, end_names = ({n: f"w{n}a{inputs}" for n in widths} for inputs in (activation_bits, max(activation_bits, 8)))
    with Batches.opened(data) as batches, isolated(seed=0), torch.no_grad():
        graph = capture_for(model, example_inputs, batches, rules, trainable=False)
        require_variation(graph, batches)
        fitted, held_out = batches.fitted(graph), batches.part(graph, batches.held_out(graph))
        if not batches.ranks.total(len(batches.held_out(graph))):
            raise DataError("the search holds data out, so it needs at least two samples or batches")
        # Each layer is solved on half of the batches, and its effect is measured on the other half.
        solving = batches.part(graph, fitted[::2])
        measuring = batches.part(graph, [*share_of(fitted[1::2]), *batches.held_out(graph)])
        plain = recipe(solving, "w4a8", target, rules=rules, output_kinds=output_kinds)
        teacher = plain.without(Calibrate, Distill, Repair).apply(clone(graph))
        ends = {op.name for op in end_layers(teacher, is_own_layer)}
        layers = _measure(teacher, solving, measuring, widths)
        del teacher

        def overrides(chosen: Widths) -> dict[str, str]:
            return by_exact_name({name: (end_names if name in ends else names)[n] for name, n in chosen.items()})

        def noise_of(chosen: Widths) -> float:
            settings = names[widths[-1]], target, "fast", overrides(chosen), rules
            pipeline = recipe(batches, *settings, min_snr_db=None, output_kinds=output_kinds)
            student = pipeline.apply(clone(graph))
            found = judge(student, held_out, None if pipeline.exact else graph)
            if not (reading := worst(readings(found, is_required=True))):
                raise ConfigError("an error budget needs a float output to compare, and the model gives none")
            return 10 ** (-reading.figure / 10)

        if bits is not None:
            return overrides(list(_upgrades(layers, bits * sum(layer.weights for layer in layers.values())))[-1])
        return overrides(_within_error(layers, 10 ** (-(snr_db or 0) / 10), noise_of))


def _checked_widths(widths: Any, activation_bits: Any) -> list[int]:
    if not isinstance(activation_bits, Integral) or activation_bits not in (*range(4, 9), 16):
        raise ConfigError(f"activation_bits must be a whole number from 4 to 8, or 16, not {activation_bits!r}")
    found = list(widths) if isinstance(widths, Iterable) else []
    if not found or not all(isinstance(width, Integral) and width in range(2, 9) for width in found):
        raise ConfigError(f"widths must list whole numbers from 2 to 8, such as (4, 8), not {widths!r}")
    return sorted(set(found))


def _check_budget(bits: Any, snr_db: Any, widths: list[int]) -> None:
    if (bits is None) == (snr_db is None):
        raise ConfigError("give one budget: bits= for the size, or snr_db= for the error")
    name, budget = ("snr_db", snr_db) if bits is None else ("bits", bits)
    if not isinstance(budget, Real) or math.isnan(budget):
        raise ConfigError(f"{name} must be a number, not {budget!r}")
    if bits is not None and bits < widths[0]:
        raise ConfigError(f"no choice among the widths {widths} fits a budget of {bits} bits per weight")


def _measure(teacher: Captured, fitting: Batches, unseen: Batches, widths: Sequence[int]) -> dict[str, _Layer]:
    """Solve each layer at one width, and see what the outputs suffer. Other widths scale by their rounding error."""
    student, ranks = clone(teacher), fitting.ranks
    found = [op for op in all_ops(teacher) if is_own_layer(op)]
    for op in found:
        fetch(student, op.name).precision = Precision.of(f"w{_MEASURED_WIDTH}a8")
    problems = {op.name: LayerProblem(fetch(student, op.name), op.module, Ridge(), USUAL, ranks.size) for op in found}

    def see(names: list[str], x: Tensor) -> None:
        for name in names:
            problems[name].add(x, None, len(fitting.calls(teacher)))

    readers = {op.operands[0]: [other.name for other in found if other.operands[0] is op.operands[0]] for op in found}
    observe(teacher, fitting, {node: partial(see, names) for node, names in readers.items()}, "measuring inputs")
    layers, weights = {}, {}
    for name, problem in problems.items():
        problem.moments.finish(ranks.add_up)
        errors = {width: _rounding_error(problem, width) for width in (*widths, _MEASURED_WIDTH)}
        layers[name] = _Layer(
            problem.weight.numel(), {width: errors[width] / (errors[_MEASURED_WIDTH] or 1) for width in widths}
        )
        problem.solve(name)
        weights[name] = problem.layer.weights()

    def error_of(op: Op, x: Tensor, exact: Tensor) -> Tensor:
        return op.module.compute(x, *weights[op.name]) - exact

    caused = dict.fromkeys(layers, 0.0)
    with closing(Cache()) as cache:
        for _, graph, calls in calls_by_graph(teacher, unseen, cache):
            own = {op.node: op for op in found if op.graph is graph}
            for node, noise in noise_alone(graph, islice(calls, _MEASURED_BATCHES), own, error_of).items():
                caused[own[node].name] += noise
    for name, layer in layers.items():
        measured = ranks.total(caused[name]) / ranks.size
        layer.noises = {width: share * measured for width, share in layer.noises.items()}
    return layers


def _rounding_error(problem: LayerProblem, width: int) -> float:
    weight, importance, scheme = problem.weight, problem.moments.variances, Precision.of(f"w{width}a8").weight_scheme
    limit = problem.layer.weight_quantizer.pair_limit
    scales, zero_points = fit_scales(
        weight, scheme, limit if limit and limit.binds(scheme.format) else None, importance
    )
    return float(
        scheme.format.snap_(weight / scales, zero_points).mul_(scales).sub_(weight).square_().mul_(importance).sum()
    )


def _upgrades(layers: dict[str, _Layer], most_bits: float = float("inf")) -> Iterator[Widths]:
    """From the narrowest widths on, take the step that removes the most noise per bit and still fits."""
    chosen = {name: min(layer.noises) for name, layer in layers.items()}
    while True:
        yield dict(chosen)
        free = most_bits - sum(chosen[name] * layer.weights for name, layer in layers.items())
        steps = [
            ((layer.noises[chosen[name]] - noise) / cost, name, width)
            for name, layer in layers.items()
            for width, noise in layer.noises.items()
            if 0 < (cost := (width - chosen[name]) * layer.weights) <= free
        ]
        if not steps:
            return
        _, name, chosen[name] = max(steps)


def _within_error(layers: dict[str, _Layer], allowed: float, noise_of: Callable[[Widths], float]) -> Widths:
    """Quantize for real at the predicted size, and correct the prediction by what comes out."""
    chain = list(_upgrades(layers))
    predicted = [sum(layers[name].noises[width] for name, width in chosen.items()) for chosen in chain]
    failed, passed, factor = -1, len(chain), 1.0
    for _ in range(_MOST_TRIALS):
        index = next((i for i in range(failed + 1, passed) if predicted[i] * factor <= allowed), (failed + passed) // 2)
        if failed < index < passed:
            noise = noise_of(chain[index])
            failed, passed = (failed, index) if noise <= allowed else (index, passed)
            factor = 1.1 * noise / (predicted[index] or noise or 1)
    if passed == len(chain) and not (noise := noise_of(chain[-1])) <= allowed:
        raise ConfigError(f"no choice meets the error budget: the widest gives {Noise(1, noise).decibels:.1f} dB")
    return chain[min(passed, len(chain) - 1)]
