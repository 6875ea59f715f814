"""Products of tensors, and sums with a factor, in terms of `@`, `*` and `+`."""

import functools
import operator
from typing import Any, NamedTuple

from fxquant.graph.equations import einsum_labels
from fxquant.graph.ops import Op
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import arguments_of, is_number, rank_of, shape_of, varying

_MOST_BATCH_AXES = 2
"""Every runtime takes a matrix product of four axes."""
_EQUATIONS = {"outer": "i,j->ij", "dot": "i,i->", "mv": "ij,j->i"}
_VECTOR_EQUATIONS = {(True, True): "i,i->", (True, False): "i,...ij->...j", (False, True): "...j,j->..."}
"""For a matmul, by whether each side is a vector."""
_TERMS = {"baddbmm": ("batch1", "batch2"), "addmm": ("mat1", "mat2"), "addcmul": ("tensor1", "tensor2")}


def _times(x: Any, factor: Any) -> Any:
    return x if is_number(factor) and factor == 1 else x * factor


@decomposition(varying("bmm"))
def decompose_bmm(build: Builder) -> Any:
    left, right = build.read(arguments_of(build.op, "input", "mat2"))
    return left @ right


@decomposition(varying(*_TERMS))
def decompose_sum_with_product(build: Builder) -> Any:
    found = arguments_of(build.op, "input", *_TERMS[build.op.kind], beta=1, alpha=1, value=1)
    term, left, right, beta, alpha, value = build.read(found)
    product = _times(left * right, value) if build.op.kind == "addcmul" else _times(left @ right, alpha)
    if is_number(beta) and beta == 0:  # The term may then be uninitialized.
        return product
    return product + _times(term, beta)


@decomposition(varying("add", "sub", where=lambda found: found.is_float and "alpha" in found.node.kwargs))
def decompose_alpha(build: Builder) -> Any:
    left, right, alpha = build.read(arguments_of(build.op, "input", "other", "alpha"))
    return left + _times(right, alpha) if build.op.kind == "add" else left - _times(right, alpha)


class _Labelled(NamedTuple):
    """A tensor with a letter for each axis."""

    x: Any
    axes: str

    def ordered(self, axes: str) -> Any:
        return self.x if axes == self.axes else self.x.permute([self.axes.index(axis) for axis in axes])

    def only(self, kept: str) -> "_Labelled":
        """Summed over the axes that are not `kept`."""
        summed = [index for index, axis in enumerate(self.axes) if axis not in kept]
        return _Labelled(self.x.sum(summed), _among(self.axes, kept)) if summed else self

    def sizes(self, axes: str) -> list[Any]:
        return [self.x.size(self.axes.index(axis)) for axis in axes]

    def merged(self, *groups: str) -> Any:
        """With one axis for each group of letters. An empty group gives an axis of size one."""
        x = self.ordered("".join(groups))
        if all(len(group) == 1 for group in groups):
            return x
        return x.reshape([functools.reduce(operator.mul, self.sizes(group) or [1]) for group in groups])


def _among(axes: str, others: str) -> str:
    return "".join(axis for axis in axes if axis in others)


def _without(axes: str, others: str) -> str:
    return "".join(axis for axis in axes if axis not in others)


def _einsum_of(found: Op) -> tuple[list[Any], list[str], str] | None:
    """The operands, the letters of each, and the letters of the result. None for what `decompose_einsum` leaves."""
    operands: list[Any] = list(found.node.args)
    if found.node.kwargs or not found.is_float:
        return None
    if found.kind == "einsum":
        equation, *operands = operands
        if isinstance(operands[0], (list, tuple)):
            operands = list(operands[0])
    elif found.kind == "matmul":
        equation = _VECTOR_EQUATIONS.get((rank_of(operands[0]) == 1, rank_of(operands[1]) == 1))
    else:
        equation = _EQUATIONS[found.kind]
    if not isinstance(equation, str) or any(shape_of(each) is None for each in operands):
        return None
    labels, result = einsum_labels(equation, [rank_of(each) for each in operands])
    takes_diagonal = any(len(set(axes)) != len(axes) for axes in labels)
    return None if takes_diagonal else (operands, labels, result)


@decomposition(varying("einsum", "matmul", *_EQUATIONS, where=_einsum_of))
def decompose_einsum(build: Builder) -> Any:
    """`Normalize` has made layers of the products with a weight. This rule takes the others, from left to right."""
    found = _einsum_of(build.op)
    assert found is not None
    operands, labels, result = found
    largest: dict[str, int] = {}
    for node, axes in zip(operands, labels, strict=True):
        largest |= {axis: max(size, largest.get(axis, 1)) for axis, size in zip(axes, node.meta["shape"], strict=True)}

    factors = []
    for node, axes in zip(operands, labels, strict=True):
        # Without the axes along which it only broadcasts, a letter has one size everywhere.
        spare = [index for index, size in enumerate(node.meta["shape"]) if size < largest[axes[index]]]
        for index in spare:
            build.pinned_size(node, index, "it broadcasts along that axis")
        x = build.read(node).squeeze(spare) if spare else build.read(node)
        factors.append(_Labelled(x, "".join(axis for index, axis in enumerate(axes) if index not in spare)))

    product = factors[0]
    for index, factor in enumerate(factors[1:], 2):
        kept = result + "".join(later.axes for later in factors[index:])
        product = _product(product.only(kept + factor.axes), factor.only(kept + product.axes), kept)
    ordered = product.only(result).ordered(result)
    return ordered if ordered is product.x else ordered.contiguous()  # A view of the result may follow.


def _product(left: _Labelled, right: _Labelled, kept: str) -> _Labelled:
    shared = _among(left.axes, right.axes)
    batch, summed = _among(shared, kept), _without(shared, kept)
    rows, columns = _without(left.axes, shared), _without(right.axes, shared)
    axes = batch + rows + columns
    if not summed:
        first, second = (side.merged(*(_among(axis, side.axes) for axis in axes)) for side in (left, right))
        return _Labelled(first * second, axes)
    outer = list(batch) if len(batch) <= _MOST_BATCH_AXES else [batch]
    product = left.merged(*outer, rows, summed) @ right.merged(*outer, summed, columns)
    if any(len(group) != 1 for group in (*outer, rows, columns)):
        product = product.reshape(left.sizes(batch + rows) + right.sizes(columns))
    return _Labelled(product, axes)
