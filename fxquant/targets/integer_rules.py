"""Rules for runtimes without float ops. They decompose norms and rarer ops into convs and plain arithmetic."""

import operator
from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxquant.graph.ops import Op
from fxquant.patterns import Replace, op, rule
from fxquant.targets import formulas
from fxquant.targets.affine import affine_as_conv, has_one_input
from fxquant.targets.elementwise import decompose_scaled_elu, split_extreme
from fxquant.targets.moves import pad_by_concat
from fxquant.targets.norms import (
    decompose_group_norm,
    decompose_instance_norm,
    decompose_layer_norm,
    decompose_normalize,
)
from fxquant.targets.resampling import decompose_odd_average_pool, decompose_odd_resizing
from fxquant.targets.roots import bound_inverse_root, decompose_power, multiply_by_inverse_root

_PAD_MODES = {
    "ConstantPad": "constant",
    "ZeroPad": "constant",
    "ReflectionPad": "reflect",
    "ReplicationPad": "replicate",
}
_PADS = {getattr(nn, f"{name}{rank}d"): mode for name, mode in _PAD_MODES.items() for rank in (1, 2, 3)}


class _Formula(nn.Module):
    """Calls `function` on its input, and on `weight` if there is one."""

    def __init__(self, function: Callable[..., Tensor], weight: Tensor | None = None) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("weight", weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) if self.weight is None else self.function(x, self.weight)


@rule(op(nn.SiLU, nn.Hardsigmoid).where(lambda found: not found.is_constant)("act"))
def decompose_activation(act: Op) -> Replace:
    """`GATE_RULES` take these activations where they follow a conv. This rule takes the rest."""
    return Replace(_Formula(formulas.silu if act.kind == "silu" else formulas.hardsigmoid), inline=True)


@rule(op(nn.PReLU).where(lambda found: found.module is not None)("act"))
def expose_slopes(act: Op) -> Replace:
    """As an operand, the slopes are rounded as the runtime holds them."""
    return Replace(_Formula(F.prelu, act.module.weight.detach().clone()), inline=True)


@rule(op(operator.truediv).where(has_one_input)("quotient"))
def divide_by_product(quotient: Op) -> Replace | None:
    divisor = quotient.operands[1]
    stored = quotient.at(divisor).constant if isinstance(divisor, fx.Node) else None
    if not isinstance(stored, Tensor) or quotient.node.kwargs.get("rounding_mode"):
        return None
    return Replace(_Formula(operator.mul, 1 / stored), inline=True)


@rule(op(*_PADS)("pad"))
def pad_as_function(pad: Op) -> Replace:
    value = getattr(pad.module, "value", None)  # Only a constant padding has one.
    function = partial(F.pad, pad=pad.module.padding, mode=_PADS[pad.spelling], value=value)
    return Replace(_Formula(function), inline=True)


INTEGER_RULES = (
    decompose_layer_norm,
    decompose_group_norm,
    decompose_instance_norm,
    decompose_normalize,
    multiply_by_inverse_root,
    bound_inverse_root,
    affine_as_conv,
    decompose_activation,
    expose_slopes,
    divide_by_product,
    decompose_power,
    split_extreme,
    pad_as_function,
    pad_by_concat,
    decompose_scaled_elu,
    decompose_odd_average_pool,
    decompose_odd_resizing,
)
"""Rules that write norms and rarer ops in terms of a small table. List them last in a target's `rules`.

| Op | Becomes | Needs kernels for |
|---|---|---|
| a BatchNorm behind no layer; a product or sum with a constant for each channel | a 1x1 conv | `depthwise_conv` |
| LayerNorm, GroupNorm, InstanceNorm, `F.normalize` | their arithmetic | `mean`, `sum`, `sub`, `add`, `mul`, `rsqrt` |
| SiLU and Hardsigmoid behind no conv, a square, a division by a constant | products | `mul`, `add`, `sigmoid` |
| `nn.PReLU`, the padding modules, `x.max(dim)[0]` | `F.prelu`, `F.pad`, `amax` | `prelu`, `amax` |
"""
