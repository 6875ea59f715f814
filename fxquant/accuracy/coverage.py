"""How much of a student is quantized, what it leaves in float, and why."""

import glob
import math
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn

from fxquant.accuracy.stored import STORED
from fxquant.distillation.blocks import is_own_layer
from fxquant.formats import Precision
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import Captured, fetch, join, opaque_modules, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, lies_under, ops
from fxquant.internals.torch import is_scripted
from fxquant.nn import (
    ActivationQuantizer,
    BlockRotation,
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

_FLOAT_BYTES = 4
_FEWEST_NAMED_WEIGHTS = 1024  # A smaller matrix costs too little to be worth a row of the report.


def quantized_share(student: Captured) -> float:
    """The share of the model's weights that is stored as integers."""
    quantized = _quantized_weights(student)
    counts = {x: x.numel() for x in _all_weights(student)} | _weights_read_by_constant_lookups(student)
    in_float = sum(count for x, count in counts.items() if x not in quantized)
    return _count(quantized) / max(1, _count(quantized) + in_float)


def _weights_read_by_constant_lookups(student: Captured) -> dict[Tensor, int]:
    """At a fixed length a model reads a few rows of its position embedding, and a file holds only those rows."""
    read: dict[Tensor, int] = defaultdict(int)
    for op in all_ops(student):
        is_constant_lookup = op.spelling is nn.Embedding and op.shape is not None and op.is_constant
        for x in _parameters_read_by(op):
            count = math.prod(op.shape or ()) if is_constant_lookup else x.numel()
            read[x] = min(x.numel(), read[x] + count)
    return {x: count for x, count in read.items() if count < x.numel()}


def _parameters_read_by(op: Op) -> list[Tensor]:
    if op.module is not None:
        return list(op.module.parameters())
    stored = fetch(op.graph, str(op.node.target)) if op.node.op == "get_attr" else None
    return [stored] if isinstance(stored, nn.Parameter) else []


def float_work(student: Captured) -> tuple[list[str], float]:
    """The layers that compute in float, and their share of all layers' multiply-adds on the example."""
    layers = [op for op in all_ops(student) if op.module is not None and (op.is_layer or is_own_layer(op))]
    work = {op: math.prod(op.shape or ()) * op.module.weight[0].numel() for op in layers}
    in_float = [op for op in layers if _computes_in_float(op, target_of(student))]
    share = sum(work[op] for op in in_float) / max(1, sum(work.values()))
    return list(dict.fromkeys(op.name for op in in_float)), share


def sizes(student: Captured, layer_bytes: int) -> tuple[int, int]:
    """The bytes of all the model's parameters as they are stored, and in float32.

    `layer_bytes` is what the quantized convs and Linears take.
    """
    quantized_bytes = layer_bytes
    replaced: set[Tensor] = set()
    for module in student.modules():
        if isinstance(module, QuantLayer) and module.weight_quantizer.enabled:
            replaced.update(module.parameters())
        elif isinstance(module, QuantEmbedding) and module.weight_quantizer.enabled:
            replaced.add(module.weight)
            quantized_bytes += _embedding_bytes(module)
        elif isinstance(module, QuantRecurrent):
            quantized_bytes += _recurrent_bytes(module)
    for op in all_ops(student):
        if isinstance(op.module, BlockRotation):
            quantized_bytes += _FLOAT_BYTES * (op.module.offsets.numel() + op.module.factors.numel())
        if op.module is not None and not _is_quantized(op):  # A weight that a float op shares is stored in float too.
            replaced.difference_update(op.module.parameters(recurse=False))
    parameters = set(student.parameters()) - _added_parameters(student)
    return quantized_bytes + _FLOAT_BYTES * _count(parameters - replaced), _FLOAT_BYTES * _count(parameters)


def left_float(student: Captured, found: list[Op]) -> list[tuple[str, str]]:
    """The name of each thing that stays float, and the reason. `found` holds all the student's ops."""
    opaque = opaque_modules(student)
    rows = [(path or "(the model)", f"runs its own Python, because {reason}") for path, reason in opaque.items()]
    for name in _modules_outside_graphs(student):
        if name not in opaque:
            rows.append((name, "it is not a layer that an opaque module was seen to call"))
    rows += refusals(student)
    explained = {name for name, _ in rows} | opaque.keys()
    rows += _float_op_rows(student, [op for op in found if op.name not in explained])
    rows += _unread_weight_rows(student, [name for name, _ in rows if name not in opaque])
    return list(dict.fromkeys(rows))


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(x.numel() for x in tensors)


def _is_quantized(op: Op) -> bool:
    return isinstance(op.module, (QuantLayer, *STORED)) and any(each.enabled for each in quantizers_in(op.module))


def _added_parameters(student: Captured) -> set[Tensor]:
    """The parameters that fxquant brought, and that the model did not have."""
    added = (module for module in student.modules() if isinstance(module, (Quantizer, ChannelGain)))
    return {x for module in added for x in module.parameters()}


def _quantized_weights(student: Captured) -> set[Tensor]:
    weights = set()
    for module in student.modules():
        if isinstance(module, QuantLayer) and not module.is_from_model:
            continue
        if isinstance(module, (QuantLayer, QuantEmbedding)) and module.weight_quantizer.enabled:
            weights.add(module.weight)
    return weights


def _all_weights(student: Captured) -> dict[Tensor, str]:
    """Each matrix, filter bank, embedding and stack of experts, with its name. A layer may hold its own as a buffer."""
    weights: dict[Tensor, str] = {x: name for name, x in student.named_parameters() if x.squeeze().dim() > 1}
    for name, module in student.named_modules():
        if isinstance(module, WEIGHTED):
            weights[module.weight] = f"{name}.weight"
    added = _added_parameters(student)
    return {x: name for x, name in weights.items() if x not in added}


def _computes_in_float(layer: Op, target: Target) -> bool:
    if not isinstance(layer.module, QuantLayer) or not layer.module.weight_quantizer.enabled:
        return True
    return runs_in_float(layer.module.precision, target)


def runs_in_float(precision: Precision, target: Target) -> bool:
    """A float input makes a float product. So do 16 bits on either side, on a target that has float ops."""
    if precision.activations is None:
        return not precision.weight_scheme.group_size  # Weights in groups have a kernel that rounds its own input.
    return max(precision.activations.bits, precision.weights.bits) > 8 and target.allows_float


def _embedding_bytes(embedding: QuantEmbedding) -> int:
    """A byte for each code, and a scale for each row. A tied embedding reads the codes of the head."""
    if isinstance(embedding, TiedEmbedding):
        return 0
    scale_bytes = 1 if embedding.weight_quantizer.has_byte_scales else _FLOAT_BYTES
    return embedding.weight.numel() + scale_bytes * len(embedding.weight)


def _recurrent_bytes(recurrent: QuantRecurrent) -> int:
    matrices = [layer.weight for layer in recurrent.layers.values() if layer.weight_quantizer.enabled]
    return sum(x.numel() + _FLOAT_BYTES * len(x) for x in matrices)


def _modules_outside_graphs(student: Captured) -> list[str]:
    """The modules with weights that only an opaque module's own Python could call."""
    stored = {inner for module in student.modules() if isinstance(module, STORED) for inner in module.modules()}
    return [
        join(path, name)
        for path, name, module in outside_graphs(student)
        if name and module not in stored and list(module.parameters(recurse=False))
    ]


def _float_op_rows(student: Captured, found: list[Op]) -> list[tuple[str, str]]:
    """A row for each float module with weights, and one row for all other float ops of one kind."""
    in_float = {op.node for _, graph in regions(student) for op in float_ops(ops(graph))}
    rows = []
    by_kind: dict[str, list[str]] = defaultdict(list)
    for op in found:
        if _is_quantized(op) or op.node.meta.get(RUNS_ON_INTEGERS):
            continue
        if reason := _why_module_is_float(op.module):
            rows.append((op.name, reason))
        elif op.node in in_float and _makes_new_tensor(op):
            by_kind[op.kind].append(op.name)
    for kind, (first, *others) in by_kind.items():
        label = f"{first} and {len(others)} more" if others else first
        rows.append((label, f"the target runs {kind} in float here"))
    return rows


def _why_module_is_float(module: nn.Module | None) -> str | None:
    if module is None or isinstance(module, ActivationQuantizer):
        return None
    if isinstance(module, STORED):
        return "in 8 bits it ruined the outputs"
    if isinstance(module, QuantLayer):
        return "the data never reached it"
    if is_scripted(module):
        return "it is TorchScript already, and is kept as it is"
    if list(module.parameters()):
        return f"{type(module).__name__} has no quantized form"
    return None


def _makes_new_tensor(op: Op) -> bool:
    """A view costs nothing, in float or not. An op that never ran on the example is taken to be no view."""
    return "bases" not in op.node.meta or op.node.name in op.bases


def _unread_weight_rows(student: Captured, explained: list[str]) -> list[tuple[str, str]]:
    """A row for each large float matrix that lies below none of the `explained` names."""
    quantized = _quantized_weights(student)
    rows = []
    for x, name in _all_weights(student).items():
        if x in quantized or x.numel() < _FEWEST_NAMED_WEIGHTS:
            continue
        if not any(lies_under(name, glob.escape(path)) for path in explained):
            rows.append((name, f"no conv, Linear or embedding reads these {x.numel():,} weights"))
    return rows
