"""ONNX Runtime on the CPU."""

from fxquant.formats import IntFormat, Scheme
from fxquant.formats.precision import dynamic_schemes
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.kernel import BETWEEN_KERNELS, X86_PAIR_LIMIT, Kernel, layer_kernels
from fxquant.targets.target import Target

DYNAMIC = tuple(dynamic_schemes(IntFormat(8, signed=False)).values())
BY_INPUT, BY_TOKEN, BY_TOKEN_WITH_ZERO = DYNAMIC

_ON_INTEGERS = ("add", "mul", "concat", "avg_pool", "adaptive_avg_pool", "mean", "sigmoid", "leaky_relu")
*_ON_FIXED_GRIDS, _IN_FLOAT = layer_kernels(pair_limit=X86_PAIR_LIMIT)
_INT8 = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_ON_DYNAMIC_INPUTS = [Kernel(each, _INT8, "float", pair_limit=X86_PAIR_LIMIT) for each in DYNAMIC]

ONNXRUNTIME = Target(
    "onnxruntime",
    runtime="onnxruntime",
    rules=GATE_RULES,
    kernels={
        "conv": layer_kernels("own", pair_limit=X86_PAIR_LIMIT),
        "depthwise_conv": layer_kernels("own"),
        "conv_transpose": layer_kernels(),
        "linear": (*_ON_FIXED_GRIDS, *_ON_DYNAMIC_INPUTS, _IN_FLOAT),
        **dict.fromkeys(_ON_INTEGERS, BETWEEN_KERNELS),
    },
    scales_channels_freely=False,
    stores_integers=True,
)
