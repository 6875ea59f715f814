"""TensorRT with explicit quantizers. A layer reads codes and gives floats, and the builder fuses what follows it."""

from fxquant.errors import ConfigError
from fxquant.formats import IntFormat, Scheme
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.targets.kernel import Kernel
from fxquant.targets.target import Target

_E4M3 = FLOAT8_FORMATS["fp8_e4m3"]
_INT8, _FP8 = Scheme(IntFormat(8, signed=True), symmetric=True), Scheme(_E4M3)
_INT8_WEIGHTS = Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True)
_NOT_PARSED = ("MaxUnpool", "max_unpool", "unique", "det", "multinomial", "bernoulli")


def _layer_kernels(pair_limit: int | None = None) -> tuple[Kernel, ...]:
    """Only a repair takes the last."""
    on_int8 = Kernel(_INT8, _INT8_WEIGHTS, "float", pair_limit=pair_limit)
    return on_int8, Kernel(_FP8, Scheme(_E4M3, "channel"), "float"), Kernel(output="float")


def _why_not(op: Op) -> str | None:
    if op.kind.rstrip("123d") in _NOT_PARSED or op.kind in _NOT_PARSED:
        raise ConfigError(f"the target 'tensorrt' cannot run `{op.name}`, even in float: it has no {op.kind}")
    if not isinstance(op.module, QuantLayer):
        return None
    precision = op.module.precision
    if precision.is_narrow or not any(kernel.completed(precision) for kernel in _layer_kernels()[:-1]):
        return (
            f"it takes 'w8a8' and 'fp8_e4m3', both symmetric, and not {precision}. An override can keep a layer 'float'"
        )
    return None


TENSORRT = Target(
    "tensorrt",
    runtime="tensorrt",
    kernels={
        # With the pair limit, the file is right in ONNX Runtime too, where most people try it first.
        **dict.fromkeys(("conv", "linear"), _layer_kernels(pair_limit=128)),
        **dict.fromkeys(("depthwise_conv", "conv_transpose"), _layer_kernels()),
        "add": [Kernel(inputs, output="float", joins_conv=True) for inputs in (_INT8, _FP8)],
    },
    why_not=_why_not,
)
