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
    for module in student.modules():
        if isinstance(module, QuantLayer):
            set_precision(module, vars(module).pop("input_grid"))
            if vars(module).pop("is_helper"):
                module.__class__ = ChannelGain
        if isinstance(module, Captured) and (target := info_of(module).target):
            info_of(module).target = Target(**vars(target))  # This fills in the fields that were added since.


def set_scheme(quantizer: Quantizer, grid: Any, is_symmetric: bool) -> None:
    if not isinstance(quantizer, WeightQuantizer):
        quantizer.scheme = activation_scheme(grid)
        return
    scheme = weight_scheme(grid)
    has_one_scale = len(quantizer.wts_scales) < len(quantizer.base_steps)
    per: Any = "tensor" if has_one_scale else "channel"
    quantizer.scheme = replace(scheme, symmetric=scheme.symmetric or is_symmetric, per=per)
    if quantizer.pair_limit:  # In those days a pair limit ignored the gaps of a format.
        most, run = quantizer.pair_limit[:2]
        quantizer.pair_limit = PairLimit(most, run)


def set_precision(layer: QuantLayer, inputs: Any) -> None:
    """Set the attributes directly, because the layer's own setter may change the scheme or start its scales again."""
    scheme = layer.weight_quantizer.scheme
    vars(layer)["_precision"] = Precision(scheme, activation_scheme(inputs))
    layer.scales_before_norm = scheme.per == "tensor"
