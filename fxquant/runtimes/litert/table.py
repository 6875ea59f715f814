"""LiteRT's int8 operators, which its CPU kernels, its delegates and Arm's Ethos-U all take."""

import operator

from torch import fx

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target
from fxquant.targets.windows import padding_of, per_axis, pool_windows, rounds_size

_INT8 = Scheme(IntFormat(8, signed=True))
_WEIGHTS = Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True)
_MOST_AXES = 6
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "resize")
ADAPTIVE_MAX_POOLS = ("AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
# fmt: off
_OWN_RANGE = (
    "add", "sub", "mul", "div", "neg", "matmul", "mean", "sum", "adaptive_avg_pool", "rsqrt", "abs", "exp",
    "relu6", "hardtanh", "clamp", "leaky_relu", "prelu", "elu", "gelu", "hardswish",
)
_SAME_RANGE = ("concat", "stack", "avg_pool", "resize", "maximum", "minimum", "amax", *ADAPTIVE_MAX_POOLS)
# fmt: on
FIXED_RANGES = {
    "sigmoid": FixedRange(1 / 256, -128),
    "softmax": FixedRange(1 / 256, -128),
    "tanh": FixedRange(1 / 128, 0),
    **dict.fromkeys(("log_softmax", "LogSoftmax"), FixedRange(1 / 16, 127)),
}


def why_not(op: Op) -> str | None:
    if op.shape is None or op.kind == "output":
        return None
    if not op.is_float:
        return "it is no float tensor, and the file holds only quantized ones"
    if op.node.meta.get("writes"):
        return "it writes into a tensor that other ops read"
    if len(op.shape) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    source = op.at(op.operands[0]).shape or () if op.operands and isinstance(op.operands[0], fx.Node) else ()
    if isinstance(op.module, QuantLayer):
        return _why_not_layer(op, source)
    if op.kind in _POOLS or op.kind in ADAPTIVE_MAX_POOLS:
        return _why_not_pool(op, source, op.shape)
    if op.spelling is operator.getitem and source and not all(_is_plain_index(op, each) for each in _indices(op)):
        return "only slices and single indices can pick from a tensor"
    if op.kind == "div" and isinstance(op.operands[1], fx.Node) and op.at(op.operands[1]).shape is not None:
        return "only a constant can divide"
    if op.kind in ("add", "sub", "div") and (
        op.node.kwargs.get("alpha", 1) != 1 or op.node.kwargs.get("rounding_mode")
    ):
        return "it takes no `alpha` and no `rounding_mode`"
    if op.kind == "matmul" and min(len(op.at(node).shape or ()) for node in op.operands) < 2:
        return "both sides of a matmul need two axes or more"
    if op.kind in ("clamp", "hardtanh") and any(op.at(node).shape is not None for node in op.node.all_input_nodes[1:]):
        return "only numbers can be bounds"
    if op.kind in ("softmax", "log_softmax", "LogSoftmax") and op.option("dim", 1) is None:
        return "a softmax needs its `dim`"
    return "ELU takes only alpha=1" if op.kind == "elu" and op.option("alpha", 1, 1) != 1 else None


def _indices(op: Op) -> tuple[object, ...]:
    return index if isinstance(index := op.node.args[1], tuple) else (index,)


def _is_plain_index(op: Op, index: object) -> bool:
    return not isinstance(index, list) and not (isinstance(index, fx.Node) and op.at(index).shape is not None)


def _why_not_layer(op: Op, source: tuple[int, ...]) -> str | None:
    geometry = op.module.geometry
    if geometry.kernel and len(source) != len(geometry.kernel) + 2:
        return "a conv needs a batch axis"
    return "a 3-D conv cannot be transposed" if len(geometry.kernel) == 3 and geometry.is_transposed else None


def _why_not_pool(op: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    if source[:2] != result[:2]:
        return "a pool needs a batch axis"
    if "adaptive" in op.kind.lower() and set(result[2:]) == {1}:
        return None
    if len(source) not in (3, 4):
        return "only a global pool takes more than two axes"
    if "adaptive" in op.kind.lower():
        is_even = not any(size % count for size, count in zip(source[2:], result[2:], strict=True))
        return None if is_even else f"an adaptive pool needs equal windows, and {source[2:]} to {result[2:]} has none"
    if op.kind == "resize":
        return _why_not_resize(op, source, result)
    if op.kind == "max_pool":
        return None if set(per_axis(op.option("dilation", 4, 1), 1)) == {1} else "a max pool takes no dilation"
    if op.option("divisor_override", 6):
        return "an average pool takes no `divisor_override`"
    if len(op.node.all_input_nodes) > 1:  # its window comes from a size
        return None
    windows = pool_windows(op.option, source, result)
    if op.option("count_include_pad", 5, True):
        windows = [window.padded(window.before, window.before) for window in windows]
    return None if padding_of(windows) else "an average pool leaves out padding only where `SAME` would put it"


def _why_not_resize(op: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    if (mode := op.option("mode", 3, "nearest")) not in ("nearest", "nearest-exact", "linear", "bilinear"):
        return f"there is no {mode} resizing"
    if op.option("antialias", 6) or rounds_size(op.option, source, result):
        return "resizing takes no `antialias`, and only a `scale_factor` that gives a whole size"
    return None


LITERT = Target(
    "litert",
    runtime="litert",
    rules=(*GATE_RULES, *INTEGER_RULES),
    kernels={
        **dict.fromkeys(LAYER_KINDS, Kernel(_INT8, _WEIGHTS)),
        **dict.fromkeys(_OWN_RANGE, Kernel(_INT8)),
        **dict.fromkeys(_SAME_RANGE, Kernel(_INT8, output="same", fuses=())),
        **{kind: Kernel(_INT8, output=fixed, fuses=()) for kind, fixed in FIXED_RANGES.items()},
    },
    allows_float=False,
    joins_outputs_in_float=True,
    why_not=why_not,
    noise_for_speed=4.0,
)
