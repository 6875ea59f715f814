"""QAT nodes: the modules that a student's graph calls."""

from fxquant.nn.channels import ChannelClip, ChannelScale
from fxquant.nn.delayed import DelayedScaling
from fxquant.nn.layer import QuantLayer
from fxquant.nn.quantizers import ActivationQuantizer, Quantizer, WeightQuantizer, quantizers_off

__all__ = [
    "ActivationQuantizer",
    "ChannelClip",
    "ChannelScale",
    "DelayedScaling",
    "QuantLayer",
    "Quantizer",
    "WeightQuantizer",
    "quantizers_off",
]
