"""What a student leaves in float, and why."""

import math
from collections import defaultdict

import torch
from torch import fx, nn

from fxquant.accuracy.stored import STORED
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import Captured, join, opaque_modules, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.nn import (
    ActivationQuantizer,
    ChannelGain,
    QuantEmbedding,
    Quantizer,
    QuantLayer,
    QuantRecurrent,
    TiedEmbedding,
)
from fxquant.nn.quantizers import quantizers_in
from fxquant.patterns import refusals
from fxquant.placement import float_ops
from fxquant.placement.grids import RUNS_ON_INTEGERS


def _is_quantized(op: Op) -> bool:
    return isinstance(op.module, (QuantLayer, *STORED)) and any(each.enabled for each in quantizers_in(op.module))


def _outside_graphs(student: Captured) -> dict[str, nn.Module]:
    """Modules with weights that only an opaque module's own Python could call."""
    stored = {inner for module in student.modules() if isinstance(module, STORED) for inner in module.modules()}
    return {
        join(path, name): module
        for path, name, module in outside_graphs(student)
        if name and module not in stored and list(module.parameters(recurse=False))
    }


def float_weights(student: Captured, found: list[Op]) -> int:
    modules = {op.module for op in found if (op.is_layer or op.kind == "quant_layer") and not _is_quantized(op)}
    modules |= {module for module in _outside_graphs(student).values() if isinstance(module, WEIGHTED)}
    functional = {op.option("weight", 1) for op in found if op.is_layer and op.module is None}
    stored = sum(module.weight.numel() for module in modules if module is not None)
    return stored + sum(math.prod(node.meta.get("shape") or ()) for node in functional if isinstance(node, fx.Node))


def sizes(student: Captured, quantized_bytes: int) -> tuple[int, int]:
    """The bytes of all the model's parameters, with its quantized layers as they are stored, and in float32."""
    layers = [each for each in student.modules() if isinstance(each, QuantLayer)]
    own = {x for each in student.modules() if isinstance(each, (Quantizer, ChannelGain)) for x in each.parameters()}
    stored: set[torch.Tensor] = {x for layer in layers if layer.weight_quantizer.enabled for x in layer.parameters()}
    tables = [each for each in student.modules() if isinstance(each, QuantEmbedding) and each.weight_quantizer.enabled]
    stored |= {table.weight for table in tables}
    for table in (table for table in tables if not isinstance(table, TiedEmbedding)):
        quantized_bytes += table.weight.numel() + len(table.weight) * (
            1 if table.weight_quantizer.has_byte_scales else 4
        )
    cells = [each for each in student.modules() if isinstance(each, QuantRecurrent)]
    matrices = [layer.weight for cell in cells for layer in cell.layers.values() if layer.weight_quantizer.enabled]
    quantized_bytes += sum(x.numel() + 4 * len(x) for x in matrices)
    others = (op.module for op in all_ops(student) if op.module is not None and not _is_quantized(op))
    tied = {x for module in others for x in module.parameters(recurse=False)}
    parameters = set(student.parameters()) - own
    return quantized_bytes + 4 * sum(x.numel() for x in parameters - (stored - tied)), 4 * sum(
        x.numel() for x in parameters
    )


def left_float(student: Captured, found: list[Op]) -> list[tuple[str, str]]:
    opaque = opaque_modules(student)
    rows = [(path or "(the model)", f"runs its own Python, because {reason}") for path, reason in opaque.items()]
    rows += [
        (name, "it is not a layer that an opaque module was seen to call")
        for name in _outside_graphs(student)
        if name not in opaque
    ]
    rows += refusals(student)
    explained = {name for name, _ in rows} | opaque.keys()
    in_float = {op.node for _, graph in regions(student) for op in float_ops(ops(graph))}
    by_kind: dict[str, list[str]] = defaultdict(list)
    for op in found:
        if op.name in explained or _is_quantized(op) or op.node.meta.get(RUNS_ON_INTEGERS):
            continue
        if isinstance(op.module, STORED):
            rows.append((op.name, "in 8 bits it ruined the outputs"))
        elif isinstance(op.module, QuantLayer):
            rows.append((op.name, "the data never reached it"))
        elif isinstance(op.module, torch.jit.ScriptModule):
            rows.append((op.name, "it is TorchScript already, and is kept as it is"))
        elif op.module is not None and not isinstance(op.module, ActivationQuantizer) and list(op.module.parameters()):
            rows.append((op.name, f"{type(op.module).__name__} has no quantized form"))
        elif op.node in in_float and not op.node.meta.get("bases", {op.node.name}).isdisjoint({op.node.name}):
            by_kind[op.kind].append(op.name)
    for kind, names in by_kind.items():
        label = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        rows.append((label, f"the target runs {kind} in float here"))
    return list(dict.fromkeys(rows))
