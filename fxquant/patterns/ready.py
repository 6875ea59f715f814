"""Patterns for the blocks that many models share. A rule takes whichever of their captures it needs.

An activation in a block may be a GELU or a SiLU that is written out. Its capture is then the last of those ops.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import fx

from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.patterns.core import Found, OpPattern, Pattern, Search, optional
from fxquant.patterns.language import activation, add, batch_norm, conv, layer, linear, mul, op, value
from fxquant.patterns.several import repeat
from fxquant.patterns.sizes import is_padding

_TOLERANCE = 1e-4
"""Models write the constants of GELU to as few as five digits."""


@dataclass(frozen=True, eq=False, repr=False)
class ReadyPattern(Pattern):
    """Its captures are only offered, so two such patterns can stand side by side. `inputs` name what flows in."""

    inner: Pattern
    inputs: tuple[str, ...] = ("x",)
    distinct: tuple[tuple[str, str], ...] = ()
    """Pairs of captures that must not be one op."""

    def input_names(self) -> Sequence[str]:
        return self.inputs

    def atoms(self) -> list[OpPattern]:
        return self.inner.atoms()

    def offered_names(self) -> list[str]:
        return self.inner.names()

    def fits(self, end: Op, search: Search) -> Iterator[Found]:
        for found in self.inner.fits(end, search):
            nodes = {name: each.node for name, each in found.captures.items() if isinstance(each, Op)}
            if any(first in nodes and nodes[first] is nodes.get(second) for first, second in self.distinct):
                continue
            feeds = tuple(nodes[name] for name in self.inputs if name in nodes)
            yield replace(found, captures={}, offered=found.captures, feeds=feeds or found.feeds)


def _kind(*kinds: str) -> Pattern:
    return OpPattern(lambda found: found.kind in kinds, f"a {kinds[0]}")


def _with_number(kind: str, test: Callable[[float], bool], wanted: str) -> Pattern:
    """An op of a tensor and a number that passes `test`. Only a sum or a product may have the number first."""

    def fits(found: Op) -> bool:
        if found.kind != kind or found.node.kwargs or len(found.node.args) != 2:
            return False
        tensor, number = found.node.args
        if found.has(Trait.COMMUTATIVE) and not isinstance(tensor, fx.Node):
            number = tensor
        return isinstance(number, (int, float)) and test(number)

    return OpPattern(fits, wanted)


def _by(kind: str, number: float) -> Pattern:
    return _with_number(kind, lambda given: math.isclose(given, number, rel_tol=_TOLERANCE), f"a {kind} by {number:g}")


def _times(number: float) -> Pattern:
    return _by("mul", number) | _by("div", 1 / number)


def _is_global_pool(found: Op) -> bool:
    if found.kind not in ("mean", "adaptive_avg_pool", "avg_pool"):
        return False
    return found.shape is None or sum(size > 1 for size in found.shape[1:]) <= 1  # Channels may come last.


def _is_over_last_axis(softmax: Op) -> bool:
    return softmax.shape is None or softmax.option("dim") in (-1, len(softmax.shape) - 1)


def _is_pointwise(found: Op) -> bool:
    return found.module is not None and set(found.module.kernel_size) == {1} and found.module.groups == 1


def _is_depthwise(found: Op) -> bool:
    return found.module is not None and found.module.groups == found.module.in_channels > 1


def _does_nothing(found: Op) -> bool:
    return found.has(Trait.IDENTITY) or found.kind in ("StochasticDepth", "DropPath")


def _is_cast(found: Op) -> bool:
    return found.has(Trait.CAST) or found.kind in ("type", "half", "bfloat16", "double")


def _only_reshapes(found: Op) -> bool:
    return _is_cast(found) or found.has(Trait.IDENTITY | Trait.RESHAPE | Trait.REPEAT)


def _adjusts_scores(found: Op) -> bool:
    """A scale, a bias, a mask or a soft cap."""
    return _only_reshapes(found) or found.has(Trait.ARITHMETIC) or found.kind in ("masked_fill", "where", "tanh")


_x = value("x")
_idle = repeat(OpPattern(_does_nothing, "a dropout"), at_least=0)
_reshapes = repeat(OpPattern(_only_reshapes, "a reshape"), at_least=0)
_cast = optional(OpPattern(_is_cast, "a cast"))


def _activation(name: str) -> Pattern:
    """One of torch's activations, or one that is written out."""
    return activation(name) | written_gelu(name) | _written_silu(name)


def _attention() -> Pattern:
    query, key, values = value("query"), value("key"), value("value")
    fused = op(F.scaled_dot_product_attention)("fused")
    product = _kind("matmul", "bmm", "einsum")
    keys = key >> optional(_kind("transpose")("transpose"))
    scores = product("scores").of(query, keys) | _kind("baddbmm")("scores").of(value("mask"), query, keys)
    adjusted = scores >> repeat(OpPattern(_adjusts_scores, "a scale or a mask"), at_least=0)
    weights = adjusted >> _kind("softmax")("softmax").where(_is_over_last_axis) >> _reshapes
    written = product.of(weights, values) | product.of(values, weights >> _kind("transpose"))
    return fused.of(query, key, values) | fused.of(query, key, values, value("mask")) | written


def _gated_mlp() -> Pattern:
    act = _activation("act")
    apart = mul.of(_x >> linear("gate") >> act, _x >> linear("up"))
    halves, half = _x >> linear("gate_up") >> _kind("chunk", "split"), _kind("getitem")
    together = mul.of(halves >> half("gate_half") >> act, halves >> half("up_half"))
    return (apart | together) >> _idle >> optional(_kind("layer_norm")("norm")) >> linear("down")


def _squeeze_excite() -> Pattern:
    pooled = _x >> OpPattern(_is_global_pool, "a global average")("pool") >> _reshapes
    reduced = pooled >> layer("reduce") >> optional(batch_norm("norm")) >> _idle >> _activation("act")
    written_hardsigmoid = _by("add", 3) >> _kind("relu6") >> _times(1 / 6)("gate")
    gate = _kind("sigmoid", "hardsigmoid")("gate") | written_hardsigmoid
    return mul.of(_x, reduced >> layer("expand") >> _reshapes >> gate >> _reshapes)


def _inverted_residual() -> Pattern:
    def unit(name: str, test: Callable[[Op], bool]) -> Pattern:
        padding = optional(OpPattern(is_padding, "a padding"))
        return padding >> conv(name).where(test) >> optional(batch_norm(f"{name}_norm")) >> _idle

    expanded = _x >> unit("expand", _is_pointwise) >> _activation("expand_act") >> _idle
    filtered = expanded >> unit("depthwise", _is_depthwise)
    act, excite = _activation("depthwise_act") >> _idle, squeeze_excite("excite")
    branch = filtered >> (act >> optional(excite) | excite >> act) >> unit("project", _is_pointwise)
    return add("add").of(branch, _x) | branch


def _rms_norm() -> Pattern:
    x = _x >> _cast
    square = x >> (_by("pow", 2) | _kind("square")) | mul.of(x, x)
    mean = square >> _kind("mean")("mean").where(lambda found: bool(found.option("keepdim")))
    shifted = mean >> optional(_with_number("add", lambda number: number >= 0, "a sum with epsilon")("eps"))
    inverse = shifted >> (_kind("rsqrt") | _by("pow", -0.5))
    normed = (mul.of(x, inverse) | _kind("div").of(x, shifted >> _kind("sqrt"))) >> _cast
    return mul.of(normed, value("weight").where(lambda found: found.is_constant)) >> _cast | normed


def _gelu() -> Pattern:
    slope, bend = math.sqrt(2 / math.pi), 0.044715
    cube = _x >> _by("pow", 3) | mul.of(mul.of(_x, _x), _x)
    bent_square = mul.of(_x >> _times(bend), _x) | (_x >> _by("pow", 2) | mul.of(_x, _x)) >> _times(bend)
    cubic = add.of(_x, cube >> _times(bend) | mul.of(bent_square, _x)) >> _times(slope)
    factored = mul.of(_x >> _times(slope), bent_square >> _by("add", 1))
    curve = _x >> _times(math.sqrt(0.5)) >> _kind("erf")("erf") | (cubic | factored) >> _kind("tanh")("tanh")
    step, half = curve >> _by("add", 1), _times(0.5)
    return mul.of(_x >> half, step) | mul.of(_x, step >> half) | mul.of(_x, step) >> half


_written_silu = ReadyPattern(mul.of(_x, _x >> _kind("sigmoid")), text="written_silu")
written_gelu = ReadyPattern(_gelu(), text="written_gelu")
"""GELU written out as arithmetic, and not `nn.GELU`. Captures: `x`, and either `erf` or `tanh`."""
written_rms_norm = ReadyPattern(_rms_norm(), text="written_rms_norm")
"""`x * rsqrt(mean(x ** 2) + eps)` with its casts and its weight, and not `nn.RMSNorm`.

Captures: `x`, `mean`, `eps` (the op that adds it) and `weight`.
"""
attention = ReadyPattern(_attention(), ("query", "key", "value"), text="attention")
"""`softmax(query @ key.T) @ value` with its scale, mask and dropout, or `F.scaled_dot_product_attention`.

The projections are not part of the match. Captures: `query`, `key` and `value`; then `scores`, `softmax` and the key's
`transpose` for written-out attention, or `fused` for the function; and `mask`, if `fused` or a `baddbmm` takes one.

A replacement is called with `query`, `key` and `value`, and then with the other tensors that flow in. These tensors
keep the model's own layout, which differs where the products are `einsum`s or the attention weights are transposed.
"""
gated_mlp = ReadyPattern(_gated_mlp(), distinct=(("gate", "up"), ("gate_half", "up_half")), text="gated_mlp")
"""`down(act(gate(x)) * up(x))`, where one Linear may compute both `gate` and `up`.

Captures: `x`, `act`, `norm` and `down`; then `gate` and `up`, or `gate_up` with its `gate_half` and `up_half`.
"""
squeeze_excite = ReadyPattern(_squeeze_excite(), text="squeeze_excite")
"""`x * gate(expand(act(reduce(pool(x)))))`. Captures: each of those names, and any `norm` after `reduce`."""
inverted_residual = ReadyPattern(_inverted_residual(), text="inverted_residual")
"""MobileNet's block: a pointwise, a depthwise and a pointwise conv, with any squeeze-excite and residual sum.

Captures: `x`; the convs `expand`, `depthwise` and `project`; their BatchNorms `expand_norm`, `depthwise_norm` and
`project_norm`; and `expand_act`, `depthwise_act`, `excite` and `add`.
"""
