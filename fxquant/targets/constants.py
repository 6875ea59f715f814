"""Rules that let a file hold whatever depends on sizes alone as a constant, and the guards that this needs."""

import operator
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph import nodes
from fxquant.graph.dataflow import overwritten_nodes, readers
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
_BOUNDED = ("sin", "cos", "tanh", "sigmoid", "softmax", "Embedding", "quant_embedding", "embedding")
"""The results of these ops do not grow with their inputs."""
_MAKES_VALUES_OF_NUMBERS = ("arange", "tensor", "as_tensor", "scalar_tensor", *kinds_with(Trait.ARITHMETIC))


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


def guard_growing_constants(found: list[Op]) -> None:
    """Make the graph raise at any size for which a quantized constant, such as a grid of anchors, has other values.

    Its range, and the ranges after it, would clip those values without a word.
    """
    behind: dict[fx.Node, list[fx.Node]] = {}  # For each fixed tensor, the sizes with which its values grow.
    guarded: set[fx.Node] = set()
    for each in found:
        if is_fixed(each):
            sizes = _sizes_behind(each, behind)
            behind[each.node] = sizes
            for node in list(behind) if each.writes_in_place else ():
                if not each.written_bases.isdisjoint(each.at(node).bases):
                    behind[node] = behind[node] + sizes
        elif each.kind == "quantize" and readers(each.node):
            for size in behind.get(each.node.all_input_nodes[0], ()):
                if size not in guarded:
                    _guard_size(each.at(size), each.at(each.node.all_input_nodes[0]))
                    guarded.add(size)


def _sizes_behind(found: Op, behind: dict[fx.Node, list[fx.Node]]) -> list[fx.Node]:
    holds_no_tensor = not found.bases and not found.writes_in_place
    if found.kind in _BOUNDED or found.dtype == torch.bool or holds_no_tensor:
        return []
    sources = found.node.all_input_nodes
    if found.kind in ("getitem", "gather", "index_select"):  # An index picks values, and is not among them.
        sources = sources[:1]
    sizes = [size for source in sources for size in behind.get(source, ())]
    if found.kind in _MAKES_VALUES_OF_NUMBERS:
        sizes += [source for source in sources if _is_size(found.at(source))]
    elif found.kind == "cumsum":
        sizes.append(found.node)
    elif found.kind in ("full", "linspace"):
        values = found.node.args[1:2] if found.kind == "full" else found.node.args[:2]
        sizes += [each for each in values if isinstance(each, fx.Node) and _is_size(found.at(each))]
    return list(dict.fromkeys(sizes))


def _is_size(found: Op) -> bool:
    return found.shape is None and not found.is_constant and is_number(value_on_example(found))


def _guard_size(size: Op, constant: Op) -> None:
    """`size` is a number, or a running sum, which grows with its own length."""
    graph, node, value = size.node.graph, size.node, value_on_example(size)
    message = (
        f"the values of `{constant.name}` grow with the size of the input, and the student has ranges only for the "
        "example's size; quantize the model with an example and data of this size"
    )
    with graph.inserting_before(size.node.next):
        if size.shape is not None:
            axis = arguments_of(size, "input", "dim")[1]
            node, value = graph.call_method("size", (node, axis)), size.shape[axis]
        holds = graph.call_function(operator.eq, (node, value))
        graph.call_function(nodes.guard, (holds, message)).meta["only_checks"] = False
