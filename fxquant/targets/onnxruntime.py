"""ONNX Runtime on the CPU."""

from fxquant.formats import IntFormat, Scheme
from fxquant.formats.precision import by_token
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.kernel import BETWEEN_KERNELS, Kernel, layer_kernels
from fxquant.targets.target import Target

_ON_INTEGERS = ("add", "mul", "concat", "avg_pool", "adaptive_avg_pool", "mean", "sigmoid", "leaky_relu")
*_ON_FIXED_GRIDS, _IN_FLOAT = layer_kernels(pair_limit=128)
_UINT8, _INT8 = IntFormat(8, signed=False), Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_ON_DYNAMIC_INPUTS = [
    Kernel(each, _INT8, "float", pair_limit=128) for each in (Scheme(_UINT8, dynamic=True), by_token(_UINT8))
]

ONNXRUNTIME = Target(
    "onnxruntime",
    rules=GATE_RULES,
    kernels={
        "conv": layer_kernels("own", pair_limit=128),
        "depthwise_conv": layer_kernels("own"),
        "conv_transpose": layer_kernels(),
        "linear": (*_ON_FIXED_GRIDS, *_ON_DYNAMIC_INPUTS, _IN_FLOAT),
        **dict.fromkeys(_ON_INTEGERS, BETWEEN_KERNELS),
    },
    scales_channels_freely=False,
    stores_integers=True,
)
