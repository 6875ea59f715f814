"""Runs a student beside its teacher, and measures each layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxquant.accuracy.blame import layers_at, noise_shares
from fxquant.accuracy.coverage import float_work, left_float, quantized_share, sizes
from fxquant.accuracy.judge import judge
from fxquant.accuracy.result import LayerRow, Report
from fxquant.accuracy.stored import stored_quantizers
from fxquant.accuracy.tally import Metric
from fxquant.accuracy.teacher import Teacher
from fxquant.distillation.blocks import is_model_layer
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.trees import Noise, tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.evaluator import Evaluator, calls_by_graph, progress, stateless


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


@torch.no_grad()
def measure(
    student: Captured, teacher: Teacher, data: Batches, metrics: Mapping[str, Metric], model_name: str, data_name: str
) -> Report:
    measures, found, (outputs, decisions) = _Measures(), all_ops(student), judge(student, data, teacher.model, metrics)
    with closing(Cache()) as cache, stateless(student), stateless(teacher.graph):
        for prefix, graph, calls in calls_by_graph(teacher.graph, data, cache):
            _compare(fetch(student, prefix), graph, calls, measures)
    snr_db = Noise(sum(row.signal for row in outputs), sum(row.noise for row in outputs)).decibels
    shares = Counter(noise_shares(student, data))
    for name, layers in layers_at(student).items():
        shares.update(dict.fromkeys((op.name for op in layers), shares[name]))
    layers_once = {op.module: op for op in found if is_model_layer(op)}.values()
    rows = [_row(op, measures, min(shares[op.name], 1), snr_db) for op in layers_once]
    target, (float_layers, share_in_float) = info_of(student).target, float_work(student)
    precisions = ", ".join(f"{name} ({count})" for name, count in Counter(row.precision for row in rows).most_common())
    stored = [name for name, own in stored_quantizers(student).items() if any(each.enabled for each in own)]
    parts = [f"layers at {precisions}"] * bool(rows) + [f"{len(stored)} tables or recurrent layers in 8 bits"] * bool(
        stored
    )
    return Report(
        rows,
        left_float(student, found),
        snr_db,
        quantized_share(student),
        outputs,
        *sizes(student, sum(row.size_bytes for row in rows)),
        repairs=list(info_of(student).repairs),
        model=model_name,
        settings=", ".join(parts) + (f", for the target '{target.name}'" if target else ""),
        data=_described(student, data, data_name),
        decisions=decisions,
        float_layers=float_layers,
        float_work=share_in_float,
    )


def _described(student: Captured, data: Batches, name: str) -> str:
    calls = data.calls(student)
    count = f"{sum(call.batch_size(data.axes) for call in calls)} samples" if data.axes else f"{len(calls)} batches"
    shapes = ", ".join(str(list(x.shape[bool(data.axes) :])) for x in tensors_in(calls[0])[:4]) if len(calls) else ""
    return f"{count} such as {shapes}" + (f": {name}" if name else "")


def _row(op: Op, measures: _Measures, share: float, snr_db: float) -> LayerRow:
    layer, quantizer = op.module, quantizers_of(op)[0]
    weights, seen = layer.weight.numel(), measures.seen[quantizer]
    others = layer.geometry.out_channels + layer.weight_quantizer.wts_scales.numel()
    return LayerRow(
        name=op.name,
        group=op.node.meta.get("group", op.kind),
        precision=str(layer.precision),
        weights=weights,
        snr_db=measures.noises[layer].decibels,
        alone_db=snr_db + Noise(1, share).decibels,
        gain_db=Noise(1, 1 - share).decibels,
        size_bytes=math.ceil(weights * layer.precision.weights.bits / 8) + 4 * others,
        clipped=seen.clipped / max(1, seen.count),
        input_range=quantizer.ends() if quantizer and not quantizer.scheme.dynamic else (0.0, 0.0),
        input_seen=(seen.low, seen.high),
    )


def _compare(student: Captured, teacher: Captured, calls: Iterable[Call], measures: _Measures) -> None:
    """Step both graphs together, so that no more than the live activations are held."""
    found, evaluators = ops(student), (Evaluator(), Evaluator(in_float=set(student.graph.nodes)))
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
