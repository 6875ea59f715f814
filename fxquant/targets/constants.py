"""Rules that let a file hold whatever depends on sizes alone as a constant."""

from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.dataflow import overwritten_nodes
from fxquant.graph.fixed import is_fixed, is_repeatable, value_on_example
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.patterns import Replace, op, rule
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import ARITHMETIC, arguments_of, is_number, shape_of, varying

_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_FACTORIES = (*(f"{name}_like" for name in _FILLS), *(f"new_{name}" for name in _FILLS), "new_tensor")
_BY_SHAPE = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}


@decomposition(varying(*_FACTORIES))
def create_from_sizes(build: Builder) -> Any:
    """`zeros_like(x)` and `x.new_full(...)` seem to read `x`. Afterwards they plainly read only its sizes and type."""
    kind, like, kwargs = build.op.kind, build.x, build.read(build.op.node.kwargs)
    settings = {name: getattr(like, name) if kwargs.get(name) is None else kwargs[name] for name in ("dtype", "device")}
    if kind == "new_tensor":
        return build.create_proxy("call_function", torch.tensor, (build.read(build.op.node.args[1]),), settings)
    fill = _FILLS[kind.removeprefix("new_").removesuffix("_like")]
    if kind.endswith("_like"):
        size, given_fill = like.size(), build.read(arguments_of(build.op, "input", "fill_value")[1])
    else:
        size, given_fill = build.read(arguments_of(build.op, "input", "size", "fill_value")[1:])
        if fill is not None and _lists_sizes_one_by_one(build.op):
            size = build.read(build.op.node.args[1:])
    return build.create_proxy("call_function", torch.full, (size, given_fill if fill is None else fill), settings)


def _lists_sizes_one_by_one(found: Op) -> bool:
    """As in `x.new_zeros(2, n)`."""
    sizes = found.node.args[1:]
    if len(sizes) == 1 and isinstance(sizes[0], fx.Node):
        return is_number(value_on_example(found.at(sizes[0])))
    return bool(sizes) and not isinstance(sizes[0], (list, tuple))


def _has_other_tensor(found: Op) -> bool:
    return shape_of(arguments_of(found, "input", "other")[1]) is not None


@decomposition(varying(*kinds_with(Trait.IGNORES_VALUES_OF_OTHER), where=_has_other_tensor))
def read_only_sizes(build: Builder) -> Any:
    """Likewise for `x.type_as(other)` and `x.expand_as(other)`."""
    x, other = build.read(arguments_of(build.op, "input", "other"))
    if build.op.kind in _BY_SHAPE:
        return getattr(x, _BY_SHAPE[build.op.kind])(other.size())
    return x.to(device=other.device, dtype=other.dtype)


def _reads_no_input(found: Op) -> bool:
    """Whether the op is fixed by sizes, or would be if the layers before it were in float."""
    known = found.analysis("reads no input", dict)
    if not known:
        overwritten = overwritten_nodes(found.graph)
        for each in map(found.at, found.graph.graph.nodes):
            is_pure = is_repeatable(each) or isinstance(each.module, QuantLayer)
            may_be_fixed = is_pure and each.node not in overwritten and all(map(known.get, each.node.all_input_nodes))
            known[each.node] = may_be_fixed or is_fixed(each)
    return known[found.node]


@rule(op(QuantLayer).where(lambda found: "bases" in found.node.meta and _reads_no_input(found))("layer"))
def keep_constant_layer_in_float(layer: Op) -> Replace:
    """A file holds only the result of such a layer, as of the small network that makes Swin V2's position bias."""
    inner, norm = layer.module.layer, layer.module.norm
    return Replace(inner if norm is None else nn.Sequential(inner, norm))


def _mixes_types(found: Op) -> bool:
    tensors = [found.at(each) for each in found.main_operands if shape_of(each) is not None]
    is_plain = found.is_float and not found.node.kwargs and len(tensors) == 2
    return is_plain and any(each.is_float for each in tensors) and not all(each.is_float for each in tensors)


@decomposition(varying(*kinds_with(Trait.ARITHMETIC), where=_mixes_types))
def cast_operands(build: Builder) -> Any:
    """torch casts the integers in `y + torch.arange(n)` without being asked. Only a float tensor gets a quantizer."""
    operands = [build.op.at(each) for each in build.op.main_operands]
    like = build.read(next(each.node for each in operands if each.is_float))
    left, right = (
        build.read(each.node) if each.is_float else build.read(each.node).to(like.dtype) for each in operands
    )
    return ARITHMETIC[build.op.kind](left, right)
