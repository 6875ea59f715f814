"""What was quantized and how well, and what was left in float and why."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import fx, nn

from fxquant.distillation import Batches
from fxquant.distillation.cache import Cache
from fxquant.distillation.streams import calls_by_graph, progress, stateless
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch, join, opaque_modules, regions
from fxquant.graph.ops import Op, ops
from fxquant.graph.state import clone, isolated
from fxquant.graph.trees import Noise
from fxquant.nn import ActivationQuantizer, QuantLayer
from fxquant.nn.grids import keeps_grid
from fxquant.patterns import Rule, refusals
from fxquant.workflow import teacher_of


@dataclass(frozen=True)
class LayerRow:
    name: str
    group: str
    precision: str
    weights: int
    snr_db: float
    """Signal to noise of the layer's output against the teacher's, with the error of all earlier layers in it."""


@dataclass(frozen=True)
class Report:
    layers: list[LayerRow]
    left_float: list[tuple[str, str]]
    """Names and reasons."""
    output_snr_db: float
    quantized_share: float
    """Of the weights in conv and Linear layers that the model runs."""

    def __str__(self) -> str:
        rows = [(row.name, row.group, row.precision, f"{row.weights:,}", f"{row.snr_db:.1f}") for row in self.layers]
        headers = ("layer", "group", "precision", "weights", "SNR against the teacher (dB)")
        parts = [
            tabulate(rows, headers, disable_numparse=True, colalign=("left",) * 3 + ("right",) * 2 if rows else None)
        ]
        if self.left_float:
            parts.append(tabulate(self.left_float, ("left float", "reason"), disable_numparse=True))
        parts.append(
            f"{self.quantized_share:.1%} of conv and Linear weights quantized; output SNR {self.output_snr_db:.1f} dB"
        )
        return "\n\n".join(parts)

    __repr__ = __str__


def report(model: nn.Module, student: fx.GraphModule, data: Any, *, rules: Iterable[Rule] = ()) -> Report:
    """Compare `student` with `model` on `data`, layer by layer. `rules` are as for `distill`."""
    batches = Batches.of(data)
    with isolated(seed=0), torch.no_grad(), closing(Cache()) as cache:
        teacher = teacher_of(model, student, rules)
        ours: Captured = clone(student).eval()  # type: ignore[assignment]
        noises: dict[nn.Module, Noise] = defaultdict(Noise)
        output = Noise()
        paths = {graph: prefix for prefix, graph in regions(teacher)}
        for graph, calls in calls_by_graph(teacher, batches, cache).items():
            for call in progress(calls, "comparing"):
                results = _compare(fetch(ours, paths[graph]), graph, call, noises)
                if graph is teacher:
                    output.add(*results)
        for call in batches.calls(teacher) if teacher.is_opaque else ():
            with stateless(teacher), stateless(ours):
                output.add(call.on(teacher), call.on(ours))
    found = [op for prefix, graph in regions(ours) for op in ops(graph, prefix)]
    layers = {op.module: op for op in found if _is_quantized(op) and not op.module.is_helper}
    rows = [
        LayerRow(
            op.name,
            op.node.meta.get("group", op.kind),
            str(layer.precision),
            layer.weight.numel(),
            noises[layer].decibels,
        )
        for layer, op in layers.items()
    ]
    quantized = sum(row.weights for row in rows)
    return Report(
        rows, _left_float(ours, found), output.decibels, quantized / max(1, quantized + _float_weights(ours, found))
    )


def _is_quantized(op: Op) -> bool:
    return isinstance(op.module, QuantLayer) and op.module.weight_quantizer.enabled


def _compare(student: Captured, teacher: Captured, call: Call, noises: dict[nn.Module, Noise]) -> tuple[Any, Any]:
    """Step both graphs together, so that no more than the live activations are held."""
    ours, theirs = (analysis.bind(student, call.copy()) for _ in range(2))
    for op in ops(student):
        step = analysis.Segment([op.node])
        ours, theirs = step.run(student, ours), step.run(teacher, theirs)
        if isinstance(op.module, QuantLayer) and op.node.name in ours:
            noises[op.module].add(theirs[op.node.name], ours[op.node.name])
    name = student.graph.output_node().name
    return theirs[name], ours[name]


def _outside_graphs(student: Captured) -> dict[str, nn.Module]:
    """Modules with weights that only an opaque module's own Python could call."""
    in_graphs = {inner for _, graph in regions(student) if graph is not student for inner in graph.modules()}
    return {
        join(path, name): module
        for path in opaque_modules(student)
        for name, module in fetch(student, path).named_modules()
        if name and module not in in_graphs and list(module.parameters(recurse=False))
    }


def _float_weights(student: Captured, found: list[Op]) -> int:
    modules = {op.module for op in found if op.kind in ("conv", "linear", "quant_layer") and not _is_quantized(op)}
    modules |= {
        module
        for module in _outside_graphs(student).values()
        if isinstance(module, (nn.Linear, nn.modules.conv._ConvNd))
    }
    functional = {op.option("weight", 1) for op in found if op.kind in ("conv", "linear") and op.module is None}
    stored = sum(module.weight.numel() for module in modules if module is not None)
    return stored + sum(math.prod(node.meta.get("shape") or ()) for node in functional if isinstance(node, fx.Node))


def _left_float(student: Captured, found: list[Op]) -> list[tuple[str, str]]:
    opaque = opaque_modules(student)
    rows = [(path or "(the model)", f"runs its own Python, because {reason}") for path, reason in opaque.items()]
    rows += [
        (name, "it is not a layer that an opaque module was seen to call")
        for name in _outside_graphs(student)
        if name not in opaque
    ]
    rows += refusals(student)
    explained = {name for name, _ in rows}
    integer = _integer_nodes(found)
    by_kind: dict[str, list[str]] = defaultdict(list)
    for op in found:
        if (
            op.name in explained
            or op.name in opaque
            or op.node in integer
            or not (op.is_float or op.module)
            or not op.spelling
        ):
            continue
        if isinstance(op.module, QuantLayer):
            rows.append((op.name, "the data never reached it"))
        elif op.module is not None and not isinstance(op.module, ActivationQuantizer) and list(op.module.parameters()):
            rows.append((op.name, f"{type(op.module).__name__} has no quantized form"))
        elif op.is_float and not op.node.meta.get("bases", {op.node.name}).isdisjoint({op.node.name}):
            by_kind[op.kind].append(op.name)
    for kind, names in by_kind.items():
        label = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        rows.append((label, f"the target runs {kind} in float here"))
    return list(dict.fromkeys(rows))


def _integer_nodes(found: list[Op]) -> set[fx.Node]:
    """Quantizers, layers, and the ops that run on integers between them."""
    integer: set[fx.Node] = set()
    on_grid: set[fx.Node] = set()
    for op in found:
        is_fed = bool(op.operands) and all(isinstance(source, fx.Node) and source in on_grid for source in op.operands)
        is_fused_clip = op.bounds and op.operands[0] in integer and op.operands[0] not in on_grid
        if op.kind == "quantize" or (is_fed and keeps_grid(op)):
            on_grid.add(op.node)
        if op.node in on_grid or _is_quantized(op) or is_fused_clip or op.node.meta.get("runs_on_integers"):
            integer.add(op.node)
    return integer
