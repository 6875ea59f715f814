"""OpenVINO on the CPU. It fuses any activation, per-channel product and quantizer into the conv before them."""

from fxquant.targets.kernel import BETWEEN_KERNELS, X86_PAIR_LIMIT, layer_kernels
from fxquant.targets.target import Target

OPENVINO = Target(
    "openvino",
    runtime="openvino",
    kernels={
        **dict.fromkeys(("conv", "linear"), layer_kernels(pair_limit=X86_PAIR_LIMIT, pairs_span_positions=False)),
        **dict.fromkeys(("depthwise_conv", "conv_transpose"), layer_kernels()),
        **dict.fromkeys(("add", "concat", "avg_pool", "adaptive_avg_pool", "mean"), BETWEEN_KERNELS),
    },
    scales_channels_freely=True,
)
"""The target `"openvino"`: OpenVINO on a CPU. Activation functions stay float, and OpenVINO fuses them into convs."""
