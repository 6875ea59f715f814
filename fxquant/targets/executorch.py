"""ExecuTorch with XNNPACK. An integer kernel gives integers, and all else computes in float inside the delegate."""

from fxquant.formats import IntFormat, Scheme
from fxquant.targets.kernel import Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.onnxruntime import GATE_RULES
from fxquant.targets.target import Target

_INT8 = Scheme(IntFormat(8, signed=True))
_WEIGHTS = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_ON_INTEGERS = ("add", "sub", "mul", "adaptive_avg_pool", "mean", "sigmoid", "tanh", "hardswish", "gelu", "leaky_relu")

EXECUTORCH = Target(
    "executorch",
    rules=GATE_RULES,
    kernels={
        **dict.fromkeys(LAYER_KINDS, (Kernel(_INT8, _WEIGHTS), Kernel(output="float"))),
        **dict.fromkeys(_ON_INTEGERS, Kernel(_INT8, optional=True)),
        "concat": Kernel(_INT8, output="same", optional=True),
    },
    scales_channels_freely=False,
)
