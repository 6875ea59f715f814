"""What a student leaves in float, and why."""

import math
from collections import defaultdict
from glob import escape

import torch
from torch import nn

from fxquant.accuracy.stored import STORED
from fxquant.distillation.blocks import is_own_layer
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import Captured, join, opaque_modules, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, lies_under, ops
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
from fxquant.targets import Target, target_of

_WORTH_NAMING = 1024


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


def _quantized_weights(student: Captured) -> set[torch.Tensor]:
    layers = (each for each in student.modules() if isinstance(each, (QuantLayer, QuantEmbedding)))
    return {each.weight for each in layers if each.weight_quantizer.enabled and not getattr(each, "is_helper", False)}


def _all_weights(student: Captured) -> dict[torch.Tensor, str]:
    """Each matrix, filter bank, embedding and stack of experts, with its name. A layer may hold one as a buffer."""
    added = (each for each in student.modules() if isinstance(each, Quantizer) or getattr(each, "is_helper", False))
    ours = {x for module in added for x in module.parameters()}
    found = {x: name for name, x in student.named_parameters() if x.squeeze().dim() > 1 and x not in ours}
    layers = ((name, each) for name, each in student.named_modules() if isinstance(each, WEIGHTED))
    return found | {layer.weight: f"{name}.weight" for name, layer in layers if layer.weight not in ours}


def quantized_share(student: Captured) -> float:
    quantized = _quantized_weights(student)
    return sum(x.numel() for x in quantized) / max(1, sum(x.numel() for x in quantized | _all_weights(student).keys()))


def _computes_in_float(layer: Op, target: Target) -> bool:
    """A float input makes a float product. So do 16 bits on either side, on a target that has float ops."""
    if not isinstance(layer.module, QuantLayer) or not layer.module.weight_quantizer.enabled:
        return True
    precision = layer.module.precision
    if precision.activations is None:
        return not precision.weight_scheme.group_size  # Groups have a kernel that rounds its own input.
    return max(precision.activations.bits, precision.weights.bits) > 8 and target.allows_float


def float_work(student: Captured) -> tuple[list[str], float]:
    """The layers that compute in float, and their share of all layers' multiply-adds on the example."""
    layers = [op for op in all_ops(student) if op.module is not None and (op.is_layer or is_own_layer(op))]
    work = {op: math.prod(op.shape or ()) * op.module.weight[0].numel() for op in layers}
    in_float = [op for op in layers if _computes_in_float(op, target_of(student))]
    share = sum(work[op] for op in in_float) / max(1, sum(work.values()))
    return list(dict.fromkeys(op.name for op in in_float)), share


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
    quantized, named = _quantized_weights(student), [name for name, _ in rows if name not in opaque]
    for x, name in _all_weights(student).items():
        if (
            x not in quantized
            and x.numel() >= _WORTH_NAMING
            and not any(lies_under(name, escape(each)) for each in named)
        ):
            rows.append((name, f"no conv, Linear or embedding reads these {x.numel():,} weights"))
    return list(dict.fromkeys(rows))
