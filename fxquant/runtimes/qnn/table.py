"""Qualcomm's Hexagon NPU (HTP), through ONNX Runtime's QNN provider: unsigned activations of 8 or 16 bits.

An op that the provider takes in Q/DQ form needs only its kind in `_OWN_RANGE`, and any limits in `_why_not`.
Any other op needs only a rule in `rules.py`, which writes it in terms of those.
"""

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.runtimes.qnn.rules import NARROWING, RULES
from fxquant.targets.kernel import X86_PAIR_LIMIT, Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target
from fxquant.targets.windows import is_dilated, pool_windows, rounds_size, why_uneven

_ACTIVATIONS = [Scheme(IntFormat(bits, signed=False)) for bits in (8, 16)]
_WEIGHTS = Scheme(IntFormat(8, signed=True), "channel", symmetric=True)
_MOST_AXES = 5
# fmt: off
_OWN_RANGE = (
    "add", "sub", "mul", "div", "matmul", "concat", "stack", "mean", "sum",
    "avg_pool", "adaptive_avg_pool", "layer_norm", "abs", "exp", "sqrt", "maximum", "minimum",
    "relu6", "hardtanh", "clamp", "leaky_relu", "prelu", "elu", "gelu",
    "hardswish", "sigmoid", "tanh", "softmax", "log_softmax", "LogSoftmax", "amax",
    "log", "rsqrt",
)
# fmt: on
_SAME_RANGE = ("resize", "where", "index_select")
_FROM_INTEGERS = ("Embedding", *sorted(kinds_with(Trait.CAST)))


def _why_not(found: Op) -> str | None:
    if len(found.shape or ()) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if not found.shape or found.source is None:
        return None
    if isinstance(found.module, QuantLayer):
        return _why_not_layer(found.module)
    if found.kind == "pad" and found.option("mode") == "circular":
        return "there is no circular padding"
    if found.has(Trait.SPATIAL):
        return _why_not_pool(found, found.source.shape or (), found.shape)
    return None


def _why_not_layer(layer: QuantLayer) -> str | None:
    inputs = layer.precision.input_scheme
    if inputs and inputs.bits not in (8, 16):
        return f"activations have 8 or 16 bits, not {inputs.bits}"
    if layer.geometry.padding_mode == "circular":
        return "there is no circular padding"
    return None


def _why_not_pool(found: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    if found.kind == "max_pool":
        if is_dilated(found):
            return "a max pool takes no dilation"
        if len(source) == _MOST_AXES:
            return "a max pool has one or two dimensions"
    elif found.kind == "resize":
        interpolates = not found.option("mode").startswith(("nearest", "area"))
        if interpolates and not found.option("align_corners") and rounds_size(found, source, result):
            return "a resizing that interpolates takes only a `scale_factor` that gives a whole size"
    elif found.kind == "adaptive_avg_pool":
        return why_uneven(source, result)
    elif found.kind == "avg_pool" and found.option("ceil_mode"):
        windows = pool_windows(found.option, source, result)
        if any(window.after > window.before for window in windows):
            return "the HTP counts wrongly where the window of an average pool overhangs, as `ceil_mode` lets it"
    return None


QNN = Target(
    "qnn",
    runtime="qnn",
    rules=RULES,
    kernels={
        **{kind: [Kernel(inputs, _WEIGHTS) for inputs in _ACTIVATIONS] for kind in LAYER_KINDS},
        **{kind: [Kernel(inputs) for inputs in _ACTIVATIONS] for kind in _OWN_RANGE},
        **{kind: [Kernel(inputs, output="same", fuses=()) for inputs in _ACTIVATIONS] for kind in _SAME_RANGE},
        **{kind: [Kernel(inputs, fuses=()) for inputs in _ACTIVATIONS] for kind in _FROM_INTEGERS},
        NARROWING: Kernel(_ACTIVATIONS[0], output="same", fuses=()),
    },
    pair_limit=X86_PAIR_LIMIT,  # With it, the file is right on a CPU too.
    allows_float=False,
    widens_ops=True,
    why_not=_why_not,
)
"""The target `"qnn"`: Qualcomm's HTP, through ONNX Runtime's QNN provider. Every op runs on uint8 or uint16."""
