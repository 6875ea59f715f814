"""Runs a student beside its teacher, and measures each layer."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.distillation import Batches
from fxquant.distillation.blocks import is_model_layer
from fxquant.distillation.cache import Cache
from fxquant.distillation.evaluation import Evaluator, calls_by_graph, progress, stateless
from fxquant.distillation.sensitivity import noise_alone
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch, join
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.state import clone, isolated
from fxquant.graph.trees import Noise
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.patterns import Rule
from fxquant.placement import quantizers_of
from fxquant.reporting.coverage import float_weights, left_float
from fxquant.reporting.result import LayerRow, Report
from fxquant.workflow import teacher_of, working_student

_BATCHES_ALONE = 2


@dataclass
class _Seen:
    """The values that reached an activation quantizer."""

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    clipped: int = 0

    def add(self, x: Tensor, quantizer: ActivationQuantizer) -> None:
        if x.numel():
            scale, zero_point = quantizer.scale_and_zero_point()
            steps = x / scale + zero_point
            self.low, self.high = min(self.low, float(x.min())), max(self.high, float(x.max()))
            self.count += x.numel()
            self.clipped += int(
                ((steps < quantizer.grid.lowest - 0.5) | (steps > quantizer.grid.highest + 0.5)).count_nonzero()
            )


@dataclass
class _Measures:
    noises: dict[nn.Module, Noise] = field(default_factory=lambda: defaultdict(Noise))
    seen: dict[nn.Module | None, _Seen] = field(default_factory=lambda: defaultdict(_Seen))
    alone: dict[str, Noise] = field(default_factory=lambda: defaultdict(Noise))


def report(model: nn.Module, student: fx.GraphModule, data: Any, *, rules: Iterable[Rule] = ()) -> Report:
    """Compare `student` with `model` on `data`, layer by layer. `rules` are as for `distill`."""
    with Batches.opened(data, split=False) as batches, isolated(seed=0), torch.no_grad(), closing(Cache()) as cache:
        working = working_student(student, batches)
        teacher = teacher_of(model, working, rules)
        measures, output = _Measures(), Noise()
        for prefix, graph, calls in calls_by_graph(teacher, batches, cache):
            own = fetch(working, prefix)
            noise = _compare(own, graph, calls, measures)
            output = noise if graph is teacher else output
            alone = noise_alone(graph, islice(calls, _BATCHES_ALONE), partial(_rounded_to_nearest, own))
            measures.alone.update({join(prefix, path): noise for path, noise in alone.items()})
        for call in batches.calls(teacher) if teacher.is_opaque else ():
            with stateless(teacher), stateless(working):
                output.add(call.on(teacher), call.on(working))
    found = all_ops(working)
    rows = [_row(op, measures) for op in {op.module: op for op in found if is_model_layer(op)}.values()]
    quantized = sum(row.weights for row in rows)
    share = quantized / max(1, quantized + float_weights(working, found))
    return Report(rows, left_float(working, found), output.decibels, share)


def _row(op: Op, measures: _Measures) -> LayerRow:
    layer, quantizer = op.module, quantizers_of(op)[0]
    weights, seen = layer.weight.numel(), measures.seen[quantizer]
    return LayerRow(
        name=op.name,
        group=op.node.meta.get("group", op.kind),
        precision=str(layer.precision),
        weights=weights,
        snr_db=measures.noises[layer].decibels,
        alone_db=measures.alone[op.name].decibels,
        size_bytes=math.ceil(weights * layer.precision.weights.bits / 8)
        + 4 * (layer.geometry.out_channels + layer.weight_quantizer.wts_scales.numel()),
        clipped=seen.clipped / max(1, seen.count),
        input_range=quantizer.ends() if quantizer and not quantizer.scheme.dynamic else (0.0, 0.0),
        input_seen=(seen.low, seen.high),
    )


def _rounded_to_nearest(student: Captured, op: Op, x: Tensor) -> Tensor:
    """Without its corrections: they make up for the errors of other layers, and alone they would be errors too."""
    layer, quantizer = clone(fetch(student, op.path)), quantizers_of(op, student)[0]
    layer.weight_quantizer.corrections.zero_()
    layer.weight_quantizer.bias_corrections.zero_()
    return layer(quantizer(x) if quantizer else x, quantizer)


def _compare(student: Captured, teacher: Captured, calls: Iterable[Call], measures: _Measures) -> Noise:
    """Step both graphs together, so that no more than the live activations are held. Returns the outputs' noise."""
    found, output, evaluators = ops(student), Noise(), (Evaluator(), Evaluator())
    segments = [analysis.Segment([op.node]) for op in found]
    for call in progress(calls, "comparing"):
        actual, expected = (analysis.bind(student, call.copy()) for _ in range(2))
        for op, segment in zip(found, segments, strict=True):
            if isinstance(op.module, ActivationQuantizer) and not op.module.scheme.dynamic:
                measures.seen[op.module].add(analysis.arguments(student, op.node, actual)[0][0], op.module)
            actual = segment.run(student, actual, evaluate=evaluators[0])
            expected = segment.run(teacher, expected, evaluate=evaluators[1])
            if isinstance(op.module, QuantLayer) and op.node.name in actual:
                measures.noises[op.module].add(expected[op.node.name], actual[op.node.name])
        output.add(expected[found[-1].node.name], actual[found[-1].node.name])
    return output
