"""Qualcomm's Hexagon NPU (HTP), through ONNX Runtime's QNN provider: unsigned activations of 8 or 16 bits."""

from torch import fx

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.runtimes.qnn.rules import normalize_as_layer_norm, quantize_numbers, split_off_gains
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import (
    affine_as_conv,
    expose_slopes,
    pad_as_function,
    spell_out_activation,
    square_by_product,
)
from fxquant.targets.kernel import Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target
from fxquant.targets.windows import per_axis, pool_windows, rounds_size

_ACTIVATIONS = [Scheme(IntFormat(bits, signed=False)) for bits in (8, 16)]
_WEIGHTS = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_MOST_AXES = 5
# fmt: off
_OWN_RANGE = (
    "add", "sub", "mul", "div", "matmul", "concat", "stack", "mean", "sum",
    "avg_pool", "adaptive_avg_pool", "layer_norm", "abs", "exp", "sqrt", "maximum", "minimum",
    "relu6", "hardtanh", "clamp", "leaky_relu", "prelu", "elu", "gelu",
    "hardswish", "sigmoid", "tanh", "softmax", "log_softmax", "LogSoftmax", "amax",
)
# fmt: on


def _why_not(found: Op) -> str | None:
    if len(found.shape or ()) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if not found.shape or not found.operands or not isinstance(found.operands[0], fx.Node):
        return None
    source = found.at(found.operands[0]).shape or ()
    if found.kind == "pad" and found.option("mode", 2) == "circular":
        return "there is no circular padding"
    if isinstance(layer := found.module, QuantLayer):
        if (inputs := layer.precision.input_scheme) and inputs.bits not in (8, 16):
            return f"activations have 8 or 16 bits, not {inputs.bits}"
        return "there is no circular padding" if layer.geometry.padding_mode == "circular" else None
    if found.kind == "max_pool" and set(per_axis(found.option("dilation", 4, 1), 1)) != {1}:
        return "a max pool takes no dilation"
    if found.kind == "max_pool" and len(source) == _MOST_AXES:
        return "a max pool has one or two dimensions"
    is_smooth = found.kind == "resize" and not found.option("mode", 3, "nearest").startswith(("nearest", "area"))
    if is_smooth and not found.option("align_corners", 4) and rounds_size(found.option, source, found.shape):
        return "a resizing that interpolates takes only a `scale_factor` that gives a whole size"
    if found.kind == "adaptive_avg_pool" and any(size % count for size, count in zip(source, found.shape, strict=True)):
        return f"an adaptive pool needs equal windows, and {source[2:]} to {found.shape[2:]} has none"
    if found.kind == "avg_pool" and found.option("ceil_mode", 4) and _overhangs(found, source):
        return "the HTP counts wrongly where the window of an average pool overhangs, as `ceil_mode` lets it"
    return None


def _overhangs(pool: Op, source: tuple[int, ...]) -> bool:
    return any(window.after > window.before for window in pool_windows(pool.option, source, pool.shape or ()))


QNN = Target(
    "qnn",
    runtime="qnn",
    rules=(
        *GATE_RULES,
        split_off_gains,
        normalize_as_layer_norm,
        affine_as_conv,
        spell_out_activation,
        square_by_product,
        quantize_numbers,
        expose_slopes,
        pad_as_function,
    ),
    kernels={
        **{kind: [Kernel(inputs, _WEIGHTS) for inputs in _ACTIVATIONS] for kind in LAYER_KINDS},
        **{kind: [Kernel(inputs) for inputs in _ACTIVATIONS] for kind in _OWN_RANGE},
        "resize": [Kernel(inputs, output="same", fuses=()) for inputs in _ACTIVATIONS],
    },
    pair_limit=128,  # so that the file is right on a CPU too
    allows_float=False,
    why_not=_why_not,
)
