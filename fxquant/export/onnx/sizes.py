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
"""In a value's `meta`: the operator and the two operands that gave the value."""
# A constant counts as a fraction up to this denominator. The product of two such numbers stays well within 32 bits.
_LARGEST_DENOMINATOR = 4096
_DOUBLE_BITS = 53
_SIZE_BITS = 30  # OpenVINO computes int64 in 32 bits.


def _arithmetic(kind: str, left: Any, right: Any) -> ir.Value:
    """The operator as the exporter writes it, which is good enough for a tensor that reads the result.

    The result also remembers its formula. If it is later rounded to a size, that size is computed from the formula.
    """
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
    if x.dtype == ir.DataType.INT64:
        return x
    producer = x.producer()
    source = producer.inputs[0] if producer and producer.op_type == "Cast" else None
    return source if source and source.dtype == ir.DataType.INT64 else None


def _as_product(x: ir.Value) -> tuple[ir.Value, Fraction] | None:
    """The integer and the constant whose product is `x`, if that constant stands for a simple fraction."""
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
    """A whole number near `size * factor`, and the side of it on which Python's product lies: -1, 0 or 1.

    This uses integers alone, since OpenVINO and TensorRT have no float64. `size` must not be negative.
    """
    simple = factor.limit_denominator(_LARGEST_DENOMINATOR)
    numerator, denominator = simple.as_integer_ratio()
    rest = op.Mul(op.Mod(size, denominator), numerator)
    whole = op.Add(op.Mul(op.Div(size, denominator), numerator), op.Div(rest, denominator))
    side = op.Min(op.Mod(rest, denominator), 1)

    error = factor / simple - 1
    if error:
        # Where the fraction gives a whole product, the float constant's own error may move Python's product off it.
        firsts, lasts = _ranges_where_error_shows(error)
        is_in_range = op.And(op.GreaterOrEqual(whole, firsts), op.LessOrEqual(whole, lasts))
        shows = op.ReduceMax(op.Cast(is_in_range, to=ir.DataType.INT64), keepdims=0)
        side = op.Add(side, op.Mul(op.Sub(1, side), shows if error > 0 else op.Neg(shows)))
    return whole, side


def _ranges_where_error_shows(error: Fraction) -> tuple[list[int], list[int]]:
    """The first and the last whole product, for each power of two, that float64 shows this relative error in.

    The error shows once it passes half of the product's last bit, and that bit doubles at each power of two.
    """
    powers = [2**exponent for exponent in range(_SIZE_BITS)]
    firsts = [min(math.floor(power / abs(error) / 2**_DOUBLE_BITS) + 1, 2**_SIZE_BITS) for power in powers]
    # A product just below a power of two still has the finer last bit of the range below.
    lasts = [power - 1 if error > 0 else power for power in powers[1:]]
    return firsts, [*lasts, 2**_SIZE_BITS]


def _rounded(kind: str | None, x: ir.Value) -> ir.Value:
    """`x` as an int64. `kind` is "Floor" or "Ceil", or None to round toward zero."""
    operation, *operands = x.meta.get(_FORMULA, (None,))
    if operation == "Div" and all(_as_integer(each) is not None for each in operands):
        return _rounded_quotient(kind, *map(_as_integer, operands))
    product = _as_product(x)
    if product:
        return _rounded_product(kind, *product)
    exact = _in_double(x)
    if kind:
        exact = getattr(op, kind)(exact)
    return op.Cast(exact, to=ir.DataType.INT64)


def _rounded_quotient(kind: str | None, dividend: Any, divisor: Any) -> ir.Value:
    if kind is None:
        return op.Div(dividend, divisor)
    if kind == "Floor":
        return _floor_divide(dividend, divisor)
    return op.Neg(_floor_divide(op.Neg(dividend), divisor))


def _rounded_product(kind: str | None, size: ir.Value, factor: Fraction) -> ir.Value:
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
