"""Rules that decompose gated activations, for runtimes that have no integer kernel for them.

Files of format 1 name these rules, so the functions keep their names.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.equalization.reach import reach_of
from fxquant.graph.layers import Geometry
from fxquant.nn import ChannelGain, QuantLayer
from fxquant.patterns import Op, Replace, mul, op, rule

_FLOORS = {"hardswish": -3.0, "silu": -8.0}
"""Below these inputs, Hardswish is zero and SiLU is within 0.003 of zero."""


def _is_plain_conv(found: Op) -> bool:
    geometry: Geometry = found.module.geometry
    return bool(geometry.kernel) and not geometry.is_transposed and found.module.precision.is_integer


quantized_conv = op(QuantLayer, ChannelGain).where(_is_plain_conv)


def _can_carry_factors(tensor: Op, conv: Op) -> bool:
    reach = reach_of(tensor, conv.module.geometry.channel_axis)
    return reach is not None and len(reach.sources) == 1


class _Gated(nn.Module):
    """`x * squash(x)`. The `gate` undoes any equalization of x, which the product then carries on."""

    def __init__(self, gate: nn.Module | None, is_hard: bool) -> None:
        super().__init__()
        self.gate, self.is_hard = gate, is_hard

    def forward(self, x: Tensor) -> Tensor:
        gate = x if self.gate is None else self.gate(x)
        return x * (F.hardsigmoid(gate) if self.is_hard else torch.sigmoid(gate))


@rule(quantized_conv("conv") >> op(nn.SiLU, nn.Hardswish)("act"))
def spell_out_gate(conv: Op, act: Op) -> list[Replace]:
    is_hard = act.kind == "hardswish"
    needs_gate = is_hard or _can_carry_factors(act, conv)
    conv.module.output_floor = _FLOORS[act.kind]
    gated = _Gated(ChannelGain(conv.module) if needs_gate else None, is_hard)
    return [Replace(conv.module, [conv]), Replace(gated, [act], inline=True)]


@rule(quantized_conv("conv") >> op(nn.Hardsigmoid)("act"))
def fold_hardsigmoid(conv: Op, act: Op) -> list[Replace]:
    """`hardsigmoid(x) = clamp((x + 3) / 6, 0, 1)`, and the conv takes over all but the clamp."""
    conv.module.output_shift += 3
    conv.module.output_factors *= 6
    return [Replace(conv.module, [conv]), Replace(nn.Hardtanh(0.0, 1.0), [act])]


@rule(quantized_conv("conv") >> op(nn.Sigmoid)("gate") >> mul("product"))
def add_excitation_gain(conv: Op, gate: Op, product: Op) -> Replace | None:
    """A squeeze-excite gate makes the channels uneven again. A gain on the small gate tensor can even them out."""
    is_pooled = gate.shape is not None and set(gate.shape[2:]) == {1}
    if not is_pooled or not _can_carry_factors(gate, conv):
        return None
    return Replace(nn.Sequential(nn.Sigmoid(), ChannelGain(conv.module)), [gate])


GATE_RULES = (add_excitation_gain, spell_out_gate, fold_hardsigmoid)
"""Rules that decompose a SiLU or a Hardswish behind a conv, and fold a Hardsigmoid into its conv.

They need kernels for `mul`, `sigmoid` and depthwise convs. Equalization can pass through the results, but not through
a kernel for SiLU or Hardswish. Without equalization, a MobileNetV3 loses most of its accuracy.
"""
