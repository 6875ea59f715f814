"""Spells a product of a learned weight and an activation as a Linear, or as a grouped conv if they share an axis."""

import math
import operator
import string
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from fxquant.graph.analysis import ancestors
from fxquant.graph.module import Captured, fetch
from fxquant.graph.ops import Op, ops

_UNUSED = "αβγδεζηθικλμνξοπρστυφχψω"


class _Product(NamedTuple):
    """In einsum's terms, with a letter for every axis."""

    operands: tuple[Any, Any]
    labels: tuple[str, str]
    result: str
    bias: Any = None


def _rank(node: Any) -> int:
    return len(node.meta.get("shape") or ()) if isinstance(node, fx.Node) else 0


def _of_einsum(equation: Any, *operands: Any) -> _Product | None:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands
    if len(operands) != 2 or not isinstance(equation, str):
        return None
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [_rank(x) - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    outer = _UNUSED[: max(spans)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    left, right = (term.replace("...", outer[len(outer) - span :]) for term, span in zip(terms, spans, strict=True))
    return _Product(operands, (left, right), result.replace("...", outer))


def _of_matmul(left: Any, right: Any, bias: Any = None) -> _Product | None:
    if min(_rank(left), _rank(right)) < 2:
        return None
    product = _of_einsum("...mk,...kn->...mn", left, right)
    return product and product._replace(bias=bias)


def _of_tensordot(left: Any, right: Any, dims: Any = 2) -> _Product | None:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not isinstance(dims, (list, tuple)) or not all(isinstance(axes, (list, tuple, range)) for axes in dims):
        return None
    own, other = list(string.ascii_lowercase[: _rank(left)]), list(string.ascii_uppercase[: _rank(right)])
    for ours, theirs in zip(*dims, strict=True):
        other[theirs] = own[ours]
    kept = (letter for letter in own + other if (letter in own) != (letter in other))
    return _Product((left, right), ("".join(own), "".join(other)), "".join(kept))


def _product_of(op: Op) -> _Product | None:
    args, kwargs = op.node.args, op.node.kwargs
    if op.spelling is torch.tensordot:
        return _of_tensordot(*args, **{key: value for key, value in kwargs.items() if value is not None})
    if kwargs:
        return None
    if op.spelling is torch.einsum:
        return _of_einsum(*args)
    if op.spelling in (torch.baddbmm, "baddbmm"):
        return _of_matmul(args[1], args[2], bias=args[0])
    is_plain_linear = op.kind == "matmul" and _rank(args[1]) == 2 and op.at(args[1]).is_constant  # type: ignore[arg-type]
    return (
        _of_matmul(*args)
        if (op.kind == "matmul" or op.spelling in (torch.bmm, "bmm")) and not is_plain_linear
        else None
    )


def _weight_behind(op: Op) -> tuple[fx.Node, tuple[int, ...]] | None:
    """A learned constant that `op` is, or is only copies of, and its shape at the rank of `op`."""
    source = op.at(op.node.args[0]) if op.spelling in ("expand", "expand_as", "repeat") else op  # type: ignore[arg-type]
    if not (source.is_constant and source.is_float and op.shape and source.shape):
        return None
    shape = (1,) * (len(op.shape) - len(source.shape)) + source.shape
    tensors = (fetch(op.graph, str(node.target)) for node in ancestors(source.node) if node.op == "get_attr")
    is_learned = any(isinstance(tensor, nn.Parameter) for tensor in tensors)
    return (
        (source.node, shape)
        if is_learned and all(own in (1, size) for own, size in zip(shape, op.shape, strict=True))
        else None
    )


def spell_out_contractions(graph: Captured) -> bool:
    """Whether there was any."""
    found = [(op, product) for op in ops(graph) if op.is_float and not op.is_constant and (product := _product_of(op))]
    return sum(_spell_out(op, product) for op, product in found) > 0


def _spell_out(op: Op, product: _Product) -> bool:
    operands = _product_of(op).operands  # type: ignore[union-attr]  # an earlier product may have been replaced
    side = int(_weight_behind(op.at(operands[1])) is not None)
    if not (behind := _weight_behind(op.at(operands[side]))):
        return False
    (weight, weight_shape), x = behind, operands[1 - side]
    all_of_x, all_of_weight, result = product.labels[1 - side], product.labels[side], product.result
    if len(set(all_of_x)) != _rank(x) or len(set(all_of_weight)) != len(weight_shape):  # a diagonal
        return False
    # An axis of one on either side only broadcasts.
    sizes = {k: size for k, size in zip(all_of_weight, weight_shape, strict=True) if size > 1 or k not in all_of_x}
    own = "".join(k for k, size in zip(all_of_x, x.meta["shape"], strict=True) if size > 1 or k not in sizes)
    groups, summed = ("".join(k for k in own if k in sizes and (k in result) == is_kept) for is_kept in (True, False))
    rows, columns = "".join(k for k in own if k not in sizes), "".join(k for k in sizes if k not in own)
    count, inputs, outputs = (math.prod(sizes[k] for k in letters) for letters in (groups, summed, columns))
    is_copied_along_new_axis = any(op.at(operands[side]).shape[all_of_weight.index(k)] != sizes[k] for k in columns)  # type: ignore[index]
    if set(rows + columns + groups) != set(result) or min(inputs, outputs) == 1 or is_copied_along_new_axis:
        return False

    graph = op.graph.graph

    def call(target: Any, *args: Any) -> fx.Node:
        node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
        node.meta = {key: op.node.meta[key] for key in ("owner", "source") if key in op.node.meta}
        return node

    def ordered(node: fx.Node, labels: str, wanted: str) -> fx.Node:
        return node if labels == wanted else call("permute", node, [labels.index(k) for k in wanted])

    with graph.inserting_before(op.node):
        row_sizes = [call("size", x, all_of_x.index(k)) for k in rows]
        if dropped := [axis for axis, k in enumerate(all_of_x) if k not in own]:
            x = call("squeeze", x, dropped)
        weight = ordered(call("reshape", weight, list(sizes.values())), "".join(sizes), groups + columns + summed)
        if groups:  # the first of the other axes is the conv's batch, and the rest are its positions
            layout = rows[:1] + groups + columns + rows[1:]
            x = ordered(x, own, rows[:1] + groups + summed + rows[1:])
            x = call("reshape", x, [row_sizes[0] if rows else 1, count * inputs, -1])
            y = call(F.conv1d, x, call("reshape", weight, [count * outputs, inputs, 1]), None, 1, 0, 1, count)
        else:
            layout, x = rows + columns, ordered(x, own, rows + summed)
            x = call("flatten", x, len(rows)) if len(summed) > 1 else x
            y = call(F.linear, x, call("reshape", weight, [outputs, inputs]))
        if groups or len(columns) > 1:
            y = call("reshape", y, [sizes[k] if k in sizes else row_sizes[rows.index(k)] for k in layout])
        y = y if layout == result else call("contiguous", ordered(y, layout, result))
        y = y if product.bias is None else call(operator.add, y, op.node.args[0])
    y.meta |= {key: op.node.meta[key] for key in ("shape", "dtype")}
    op.node.replace_all_uses_with(y)
    graph.erase_node(op.node)
    return True
