"""Qualcomm's Hexagon NPU (HTP), through ONNX Runtime's QNN provider: unsigned activations of 8 or 16 bits."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.patterns import Replace, op, rule
from fxquant.targets.integer_rules import affine_as_conv, expose_slopes, pad_as_function, spell_out_activation
from fxquant.targets.kernel import Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.onnxruntime import GATE_RULES
from fxquant.targets.target import Target
from fxquant.targets.windows import per_axis

_ACTIVATIONS = [Scheme(IntFormat(bits, signed=False)) for bits in (8, 16)]
_WEIGHTS = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_MOST_AXES = 5
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
# fmt: off
_OWN_RANGE = (
    *_ARITHMETIC, "matmul", "concat", "stack", "mean", "sum", "avg_pool", "adaptive_avg_pool", "layer_norm", "abs",
    "exp", "sqrt", "maximum", "minimum", "relu6", "hardtanh", "clamp", "leaky_relu", "prelu", "elu", "gelu",
    "hardswish", "sigmoid", "tanh", "softmax", "log_softmax", "LogSoftmax", "amax",
)
# fmt: on


class _WithConstant(nn.Module):
    def __init__(self, kind: str, number: float, is_first: bool) -> None:
        super().__init__()
        self.function, self.is_first = _ARITHMETIC[kind], is_first
        self.register_buffer("number", torch.tensor([float(number)]))

    def forward(self, x: Tensor) -> Any:
        return self.function(self.number, x) if self.is_first else self.function(x, self.number)


def _has_number(found: Op) -> bool:
    is_plain = found.is_float and bool(found.shape) and not found.node.kwargs and not found.node.meta.get("writes")
    return is_plain and not found.is_constant and any(isinstance(each, (int, float)) for each in found.operands)


@rule(op(*_ARITHMETIC.values()).where(_has_number)("step"))
def quantize_numbers(step: Op) -> Replace:
    """As a tensor, a number gets a grid, on whose end it lies. As it is, it would make the op a float one."""
    is_first = not isinstance(step.operands[0], fx.Node)
    return Replace(_WithConstant(step.kind, step.operands[not is_first], is_first), inline=True)


class _BareNorm(nn.Module):
    """A layer norm with unit gains over `shape`, or within each of `groups` of channels, and then the true gains."""

    ones: Tensor
    weight: Tensor | None
    bias: Tensor | None

    def __init__(self, shape: tuple[int, ...], groups: int, eps: float, weight: Any, bias: Any) -> None:
        super().__init__()
        self.shape, self.groups, self.eps = shape, groups, eps
        for name, value in {"ones": torch.ones(shape), "weight": weight, "bias": bias}.items():
            self.register_buffer(name, value if value is None else value.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        y = x.flatten(1).unflatten(1, (self.groups, -1)) if self.groups else x
        y = F.layer_norm(y, self.shape, self.ones, None, self.eps)
        y = y.reshape(x.shape) if self.groups else y
        y = y if self.weight is None else y * self.weight
        return y if self.bias is None else y + self.bias


def _stored(norm: Op, name: str, position: int) -> Any:
    value = norm.option(name, position)
    return norm.at(value).constant if isinstance(value, fx.Node) else value


def _has_stored_gains(norm: Op) -> bool:
    sources = [norm.at(node) for node in norm.node.all_input_nodes[1:]]
    is_bare = norm.module is None and (gains := _stored(norm, "weight", 2)) is not None and bool((gains == 1).all())
    is_done = norm.kind == "layer_norm" and is_bare and norm.option("bias", 3) is None
    return not is_done and not norm.is_constant and all(source.is_constant for source in sources)


@rule(op(nn.LayerNorm, nn.GroupNorm, F.group_norm).where(_has_stored_gains)("norm"))
def split_off_gains(norm: Op) -> Replace:
    """The kernel would round them to one grid. As a depthwise conv, each has a scale of its own."""
    weight, bias, eps = _stored(norm, "weight", 2), _stored(norm, "bias", 3), norm.option("eps", 4, 1e-5)
    if norm.kind == "layer_norm":
        return Replace(_BareNorm(tuple(norm.option("normalized_shape", 1)), 0, eps, weight, bias), inline=True)
    groups, (_, *sizes) = norm.option("num_groups", 1), norm.shape or ()
    weight, bias = (x if x is None else x.reshape(-1, *[1] * (len(sizes) - 1)) for x in (weight, bias))
    return Replace(_BareNorm((torch.Size(sizes).numel() // groups,), groups, eps, weight, bias), inline=True)


def _why_not(found: Op) -> str | None:
    if len(found.shape or ()) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if not found.shape or not found.operands or not isinstance(found.operands[0], fx.Node):
        return None
    source = found.at(found.operands[0]).shape or ()
    if found.kind == "pad" and found.option("mode", 2) == "circular":
        return "there is no circular padding"
    if isinstance(layer := found.module, QuantLayer):
        if (inputs := layer.precision.input_scheme) and inputs.bits not in (8, 16):
            return f"activations have 8 or 16 bits, not {inputs.bits}"
        return "there is no circular padding" if layer.geometry.padding_mode == "circular" else None
    if found.kind == "max_pool" and set(per_axis(found.option("dilation", 4, 1), 1)) != {1}:
        return "a max pool takes no dilation"
    if found.kind == "adaptive_avg_pool" and any(size % count for size, count in zip(source, found.shape, strict=True)):
        return f"an adaptive pool needs equal windows, and {source[2:]} to {found.shape[2:]} has none"
    if found.kind == "avg_pool" and found.option("ceil_mode", 4) and _overhangs(found, source):
        return "the HTP counts wrongly where the window of an average pool overhangs, as `ceil_mode` lets it"
    return None


def _overhangs(pool: Op, source: tuple[int, ...]) -> bool:
    rank, kernel = len(source) - 2, pool.option("kernel_size", 1)
    settings = (
        per_axis(each, rank) for each in (kernel, pool.option("stride", 2) or kernel, pool.option("padding", 3, 0))
    )
    axes = zip(source[2:], (pool.shape or ())[2:], *settings, strict=True)
    return any((count - 1) * step + window > size + 2 * pad for size, count, window, step, pad in axes)


QNN = Target(
    "qnn",
    rules=(
        *GATE_RULES,
        split_off_gains,
        affine_as_conv,
        spell_out_activation,
        quantize_numbers,
        expose_slopes,
        pad_as_function,
    ),
    kernels={
        **{kind: [Kernel(inputs, _WEIGHTS) for inputs in _ACTIVATIONS] for kind in LAYER_KINDS},
        **{kind: [Kernel(inputs) for inputs in _ACTIVATIONS] for kind in _OWN_RANGE},
        "resize": [Kernel(inputs, output="same", fuses=()) for inputs in _ACTIVATIONS],
    },
    allows_float=False,
    why_not=_why_not,
)
