"""Python's arithmetic on dynamic sizes, in ONNX.

The exporter computes in float32, where `int(180 * 0.7)` is 126 and not Python's 125, and its `//` rounds toward zero.
"""

import functools
import math
import operator
from fractions import Fraction
from typing import Any

import onnx_ir as ir
from onnxscript import opset18

op: Any = opset18
_FORMULA = "fxquant.formula"
_LARGEST_DENOMINATOR = 4096
_DOUBLE_BITS = 53
_SIZE_BITS = 30  # OpenVINO computes int64 in 32 bits


def _arithmetic(kind: str, left: Any, right: Any) -> ir.Value:
    """As the exporter writes it, which serves a tensor that reads the result. A size is computed from the formula."""
    operands = [op.Cast(x, to=ir.DataType.FLOAT) for x in (left, right)] if kind == "Div" else [left, right]
    result = getattr(op, kind)(*operands)
    result.meta[_FORMULA] = kind, left, right
    return result


def _in_double(x: Any) -> ir.Value:
    if not isinstance(x, ir.Value):
        return op.Constant(value=ir.tensor(x, ir.DataType.DOUBLE))
    if x.dtype == ir.DataType.INT64 or _FORMULA not in x.meta:
        return op.Cast(x, to=ir.DataType.DOUBLE)
    kind, *operands = x.meta[_FORMULA]
    return getattr(op, kind)(*map(_in_double, operands))


def _as_integer(x: Any) -> ir.Value | None:
    """The integer that `x` is, or was cast from."""
    if not isinstance(x, ir.Value):
        return None
    maker = x.producer()
    source = maker.inputs[0] if maker and maker.op_type == "Cast" and x.dtype != ir.DataType.INT64 else x
    return source if source and source.dtype == ir.DataType.INT64 else None


def _as_product(x: ir.Value) -> tuple[ir.Value, Fraction] | None:
    """If `x` is an integer times a constant that stands for a simple fraction, those two."""
    kind, left, right = x.meta.get(_FORMULA, (None, None, None))
    if kind == "Mul" and isinstance(right, ir.Value):
        left, right = right, left
    size = _as_integer(left)
    if kind not in ("Mul", "Div") or size is None or isinstance(right, ir.Value) or right <= 0:
        return None
    factor = Fraction(right) if kind == "Mul" else 1 / Fraction(right)
    is_simple = abs(factor.limit_denominator(_LARGEST_DENOMINATOR) / factor - 1) <= Fraction(2, 2**_DOUBLE_BITS)
    return (size, factor) if is_simple else None


def _product(size: ir.Value, factor: Fraction) -> tuple[ir.Value, ir.Value]:
    """A whole number near `size * factor`, and the sign of what Python's product lacks or has beyond it.

    This uses integers alone, since OpenVINO and TensorRT have no float64.
    """
    simple = factor.limit_denominator(_LARGEST_DENOMINATOR)
    above, below = simple.as_integer_ratio()
    rest = op.Mul(op.Mod(size, below), above)
    whole = op.Add(op.Mul(op.Div(size, below), above), op.Div(rest, below))
    side = op.Min(op.Mod(rest, below), 1)
    if error := factor / simple - 1:
        # The constant's own error shows in a whole product once it passes half of that product's last bit.
        powers = [2**exponent for exponent in range(_SIZE_BITS)]
        firsts = [min(math.floor(power / abs(error) / 2**_DOUBLE_BITS) + 1, 2**_SIZE_BITS) for power in powers]
        lasts = [2 * power - (error > 0) for power in powers[:-1]] + [2**_SIZE_BITS]
        shows = op.And(op.GreaterOrEqual(whole, firsts), op.LessOrEqual(whole, lasts))
        shift = op.ReduceMax(op.Cast(shows, to=ir.DataType.INT64), keepdims=0)
        side = op.Add(side, op.Mul(op.Sub(1, side), shift if error > 0 else op.Neg(shift)))
    return whole, side


def _rounded(kind: str | None, x: ir.Value) -> ir.Value:
    """`kind` is ONNX's operator, or None to round toward zero."""
    operation, *operands = x.meta.get(_FORMULA, (None,))
    if operation == "Div" and all(_as_integer(each) is not None for each in operands):
        above, below = map(_as_integer, operands)
        if kind is None:
            return op.Div(above, below)
        return _floor_divide(above, below) if kind == "Floor" else op.Neg(_floor_divide(op.Neg(above), below))
    if not (found := _as_product(x)):
        exact = _in_double(x)
        return op.Cast(getattr(op, kind)(exact) if kind else exact, to=ir.DataType.INT64)
    size, factor = found
    sign = op.Max(op.Min(size, 1), -1)
    whole, side = _product(op.Mul(size, sign), factor)
    if kind is None:
        return op.Mul(op.Add(whole, op.Min(side, 0)), sign)
    toward = op.Min if kind == "Floor" else op.Max
    return op.Add(op.Mul(whole, sign), toward(op.Mul(side, sign), 0))


def _round(x: ir.Value, digits: int | None = None) -> ir.Value:
    if digits is not None:
        raise NotImplementedError("ONNX rounds only to whole numbers")
    return op.Cast(op.Round(_in_double(x)), to=ir.DataType.INT64)


def _floor_divide(left: Any, right: Any) -> ir.Value:
    return op.Div(op.Sub(left, op.Mod(left, right)), right)


_ARITHMETIC = {operator.add: "Add", operator.sub: "Sub", operator.mul: "Mul", operator.truediv: "Div"}
_ROUNDINGS = {math.floor: "Floor", math.ceil: "Ceil", math.trunc: None}
SIZE_TRANSLATIONS: dict[Any, Any] = {
    round: _round,
    operator.floordiv: _floor_divide,
    **{function: functools.partial(_arithmetic, kind) for function, kind in _ARITHMETIC.items()},
    **{function: functools.partial(_rounded, kind) for function, kind in _ROUNDINGS.items()},
}
