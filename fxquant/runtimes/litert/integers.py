"""The writers of the ops that read or make integers and bools: casts, comparisons, masks and argmax."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.builtin import Builtin
from fxquant.runtimes.litert.layout import Value, aligned, largest
from fxquant.runtimes.litert.step import Step, Writer
from fxquant.runtimes.litert.table import ARG_REDUCTIONS, CASTS, COMPARISONS, INTEGER_ARITHMETIC, LOGICAL
from fxquant.runtimes.litert.tensors import BOOL, FLOAT, INT32, Grid


def as_plain(x: Value, grid: Grid) -> Value:
    """An integer or bool tensor in another plain type. A tensor of one or two bytes lies on a grid of whole steps."""
    if x.grid.is_quantized:
        zero_point = x.grid.zero_point
        x = x.through(builtin.CAST, grid=INT32)
        if zero_point:
            x = x.through(builtin.SUB, x.constant(torch.tensor(zero_point)).read())
    return x if x.grid == grid else x.through(builtin.CAST, grid=grid)


def as_quantized(x: Value, grid: Grid) -> Value:
    """An integer or bool tensor as real values on `grid`."""
    if x.grid.is_quantized:
        return x.requantized(grid)
    if grid == FLOAT:
        return x.through(builtin.CAST, grid=FLOAT)
    if x.grid == BOOL:
        one, zero = (x.constant(torch.tensor(number), grid).read() for number in (1.0, 0.0))
        return x.through(builtin.SELECT_V2, one, zero, grid=grid)
    return x.through(builtin.CAST, grid=Grid(1.0, 0, "int32")).requantized(grid)


def _cast(step: Step) -> Value:
    if step.operands[0].is_floating_point():
        return step.x
    return as_quantized(step.x, step.grid) if step.op.is_float else as_plain(step.x, step.plain_grid)


def _two_arguments(step: Step) -> list[Any]:
    node = step.op.node
    return step.resolve([*node.args, *(node.kwargs[key] for key in ("input", "other") if key in node.kwargs)][:2])


def _applied(step: Step, operator: Builtin, arguments: list[Any], common: Grid, result: Grid) -> Value:
    """Apply a binary operator to tensors and numbers, which all take the plain type `common` first."""
    values = [as_plain(step.value_of(x), common) if isinstance(x, Tensor) else x for x in arguments]
    first, second = aligned(values, len(step.shape))
    return first.through(operator, second.read(), shape=step.shape, grid=result)


def _arithmetic(step: Step) -> Value:
    return _applied(step, INTEGER_ARITHMETIC[step.op.kind], _two_arguments(step), step.plain_grid, step.plain_grid)


def _logical(step: Step) -> Value:
    operator = LOGICAL[step.op.kind]
    if operator is builtin.LOGICAL_NOT:
        return as_plain(step.x, BOOL).through(operator)
    return _applied(step, operator, _two_arguments(step), BOOL, BOOL)


def _compare(step: Step) -> Value:
    """Codes are compared as int32, which is exact. LiteRT's own int8 kernel aborts at a scale above one."""
    operator, arguments = COMPARISONS[step.op.kind], _two_arguments(step)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if not tensors[0].is_floating_point():
        is_long = any(x.dtype == torch.int64 for x in tensors)
        common = step.file.dialect.plain_grid(torch.int64) if is_long else INT32
        whole = [x if isinstance(x, Tensor) else _whole_bound(step, x) for x in arguments]
        return _applied(step, operator, whole, common, BOOL)
    values = [step.value_of(x) if isinstance(x, Tensor) else x for x in arguments]
    grid = step.value_of(tensors[0]).grid
    if grid.is_quantized:
        values = [
            x.requantized(grid).through(builtin.CAST, grid=INT32) if isinstance(x, Value) else _code_bound(step, grid)
            for x in values
        ]
    first, second = aligned(values, len(step.shape))
    return first.through(operator, second.read(), shape=step.shape, grid=BOOL)


def _whole_bound(step: Step, number: float) -> int:
    """The whole number that gives the same answers. `table.why_not` has refused fractions in a test for equality."""
    return math.floor(number) if step.op.kind in ("gt", "le") else math.ceil(number)


def _code_bound(step: Step, grid: Grid) -> int:
    """The code that gives the same answers as the number does. Torch compares each value, so ties fall alike."""
    values = grid.values_of(torch.arange(grid.lowest, grid.highest + 1))
    number = _two_arguments(step)[1]
    first_not_less = grid.lowest + int((values < number).sum())
    if step.op.kind in ("ge", "lt"):
        return first_not_less
    if step.op.kind in ("gt", "le"):
        return grid.lowest + int((values <= number).sum()) - 1
    return first_not_less if (values == number).any() else grid.highest + 1


def _where(step: Step) -> Value:
    if step.op.node.op == "call_method":
        chosen, condition, other = _arguments(step, "self", "condition", "other")
    else:
        condition, chosen, other = _arguments(step, "condition", "input", "other")
    return _selected(step, condition, chosen, other)


def _masked_fill(step: Step) -> Value:
    x, mask, filling = _arguments(step, "input", "mask", "value")
    return _selected(step, mask, filling, x)


def _arguments(step: Step, *names: str) -> list[Any]:
    given = dict(zip(names, step.op.node.args, strict=False)) | step.op.node.kwargs
    return step.resolve([given[name] for name in names])


def _selected(step: Step, condition: Tensor, chosen: Any, other: Any) -> Value:
    grid, rank = step.grid if step.op.is_float else step.plain_grid, len(step.shape)
    mask = step.value_of(condition).with_rank(rank)

    def operand(x: Any) -> Value:
        if not isinstance(x, Tensor):
            return mask.constant(torch.tensor(x), grid)
        value = step.value_of(x).with_rank(rank)
        return value.requantized(grid) if step.op.is_float else as_plain(value, grid)

    sides = [operand(chosen), operand(other)]
    order = largest([*sides, mask]).order
    others = [side.read(order) for side in sides]
    return mask.arranged(order).through(builtin.SELECT_V2, *others, shape=step.shape, grid=grid)


def _any_or_all(step: Step) -> Value:
    """`any(x)` is `not all(not x)`, since TFLite Micro has only the one operator."""
    x = as_plain(step.x, BOOL)
    dim = step.resolve(step.op.option("dim", position=1))
    axes = [axis % len(x.shape) for axis in ([dim] if isinstance(dim, int) else dim or range(len(x.shape)))]
    is_any = step.op.kind == "any"
    if is_any:
        x = x.through(builtin.LOGICAL_NOT)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    x = x.through(builtin.REDUCE_ALL, x.file.stored([x.order.index(axis) for axis in axes]), shape=shape, keepDims=True)
    return (x.through(builtin.LOGICAL_NOT) if is_any else x).reshaped(step.shape)


def _integer_sum(step: Step) -> Value:
    x, axes = as_plain(step.x, step.plain_grid), step.axes
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    places = x.file.stored([x.order.index(axis) for axis in axes])
    return x.through(builtin.SUM, places, shape=shape, keepDims=True).reshaped(step.shape)


def _cumulative_sum(step: Step) -> Value:
    x = as_plain(step.x, step.plain_grid)
    axis = step.resolve(step.op.option("dim", position=1)) % len(x.shape)
    return x.through(builtin.CUMSUM, x.file.stored(x.order.index(axis)))


def _arg_reduction(step: Step) -> Value:
    x = step.x
    if step.dim is None:
        x, axis = x.reshaped((math.prod(x.shape),)), 0
    else:
        (axis,) = step.axes
    if x.grid.dtype == "int16":  # The operator lacks this type, and 8 bits would make ties.
        x = x.through(builtin.CAST, grid=INT32)
    place, grid = x.order.index(axis), step.plain_grid
    sizes = [size for other, size in enumerate(x.sizes()) if other != place]
    inputs = [x.read(), x.file.stored([place])]
    index = x.file.apply(ARG_REDUCTIONS[step.op.kind], inputs, sizes, grid, outputType=grid.dtype.upper())
    shape = tuple(1 if other == axis else size for other, size in enumerate(x.shape))
    return replace(x, index=index, shape=shape, grid=grid).reshaped(step.shape)


INTEGERS: dict[str, Writer] = {
    **dict.fromkeys(CASTS, _cast),
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(LOGICAL, _logical),
    **dict.fromkeys(ARG_REDUCTIONS, _arg_reduction),
    **dict.fromkeys(("any", "all"), _any_or_all),
    "where": _where,
    "masked_fill": _masked_fill,
    "cumsum": _cumulative_sum,
}
ON_PLAIN_INTEGERS: dict[str, Writer] = {**dict.fromkeys(INTEGER_ARITHMETIC, _arithmetic), "sum": _integer_sum}
"""For these kinds of op, an integer result takes another writer than a float result does."""
