"""The modules that a student's graph calls: quantized layers, quantizers and per-channel products.

`QuantLayer` stands for every conv and Linear, so read `layer.py` first, and then `weights.py` and `quantizers.py`.
Stored students hold the names of these classes and of their instance attributes, so a rename needs a migration.
"""

from fxquant.nn.blocks import BlockQuantizer, BlockRotation
from fxquant.nn.channels import ChannelClip, ChannelScale, ChannelShift
from fxquant.nn.delayed import DelayedScaling
from fxquant.nn.embedding import QuantEmbedding, RowQuantizer, TiedEmbedding
from fxquant.nn.floor import LogitFloor
from fxquant.nn.gain import ChannelGain
from fxquant.nn.layer import QuantLayer
from fxquant.nn.live_norms import live_norms
from fxquant.nn.own import OwnActivationQuantizer, OwnWeightQuantizer, StartingGrid
from fxquant.nn.quantizers import ActivationQuantizer, DynamicQuantizer, FixedQuantizer, Quantizer, quantizers_off
from fxquant.nn.recurrent import QuantRecurrent
from fxquant.nn.root import InverseRoot
from fxquant.nn.weights import WeightQuantizer

ADDED_AFTER_AN_OP = (ActivationQuantizer, BlockRotation, ChannelScale, ChannelShift)
"""The modules that round or restore an op's result, and that the model itself lacks."""

__all__ = [
    "ActivationQuantizer",
    "BlockQuantizer",
    "BlockRotation",
    "ChannelClip",
    "ChannelGain",
    "ChannelScale",
    "ChannelShift",
    "DelayedScaling",
    "DynamicQuantizer",
    "FixedQuantizer",
    "InverseRoot",
    "LogitFloor",
    "OwnActivationQuantizer",
    "OwnWeightQuantizer",
    "QuantEmbedding",
    "QuantLayer",
    "QuantRecurrent",
    "Quantizer",
    "RowQuantizer",
    "StartingGrid",
    "TiedEmbedding",
    "WeightQuantizer",
    "live_norms",
    "quantizers_off",
]
