"""Rules that decompose constants and norms into what Qualcomm's HTP runs on integers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.graph.fixed import is_fixed
from fxquant.graph.ops import Op
from fxquant.patterns import Replace, op, rule
from fxquant.patterns.building import Builder, decomposition
from fxquant.runtimes.litert.rules import cast_integers
from fxquant.targets.affine import affine_as_conv
from fxquant.targets.device_rules import RULES_WITHOUT_FLOAT
from fxquant.targets.formulas import with_gain_and_bias
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import decompose_activation, expose_slopes, pad_as_function
from fxquant.targets.matching import ARITHMETIC, arguments_of, is_number, varying
from fxquant.targets.norms import gain_and_bias_of

NARROWING = "positive"
"""The kind of an op that changes no value. The table gives it a kernel of 8 bits alone."""


class _WithConstant(nn.Module):
    def __init__(self, kind: str, number: float, is_first: bool) -> None:
        super().__init__()
        self.function = ARITHMETIC[kind]
        self.is_first = is_first
        self.register_buffer("number", torch.tensor([float(number)]))

    def forward(self, x: Tensor) -> Any:
        return self.function(self.number, x) if self.is_first else self.function(x, self.number)


def _has_number(found: Op) -> bool:
    is_plain = found.is_float and bool(found.shape) and not found.node.kwargs and not found.writes_in_place
    return is_plain and not found.is_constant and any(isinstance(each, (int, float)) for each in found.operands)


@rule(op(*ARITHMETIC.values()).where(_has_number)("step"))
def quantize_numbers(step: Op) -> Replace:
    """A plain number would make the op a float op. As a tensor it gets a grid, and lies exactly on the grid's end."""
    left, right = step.operands
    if isinstance(left, fx.Node):
        return Replace(_WithConstant(step.kind, right, is_first=False), inline=True)
    return Replace(_WithConstant(step.kind, left, is_first=True), inline=True)


class _BareNorm(nn.Module):
    """A layer norm with unit gains over `shape`, or within each of `groups` of channels, and then the true gains."""

    ones: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        shape: tuple[int, ...],
        eps: float,
        gain: Tensor | None = None,
        bias: Tensor | None = None,
        groups: int | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.groups, self.eps = shape, groups, eps
        self.register_buffer("ones", torch.ones(shape))
        self.register_buffer("weight", gain)
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        y = x.flatten(1).unflatten(1, (self.groups, -1)) if self.groups else x
        y = F.layer_norm(y, self.shape, self.ones, None, self.eps)
        if self.groups:
            y = y.reshape(x.shape)
        return with_gain_and_bias(y, self.weight, self.bias)


def _is_bare(norm: Op) -> bool:
    """Whether the op is a layer norm such as `_BareNorm` leaves."""
    if norm.kind != "layer_norm" or norm.module is not None or norm.option("bias") is not None:
        return False
    gain = norm.stored_option("weight")
    return gain is not None and bool((gain == 1).all())


def _has_stored_gains(norm: Op) -> bool:
    are_stored = all(norm.at(node).is_constant for node in norm.node.all_input_nodes[1:])
    return are_stored and not norm.is_constant and not _is_bare(norm)


@rule(op(nn.LayerNorm, nn.GroupNorm, F.group_norm).where(_has_stored_gains)("norm"))
def split_off_gains(norm: Op) -> Replace:
    """The kernel would round all gains to one grid. In a depthwise conv, each gain has a scale of its own."""
    gain, bias = gain_and_bias_of(norm)
    eps = norm.option("eps")
    if norm.kind == "layer_norm":
        return Replace(_BareNorm(tuple(norm.option("normalized_shape")), eps, gain, bias), inline=True)
    groups = norm.option("num_groups")
    group_size = math.prod((norm.shape or ())[1:]) // groups
    return Replace(_BareNorm((group_size,), eps, gain, bias, groups), inline=True)


class _RmsNorm(nn.Module):
    """Beside its negative a vector has the mean zero, so a layer norm divides it by its root mean square."""

    weight: Tensor | None

    def __init__(self, size: int, eps: float, gain: Tensor | None = None) -> None:
        super().__init__()
        self.size = size
        self.norm = _BareNorm((2 * size,), eps)
        self.register_buffer("weight", gain)

    def forward(self, x: Tensor) -> Tensor:
        with_negative = torch.cat([x, x * -1], -1)
        return with_gain_and_bias(self.norm(with_negative)[..., : self.size], self.weight, None)


@rule(op(nn.RMSNorm, F.rms_norm).where(_has_stored_gains)("norm"))
def rms_norm_as_layer_norm(norm: Op) -> Replace | None:
    """One kernel rounds less than the steps of the formula do."""
    size, *other_sizes = norm.option("normalized_shape")
    if other_sizes or not isinstance(size, int):
        return None
    eps = torch.finfo(norm.node.meta["dtype"]).eps if norm.option("eps") is None else norm.option("eps")
    gain = norm.stored_option("weight")
    return Replace(_RmsNorm(size, eps, None if gain is None else gain.detach().clone()), inline=True)


class _UnitLength(nn.Module):
    def __init__(self, axis: int, size: int, eps: float) -> None:
        super().__init__()
        self.axis, self.size = axis, size
        self.norm = _RmsNorm(size, eps**2 / size)

    def forward(self, x: Tensor) -> Tensor:
        return (self.norm(x.transpose(self.axis, -1)) * self.size**-0.5).transpose(self.axis, -1)


@rule(op(F.normalize).where(lambda found: found.option("p") == 2 and not found.is_constant)("norm"))
def normalize_as_layer_norm(norm: Op) -> Replace | None:
    """The HTP fails on the decompositions that divide by a root."""
    axis = norm.option("dim")
    if not norm.shape or not isinstance(axis, int):
        return None
    return Replace(_UnitLength(axis, norm.shape[axis], norm.option("eps")), inline=True)


def _lacks_narrowing(product: Op) -> bool:
    _, second = map(product.at, product.main_operands)
    return product.is_float and second.kind != NARROWING and not is_fixed(second) and not product.node.kwargs


@decomposition(varying("matmul", where=_lacks_narrowing))
def narrow_second_factor(build: Builder) -> Any:
    """The provider rounds a product's second activation to 8 bits even beside 16, so the student must too."""
    first, second = build.read(build.op.main_operands)
    return first @ torch.positive(second)


@decomposition(varying("neg", where=lambda found: found.is_float))
def negate_by_product(build: Builder) -> Any:
    return build.x * -1


def _fills_with_zero(found: Op) -> bool:
    filling = arguments_of(found, "input", "mask", "value")[2]
    return found.is_float and is_number(filling) and filling == 0


@decomposition(varying("masked_fill", where=_fills_with_zero))
def fill_by_selection(build: Builder) -> Any:
    """Zero lies on every grid, so the selection keeps the range of its input."""
    x, mask = build.read(arguments_of(build.op, "input", "mask"))
    return torch.where(mask, build.stored(torch.zeros(1, dtype=build.op.dtype), "zero"), x)


RULES = (
    rms_norm_as_layer_norm,
    *RULES_WITHOUT_FLOAT,
    negate_by_product,
    fill_by_selection,
    cast_integers,
    *GATE_RULES,
    split_off_gains,
    normalize_as_layer_norm,
    affine_as_conv,
    decompose_activation,
    quantize_numbers,
    expose_slopes,
    pad_as_function,
    narrow_second_factor,
)
