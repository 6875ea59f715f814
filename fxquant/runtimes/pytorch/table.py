"""PyTorch's exported programs and AOTInductor packages.

Between two layers they compute in float, so a quantizer there would cost passes over memory and save nothing. Only
the inputs of layers are quantized, and a SiLU stays one operator.
"""

from fxquant.runtimes.onnxruntime.table import ONNXRUNTIME
from fxquant.targets.kernel import X86_PAIR_LIMIT, layer_kernels
from fxquant.targets.target import Target

PYTORCH = Target(
    "pytorch",
    runtime="pytorch",
    kernels={
        "conv": layer_kernels(pair_limit=X86_PAIR_LIMIT),
        **dict.fromkeys(("depthwise_conv", "conv_transpose"), layer_kernels()),
        "linear": ONNXRUNTIME.kernels["linear"],
    },
    scales_channels_freely=True,
    stores_integers=True,
)
"""The target `"pytorch"`: `.pt2` programs and AOTInductor packages. Only the inputs of layers are quantized."""
