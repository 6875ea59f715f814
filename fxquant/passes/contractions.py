"""Decomposes a product of a learned weight and an activation into a Linear, or a grouped conv if they share an axis."""

import math
import operator
import string
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxquant.graph.dataflow import ancestors
from fxquant.graph.equations import einsum_labels
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, ops


class _Product(NamedTuple):
    """In einsum's terms, with a letter for every axis."""

    operands: tuple[Any, Any]
    labels: tuple[str, str]
    result: str
    bias: Any = None


class _Contraction(NamedTuple):
    """A `_Product` of an activation `x` and a weight. Each string holds the letters of some of their axes."""

    x: fx.Node
    weight: fx.Node
    x_axes: str
    kept_x_axes: str
    """`x_axes` without the axes along which `x` only broadcasts."""
    weight_sizes: dict[str, int]
    """The weight's axes, without those along which it only broadcasts."""
    rows: str
    """Axes of `x` alone."""
    columns: str
    """Axes of the weight alone."""
    summed: str
    groups: str
    """Axes of both sides that are not summed."""

    def size(self, axes: str) -> int:
        return math.prod(self.weight_sizes[axis] for axis in axes)


def decompose_contractions(graph: Captured) -> bool:
    """Replace each such product, and tell whether there was any."""
    candidates = [op for op in ops(graph) if op.is_float and not op.is_constant and _product_of(op)]
    has_changed = False
    for op in candidates:
        product = _product_of(op)  # An operand may be an earlier product, which has been replaced since.
        if product and (contraction := _contraction_of(op, product)):
            _replace(op, product, contraction)
            has_changed = True
    return has_changed


def _rank(node: Any) -> int:
    return len(node.meta.get("shape") or ()) if isinstance(node, fx.Node) else 0


def _of_einsum(equation: Any, *operands: Any) -> _Product | None:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if len(operands) != 2 or not isinstance(equation, str):
        return None
    (left, right), result = einsum_labels(equation, [_rank(x) for x in operands])
    return _Product(operands, (left, right), result)


def _of_matmul(left: Any, right: Any, bias: Any = None) -> _Product | None:
    if min(_rank(left), _rank(right)) < 2:
        return None
    product = _of_einsum("...mk,...kn->...mn", left, right)
    return product._replace(bias=bias) if product else None


def _of_tensordot(left: Any, right: Any, dims: Any = 2) -> _Product | None:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not isinstance(dims, (list, tuple)) or not all(isinstance(axes, (list, tuple, range)) for axes in dims):
        return None
    of_left = list(string.ascii_lowercase[: _rank(left)])
    of_right = list(string.ascii_uppercase[: _rank(right)])
    for left_axis, right_axis in zip(*dims, strict=True):
        of_right[right_axis] = of_left[left_axis]
    kept = (letter for letter in of_left + of_right if (letter in of_left) != (letter in of_right))
    return _Product((left, right), ("".join(of_left), "".join(of_right)), "".join(kept))


def _product_of(op: Op) -> _Product | None:
    args: tuple[Any, ...] = op.node.args
    if op.spelling is torch.tensordot:
        return _of_tensordot(*args, **{key: value for key, value in op.node.kwargs.items() if value is not None})
    if op.node.kwargs:
        return None
    if op.spelling is torch.einsum:
        return _of_einsum(*args)
    if op.spelling in (torch.baddbmm, "baddbmm"):
        return _of_matmul(args[1], args[2], bias=args[0])
    if op.spelling in (torch.bmm, "bmm"):
        return _of_matmul(*args)
    if op.kind == "matmul":
        is_plain_linear = _rank(args[1]) == 2 and op.at(args[1]).is_constant  # `Lifter` takes it as it is.
        return None if is_plain_linear else _of_matmul(*args)
    return None


def _weight_behind(op: Op) -> tuple[fx.Node, tuple[int, ...]] | None:
    """A learned constant that `op` is, or is only copies of, and its shape at the rank of `op`."""
    source = op.at(op.operands[0]) if op.spelling in ("expand", "expand_as", "repeat") else op
    if not (source.is_constant and source.is_float and op.shape and source.shape):
        return None
    shape = (1,) * (len(op.shape) - len(source.shape)) + source.shape
    tensors = (fetch(op.graph, str(node.target)) for node in ancestors(source.node) if node.op == "get_attr")
    if not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
        return None
    is_broadcast = all(own in (1, size) for own, size in zip(shape, op.shape, strict=True))
    return (source.node, shape) if is_broadcast else None


def _contraction_of(op: Op, product: _Product) -> _Contraction | None:
    """None unless one operand is a learned weight, and a layer can compute the product."""
    (x, operand), (x_axes, weight_axes) = product.operands, product.labels
    if _weight_behind(op.at(operand)) is None:
        (operand, x), (weight_axes, x_axes) = product.operands, product.labels
    found = _weight_behind(op.at(operand))
    if found is None:
        return None
    weight, weight_shape = found
    takes_diagonal = len(set(x_axes)) != _rank(x) or len(set(weight_axes)) != len(weight_shape)
    if takes_diagonal:
        return None

    # An axis of size one on either side only broadcasts.
    sizes = {axis: size for axis, size in zip(weight_axes, weight_shape, strict=True) if size > 1 or axis not in x_axes}
    kept = "".join(axis for axis, size in zip(x_axes, x.meta["shape"], strict=True) if size > 1 or axis not in sizes)
    rows = "".join(axis for axis in kept if axis not in sizes)
    columns = "".join(axis for axis in sizes if axis not in kept)
    summed = "".join(axis for axis in kept if axis in sizes and axis not in product.result)
    groups = "".join(axis for axis in kept if axis in sizes and axis in product.result)
    contraction = _Contraction(x, weight, x_axes, kept, sizes, rows, columns, summed, groups)

    is_copied_along_new_axis = any(operand.meta["shape"][weight_axes.index(axis)] != sizes[axis] for axis in columns)
    is_matrix = min(contraction.size(summed), contraction.size(columns)) != 1
    if set(rows + columns + groups) != set(product.result) or not is_matrix or is_copied_along_new_axis:
        return None
    return contraction


def _replace(op: Op, product: _Product, contraction: _Contraction) -> None:
    graph = op.graph.graph
    x, weight, x_axes, kept, sizes, rows, columns, summed, groups = contraction
    count, inputs, outputs = map(contraction.size, (groups, summed, columns))

    def call(target: Any, *args: Any) -> fx.Node:
        node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
        node.meta = {key: op.node.meta[key] for key in ("owner", "source") if key in op.node.meta}
        return node

    def ordered(node: fx.Node, axes: str, wanted: str) -> fx.Node:
        return node if axes == wanted else call("permute", node, [axes.index(axis) for axis in wanted])

    with graph.inserting_before(op.node):
        row_sizes = {axis: call("size", x, x_axes.index(axis)) for axis in rows}
        if dropped := [index for index, axis in enumerate(x_axes) if axis not in kept]:
            x = call("squeeze", x, dropped)
        weight = ordered(call("reshape", weight, list(sizes.values())), "".join(sizes), groups + columns + summed)
        if groups:
            # The first axis of the rows is the conv's batch, and the others are its positions.
            layout = rows[:1] + groups + columns + rows[1:]
            x = ordered(x, kept, rows[:1] + groups + summed + rows[1:])
            x = call("reshape", x, [row_sizes[rows[0]] if rows else 1, count * inputs, -1])
            y = call(F.conv1d, x, call("reshape", weight, [count * outputs, inputs, 1]), None, 1, 0, 1, count)
        else:
            layout = rows + columns
            x = ordered(x, kept, rows + summed)
            if len(summed) > 1:
                x = call("flatten", x, len(rows))
            y = call(F.linear, x, call("reshape", weight, [outputs, inputs]))
        if groups or len(columns) > 1:
            y = call("reshape", y, [sizes[axis] if axis in sizes else row_sizes[axis] for axis in layout])
        if layout != product.result:
            y = call("contiguous", ordered(y, layout, product.result))
        if product.bias is not None:
            y = call(operator.add, y, product.bias)
    y.meta |= {key: op.node.meta[key] for key in ("shape", "dtype")}
    op.node.replace_all_uses_with(y)
    graph.erase_node(op.node)
