"""TensorRT with explicit quantizers. A layer reads codes and gives floats, and the builder fuses what follows it."""

from dataclasses import replace

import torch

from fxquant.errors import ConfigError
from fxquant.formats import IntFormat, Scheme
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.targets.int8 import INT8_WEIGHTS
from fxquant.targets.kernel import X86_PAIR_LIMIT, Kernel
from fxquant.targets.target import Target

_E4M3 = FLOAT8_FORMATS["fp8_e4m3"]
_INT8 = Scheme(IntFormat(8, signed=True), symmetric=True)
_FP8 = Scheme(_E4M3)
_ON_INT8 = Kernel(_INT8, INT8_WEIGHTS, "float")
_ON_FP8 = Kernel(_FP8, Scheme(_E4M3, "channel"), "float")
_IN_FLOAT = Kernel(output="float")
"""Only a repair takes this kernel."""
_NOT_PARSED = {
    *(f"{name}{rank}d" for name in ("MaxUnpool", "max_unpool") for rank in (1, 2, 3)),
    *("unique", "det", "multinomial", "bernoulli"),
}
_BITWISE = {
    *(f"bitwise_{name}" for name in ("and", "or", "xor", "not", "left_shift", "right_shift")),
    *("and_", "or_", "xor", "invert", "lshift", "rshift"),
}
LARGEST_TOP_K = 3840
"""TensorRT's builder ranks no more values than this, in a top-k or in a sort."""


def _what_it_lacks(op: Op) -> str | None:
    """This spares the long work. An export checks the file itself, and so finds whatever is missed here."""
    if op.kind in _NOT_PARSED:
        return op.kind
    if op.kind in _BITWISE and op.dtype not in (None, torch.bool):
        return "bitwise op on integers"
    if op.kind == "topk" and isinstance(op.option("k"), int) and op.option("k") > LARGEST_TOP_K:
        return f"top-k of more than {LARGEST_TOP_K:,} values"
    return None


def _why_not(op: Op) -> str | None:
    if lacking := _what_it_lacks(op):
        raise ConfigError(f"the target 'tensorrt' cannot run `{op.name}`, even in float: it has no {lacking}")
    if not isinstance(op.module, QuantLayer):
        return None
    precision = op.module.precision
    if precision.is_narrow or not (_ON_INT8.completed(precision) or _ON_FP8.completed(precision)):
        return (
            f"it takes 'w8a8' and 'fp8_e4m3', both symmetric, and not {precision}. An override can keep a layer 'float'"
        )
    return None


TENSORRT = Target(
    "tensorrt",
    runtime="tensorrt",
    kernels={
        # With the pair limit, the file is right in ONNX Runtime too, where most people try it first.
        **dict.fromkeys(("conv", "linear"), (replace(_ON_INT8, pair_limit=X86_PAIR_LIMIT), _ON_FP8, _IN_FLOAT)),
        **dict.fromkeys(("depthwise_conv", "conv_transpose"), (_ON_INT8, _ON_FP8, _IN_FLOAT)),
        "add": [Kernel(inputs, output="float", joins_conv=True) for inputs in (_INT8, _FP8)],
    },
    why_not=_why_not,
)
"""The target `"tensorrt"`: symmetric int8 or FP8 for the inputs of layers, and for the skip input of a residual add."""
