"""Rarer activations, other spellings of arithmetic, and minima, in terms of the ops that every table has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fxquant.graph.ops import Op
from fxquant.patterns import rule, written_gelu
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import arguments_of, shape_of, varying


class _Formula(NamedTuple):
    """`function` takes the op's arguments: those that are required, and then those with defaults."""

    function: Callable[..., Any]
    required: tuple[str, ...] = ("input",)
    defaults: dict[str, Any] = {}  # noqa: RUF012


def _glu(x: Any, dim: int) -> Any:
    halves = x.chunk(2, dim)
    return halves[0] * halves[1].sigmoid()


def _logsumexp(x: Any, dim: Any, keepdim: bool) -> Any:
    largest = x.amax(dim, keepdim=True)
    result = (x - largest).exp().sum(dim, keepdim=True).log() + largest
    return result if keepdim else result.squeeze(dim)


def _cosine_similarity(first: Any, second: Any, dim: int, eps: float) -> Any:
    return (F.normalize(first, dim=dim, eps=eps) * F.normalize(second, dim=dim, eps=eps)).sum(dim)


def _amin(x: Any, dim: Any, keepdim: bool) -> Any:
    return (x * -1).amax(dim, keepdim=keepdim) * -1


_TWO = ("input", "other")
_FORMULAS = {
    **dict.fromkeys(("glu", "GLU"), _Formula(_glu, defaults={"dim": -1})),
    **dict.fromkeys(("tanhshrink", "Tanhshrink"), _Formula(lambda x: x - x.tanh())),
    **dict.fromkeys(("softmin", "Softmin"), _Formula(lambda x, dim: F.softmax(x * -1, dim), ("input", "dim"))),
    **dict.fromkeys(
        ("cosine_similarity", "CosineSimilarity"), _Formula(_cosine_similarity, ("x1", "x2"), {"dim": 1, "eps": 1e-8})
    ),
    "Softmax2d": _Formula(lambda x: x.softmax(-3)),
    "logsumexp": _Formula(_logsumexp, ("input", "dim"), {"keepdim": False}),
    "amin": _Formula(_amin, defaults={"dim": (), "keepdim": False}),
    "lerp": _Formula(lambda x, end, weight: x + (end - x) * weight, ("input", "end", "weight")),
    "clamp_min": _Formula(lambda x, low: x.clamp(min=low), ("input", "min")),
    "clamp_max": _Formula(lambda x, high: x.clamp(max=high), ("input", "max")),
    "multiply": _Formula(lambda x, other: x * other, _TWO),
    "subtract": _Formula(lambda x, other, alpha: torch.sub(x, other, alpha=alpha), _TWO, {"alpha": 1}),
    "rsub": _Formula(lambda x, other, alpha: other - x * alpha, _TWO, {"alpha": 1}),
    "true_divide": _Formula(lambda x, other: x / other, _TWO),
    "negative": _Formula(lambda x: x * -1),
    "absolute": _Formula(lambda x: x.abs()),
    "special_expit": _Formula(lambda x: x.sigmoid()),
}


@decomposition(varying(*_FORMULAS, where=lambda found: found.is_float))
def decompose_by_formula(build: Builder) -> Any:
    function, required, defaults = _FORMULAS[build.op.kind]
    return function(*build.read(arguments_of(build.op, *required, **defaults)))


def _has_no_axis(found: Op) -> bool:
    """As in `torch.max(x)` and `torch.max(x, y)`. With an axis, the result is a pair."""
    return found.is_float


@decomposition(varying("max", "min", where=_has_no_axis))
def decompose_extreme(build: Builder) -> Any:
    x, other = build.read(arguments_of(build.op, *_TWO))
    is_largest = build.op.kind == "max"
    if other is not None:
        return torch.maximum(x, other) if is_largest else torch.minimum(x, other)
    return x.amax() if is_largest else _amin(x, (), keepdim=False)


def _takes_part_of_extreme(found: Op) -> bool:
    source = found.source
    is_of_extreme = source is not None and source.kind in ("max", "min") and source.spelling not in (max, min)
    return is_of_extreme and found.node.args[1] in (0, 1, "values", "indices") and found.shape is not None


@decomposition(varying("getitem", "getattr", where=_takes_part_of_extreme))
def split_extreme(build: Builder) -> Any:
    """`x.max(dim)` gives both the values and their indices, which no kernel does."""
    extreme = build.op.source
    assert extreme is not None
    x, dim, keepdim = build.read(arguments_of(extreme, "input", "dim", keepdim=False))
    if build.op.node.args[1] in (1, "indices"):
        return getattr(x, f"arg{extreme.kind}")(dim, keepdim=keepdim)
    return x.amax(dim, keepdim=keepdim) if extreme.kind == "max" else _amin(x, dim, keepdim)


def _has_tensor_bounds(clamp: Op) -> bool:
    return clamp.module is None and clamp.is_float and any(shape_of(end) is not None for end in clamp.clamp_range or ())


@decomposition(varying("clamp", where=_has_tensor_bounds))
def clamp_by_extremes(build: Builder) -> Any:
    x = build.x
    for end, extreme in (("min", torch.maximum), ("max", torch.minimum)):
        if build.op.option(end) is not None:
            x = extreme(x, build.option(end))
    return x


@decomposition(varying("elu", where=lambda found: found.option("alpha") != 1))
def decompose_scaled_elu(build: Builder) -> Any:
    return build.x.relu() + F.elu(build.x.clamp(max=0)) * build.option("alpha")


@rule(written_gelu)
def join_gelu(erf: Op | None) -> nn.Module:
    """One kernel rounds once, where the formula would round at each of its steps."""
    return nn.GELU("none" if erf else "tanh")
