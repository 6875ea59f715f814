"""Huawei's Ascend, as AMCT's files describe it: each layer quantizes its own input, and gives floats."""

from fxquant.targets.kernel import layer_kernels
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target

ASCEND = Target(
    "ascend",
    runtime="ascend",
    kernels=dict.fromkeys(LAYER_KINDS, layer_kernels(symmetric=True)),
    scales_channels_freely=False,
    layers_own_quantizers=True,
)
"""The target `"ascend"`: Huawei's Ascend NPUs. Each layer quantizes its own input, and returns floats."""
