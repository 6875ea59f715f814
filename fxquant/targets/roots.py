"""Powers, roots and the statistics that end in a root, in terms of products, means and `sqrt` or `rsqrt`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fxquant.graph.ops import Op
from fxquant.nn import InverseRoot
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets import formulas
from fxquant.targets.matching import arguments_of, is_number, rank_of, shape_of, varying

_POWERS: dict[float, Callable[[Any], Any]] = {
    -2: lambda x: 1 / formulas.square(x),
    -1: lambda x: 1 / x,
    -0.5: torch.rsqrt,
    0.5: torch.sqrt,
    1: torch.clone,
    1.5: lambda x: x * x.sqrt(),
    2: formulas.square,
    3: lambda x: formulas.square(x) * x,
    4: lambda x: formulas.square(formulas.square(x)),
}
_FIXED_EXPONENTS = {"square": 2, "reciprocal": -1}


@decomposition(varying("rms_norm", "RMSNorm"))
def decompose_rms_norm(build: Builder) -> Any:
    norm, x = build.op, build.x
    eps = torch.finfo(norm.node.meta["dtype"]).eps if norm.option("eps") is None else norm.option("eps")
    axes = tuple(range(-len(norm.option("normalized_shape")), 0))
    y = x * build.call(InverseRoot(eps), "root", formulas.square(x).mean(axes, keepdim=True) + eps)
    gain = norm.option("weight")
    if gain is None:
        return y
    return y * (build.read(gain) if norm.module is None else build.stored(gain.detach().clone(), "gain"))


def _exponent_of(found: Op) -> Any:
    if not found.is_float or found.source is None or not found.source.is_float:
        return None
    exponent = _FIXED_EXPONENTS.get(found.kind) or found.option("exponent")
    return exponent if is_number(exponent) and exponent in _POWERS else None


@decomposition(varying("pow", *_FIXED_EXPONENTS, where=_exponent_of))
def decompose_power(build: Builder) -> Any:
    return _POWERS[_exponent_of(build.op)](build.x)


def _axes(found: Op, dim: Any) -> tuple[int, ...] | None:
    """The axes that a reduction's `dim` names. None if the model computes them."""
    given = [dim] if isinstance(dim, int) else dim
    if given is None:
        return tuple(range(rank_of(found.main_operands[0])))
    return tuple(given) if isinstance(given, (list, tuple)) and all(map(is_number, given)) else None


def _variance_settings(found: Op) -> tuple[tuple[int, ...], float, bool] | None:
    """The axes, the correction and `keepdim`."""
    _, dim, is_unbiased, keepdim, correction = arguments_of(
        found, "input", dim=None, unbiased=True, keepdim=False, correction=None
    )
    if isinstance(dim, bool):  # As in `x.var(False)`.
        dim, is_unbiased = None, dim
    axes = _axes(found, dim)
    return None if axes is None else (axes, int(is_unbiased) if correction is None else correction, keepdim)


@decomposition(varying("var", "std", "var_mean", "std_mean", where=_variance_settings))
def decompose_variance(build: Builder) -> Any:
    settings = _variance_settings(build.op)
    assert settings is not None
    axes, correction, keepdim = settings
    x, source = build.x, build.op.main_operands[0]
    mean = x.mean(axes, keepdim=True)
    spread = formulas.square(x - mean).mean(axes, keepdim=keepdim)
    if correction:
        count = math.prod(build.pinned_size(source, axis, "its correction is a stored number") for axis in axes)
        spread = spread * (count / (count - correction))
    if build.op.kind.startswith("std"):
        spread = spread.sqrt()
    if build.op.kind.endswith("_mean"):
        return spread, mean if keepdim else mean.squeeze(axes)
    return spread


def _length_settings(found: Op) -> tuple[int, tuple[int, ...], bool] | None:
    """The order, the axes and `keepdim` of a vector's length."""
    order_name = "p" if found.kind == "norm" else "ord"
    _, order, dim, keepdim = arguments_of(found, "input", order_name, "dim", keepdim=False)
    axes = _axes(found, dim)
    is_of_matrix = found.kind == "linalg_norm" and order not in (None, "fro") and len(axes or ()) == 2
    if axes is None or is_of_matrix or order not in (None, "fro", 1, 2) or found.node.kwargs.get("dtype"):
        return None
    return 1 if order == 1 else 2, axes, keepdim


@decomposition(varying("norm", "linalg_norm", "linalg_vector_norm", where=_length_settings))
def decompose_length(build: Builder) -> Any:
    settings = _length_settings(build.op)
    assert settings is not None
    order, axes, keepdim = settings
    if order == 1:
        return build.x.abs().sum(axes, keepdim=keepdim)
    return formulas.square(build.x).sum(axes, keepdim=keepdim).sqrt()


def _least_value(found: Op) -> float | None:
    """The small number that a model adds to a variance, or clamps it to, ahead of a root."""
    least: Any = None
    if found.kind == "add" and not found.node.kwargs:
        least = next(filter(is_number, found.main_operands), None)
    elif found.kind == "clamp":
        least = found.option("min")
    return least if is_number(least) and least > 0 and (found.kind == "clamp" or _is_never_negative(found)) else None


def _is_never_negative(found: Op) -> bool:
    tensors = [found.at(each) for each in found.main_operands if shape_of(each) is not None]
    if found.kind == "mul" and len(tensors) == 2:
        return tensors[0].node is tensors[1].node
    if found.kind in ("add", "mul", "div", "mean", "sum") and "alpha" not in found.node.kwargs:
        numbers = [each for each in found.main_operands if shape_of(each) is None]
        return all(is_number(each) and each >= 0 for each in numbers) and all(map(_is_never_negative, tensors))
    return found.kind in ("abs", "relu", "exp")


def _is_bare_root(found: Op) -> bool:
    return found.module is None and found.source is not None and _least_value(found.source) is not None


@decomposition(varying("rsqrt", where=_is_bare_root))
def bound_inverse_root(build: Builder) -> Any:
    """A quantizer rounds the `eps` of a norm that is written out to zero, whose inverse root is infinite."""
    assert build.op.source is not None
    return build.call(InverseRoot(_least_value(build.op.source) or 0.0), "bounded", build.x)


def _divides_by_root(found: Op) -> bool:
    divisor = found.main_operands[1]
    return shape_of(divisor) is not None and found.at(divisor).kind == "sqrt" and not found.node.kwargs


@decomposition(varying("div", where=_divides_by_root))
def multiply_by_inverse_root(build: Builder) -> Any:
    """An NPU has a table for `rsqrt`, and no division."""
    dividend, root = build.op.main_operands
    inverse = build.read(build.op.at(root).main_operands[0]).rsqrt()
    return inverse if is_number(dividend) and dividend == 1 else build.read(dividend) * inverse
