"""Runs a student beside its teacher, and measures each layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxquant.accuracy import histograms
from fxquant.accuracy.blame import layers_at, noise_shares
from fxquant.accuracy.coverage import float_work, left_float, quantized_share, sizes
from fxquant.accuracy.file_judge import verdict_of
from fxquant.accuracy.judge import judge
from fxquant.accuracy.result import LayerRow, Report
from fxquant.accuracy.scoring import Scores
from fxquant.accuracy.stored import stored_quantizers
from fxquant.accuracy.tally import Metric
from fxquant.algorithms.histogram import in_memory_order
from fxquant.distillation.blocks import is_model_layer
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.comparing import Noise
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.trees import tensors_in
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.placement import quantizers_of
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache
from fxquant.running.float_runs import calls_by_graph
from fxquant.running.paired import PairedRun, Teacher, seeded
from fxquant.running.progress import progress
from fxquant.running.reading import GraphBatches
from fxquant.running.ties import tied_nodes

_SHAPES_SHOWN = 4  # The shapes of more inputs would make the report's heading too long.
_FLOAT_BYTES = 4  # A bias is stored in 32 bits.


@dataclass
class _Seen:
    """The values that reached an activation quantizer."""

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    clipped: int = 0
    bins: Tensor = field(default_factory=lambda: torch.zeros(histograms.BINS, device="cpu"))

    def add(self, x: Tensor, quantizer: ActivationQuantizer) -> None:
        if not x.numel() or (quantizer.scheme.dynamic and not quantizer.enabled):
            return
        codes = histograms.codes_of(x, quantizer)
        low, high = torch.aminmax(in_memory_order(x))
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        self.count += x.numel()
        self.clipped += _count_outside(codes, quantizer.grid.lowest - 0.5, quantizer.grid.highest + 0.5)
        self.bins += histograms.count_bins(codes, quantizer.grid)


def _count_outside(codes: Tensor, lowest: float, highest: float) -> int:
    low, high = torch.aminmax(in_memory_order(codes))
    if lowest <= low and high <= highest:  # Comparing every value takes several times as long.
        return 0
    return int(((codes < lowest) | (codes > highest)).count_nonzero())


@dataclass
class _Measures:
    """The noise at each layer's output, and what each activation quantizer has seen."""

    noises: dict[nn.Module, Noise] = field(default_factory=lambda: defaultdict(Noise))
    seen: dict[nn.Module | None, _Seen] = field(default_factory=lambda: defaultdict(_Seen))


@torch.no_grad()
def measure(
    student: Captured, teacher: Teacher, data: Batches, metrics: Mapping[str, Metric], model_name: str, data_name: str
) -> Report:
    judgement = judge(student, data, teacher.model, metrics)
    outputs, decisions = judgement
    verdict = verdict_of(judgement)
    measures = _Measures()
    run = PairedRun(student, teacher)
    with closing(Cache()) as cache, run.restoring_state():
        for path, _, calls in calls_by_graph(teacher, data, cache):
            _compare(run.of_graph(path), calls, measures)

    found = all_ops(student)
    snr_db = Noise(sum(row.signal for row in outputs), sum(row.noise for row in outputs)).decibels
    shares = Counter(noise_shares(student, data))
    for name, layers in layers_at(student).items():
        shares.update(dict.fromkeys((op.name for op in layers), shares[name]))
    layers_once = {op.module: op for op in found if is_model_layer(op)}.values()
    untied = _untied_layers(teacher.graph)
    rows = [_row(op, measures, min(shares[op.name], 1), snr_db, op.name not in untied) for op in layers_once]
    float_layers, share_in_float = float_work(student)
    return Report(
        rows,
        left_float(student, found),
        snr_db,
        quantized_share(student),
        outputs,
        *sizes(student, sum(row.size_bytes for row in rows)),
        repairs=list(info_of(student).repairs),
        model=model_name,
        settings=_settings(student, rows),
        data=_described(data.read_for(student), data_name),
        decisions=decisions,
        float_layers=float_layers,
        float_work=share_in_float,
        histograms=_histograms(found, measures),
        scores=Scores.of(student),
        verdict=verdict.grade,
        reason=verdict.reason,
    )


def _untied_layers(student: Captured) -> set[str]:
    names: set[str] = set()
    for prefix, graph in regions(student):
        tied = tied_nodes(graph)
        if tied is not None:
            names.update(op.name for op in ops(graph, prefix) if op.node not in tied)
    return names


def _histograms(found: list[Op], measures: _Measures) -> list[histograms.Histogram]:
    """One for each quantizer that is on. An activation is named after the op that gives it."""
    made = []
    first_calls: dict[nn.Module | None, Op] = {}
    for op in found:
        first_calls.setdefault(op.module, op)
    for module, op in first_calls.items():
        made += histograms.of_weights(op.name, module)
        if isinstance(module, ActivationQuantizer) and module.enabled and measures.seen[module].count:
            seen = measures.seen[module]
            name = (op.source or op).name
            made.append(histograms.of_activation(name, str(module.scheme), seen.bins, seen.clipped / seen.count))
    return made


def _settings(student: Captured, rows: list[LayerRow]) -> str:
    parts = []
    if rows:
        counts = Counter(row.precision for row in rows).most_common()
        parts.append("layers at " + ", ".join(f"{precision} ({count})" for precision, count in counts))
    stored = [name for name, own in stored_quantizers(student).items() if any(each.enabled for each in own)]
    if stored:
        noun = "embedding or recurrent layer" if len(stored) == 1 else "embeddings or recurrent layers"
        parts.append(f"{len(stored)} {noun} in 8 bits")
    text = ", ".join(parts)
    if target := info_of(student).target:
        text += f", for the target '{target.name}'"
    return text


def _described(batches: GraphBatches, name: str) -> str:
    calls, axes = batches.calls, batches.axes
    inputs = tensors_in(calls[0])[:_SHAPES_SHOWN] if len(calls) else []
    if axes:
        count = f"{sum(call.batch_size(axes) for call in calls)} samples"
        shapes = [list(x.shape[1:]) for x in inputs]
    else:
        count = f"{len(calls)} batches"
        shapes = [list(x.shape) for x in inputs]
    distinct = dict.fromkeys(map(str, shapes))  # A text's token ids and its mask have one shape.
    text = f"{count} with inputs of shape {' and '.join(distinct)}"
    return f"{text}: {name}" if name else text


def _row(op: Op, measures: _Measures, share: float, snr_db: float, is_tied: bool) -> LayerRow:
    """`share` is the layer's share of the noise in the outputs, whose ratio is `snr_db`."""
    layer = op.module
    quantizer = quantizers_of(op)[0]
    seen = measures.seen[quantizer]
    weights = layer.weight.numel()
    bias_and_scale_bytes = _FLOAT_BYTES * layer.geometry.out_channels + layer.weight_quantizer.scale_bytes
    return LayerRow(
        name=op.name,
        group=op.node.meta.get("group", op.kind),
        precision=str(layer.precision),
        weights=weights,
        snr_db=measures.noises[layer].decibels,
        alone_db=snr_db + Noise(1, share).decibels,
        gain_db=Noise(1, 1 - share).decibels,
        size_bytes=math.ceil(weights * layer.precision.weights.bits / 8) + bias_and_scale_bytes,
        clipped=seen.clipped / max(1, seen.count),
        input_range=quantizer.ends() if quantizer and not quantizer.scheme.dynamic else (0.0, 0.0),
        input_seen=(seen.low, seen.high),
        is_tied=is_tied,
    )


def _compare(run: PairedRun, calls: Iterable[Call], measures: _Measures) -> None:
    """Step both graphs together, so that no more than the live activations are held."""
    student, teacher = run.student.model, run.teacher.model
    student_evaluator, teacher_evaluator = run.student.evaluator(), run.teacher.evaluator()
    found = ops(student)
    segments = [analysis.Segment([op.node]) for op in found]
    for batch, call in enumerate(progress(calls, "comparing")):
        actual = analysis.bind(student, call.copy())
        expected = analysis.bind(student, call.copy())
        for op, segment in zip(found, segments, strict=True):
            if isinstance(op.module, ActivationQuantizer):
                args, _ = analysis.arguments(student, op.node, actual)
                measures.seen[op.module].add(args[0], op.module)
            actual = segment.run(student, actual, evaluate=seeded(student_evaluator, batch))
            expected = segment.run(teacher, expected, evaluate=seeded(teacher_evaluator, batch))
            if isinstance(op.module, QuantLayer) and op.node.name in actual:
                measures.noises[op.module].add(expected[op.node.name], actual[op.node.name])
