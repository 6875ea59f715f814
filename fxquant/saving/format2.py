"""Format 2 differs from the present one only in the attributes of fxquant's own modules."""

from dataclasses import replace
from typing import Any

from fxquant.formats import PairLimit, Precision
from fxquant.formats.precision import activation_scheme, weight_scheme
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.nn import ChannelGain, Quantizer, QuantLayer, WeightQuantizer
from fxquant.targets import Target


def upgrade(student: Captured) -> None:
    for module in student.modules():
        if isinstance(module, Quantizer):
            set_scheme(module, vars(module).pop("grid"), vars(module).pop("is_symmetric", False))
    for layer in student.modules():
        if isinstance(layer, QuantLayer):
            set_precision(layer, vars(layer).pop("input_grid"))
            layer.__class__ = ChannelGain if vars(layer).pop("is_helper") else type(layer)
        if isinstance(layer, Captured) and (target := info_of(layer).target):
            info_of(layer).target = Target(**vars(target))


def set_scheme(quantizer: Quantizer, grid: Any, is_symmetric: bool) -> None:
    if not isinstance(quantizer, WeightQuantizer):
        quantizer.scheme = activation_scheme(grid)
        return
    scheme, is_shared = weight_scheme(grid), len(quantizer.wts_scales) < len(quantizer.base_steps)
    quantizer.scheme = replace(
        scheme, symmetric=scheme.symmetric or is_symmetric, per="tensor" if is_shared else "channel"
    )
    quantizer.pair_limit = quantizer.pair_limit and PairLimit(
        *quantizer.pair_limit[:2]
    )  # then it ignored a format's gaps


def set_precision(layer: QuantLayer, inputs: Any) -> None:
    scheme = layer.weight_quantizer.scheme
    vars(layer).update(
        _precision=Precision(scheme, activation_scheme(inputs)), scales_before_norm=scheme.per == "tensor"
    )
