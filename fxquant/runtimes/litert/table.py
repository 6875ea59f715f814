"""LiteRT's int8 operators, which its CPU kernels, its delegates and Arm's Ethos-U all take.

An elementwise op needs one entry in `UNARY` or `BINARY`, and nothing else. Any other op needs a kernel in `LITERT`, and
a writer in `operators.py`, `pools.py` or `moves.py`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from fxquant.graph.op_table import Trait
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.runtimes.litert.builtin import MAXIMUM, MINIMUM, Builtin
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.int8 import INT8_ACTIVATIONS, INT8_WEIGHTS
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import FixedRange, Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target
from fxquant.targets.windows import is_dilated, padding_of, pool_windows, rounds_size, why_uneven

_MOST_AXES = 6
ADAPTIVE_MAX_POOLS = ("AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
LOG_SOFTMAXES = ("log_softmax", "LogSoftmax")

_OWN_RANGE = Kernel(INT8_ACTIVATIONS)
_SAME_RANGE = Kernel(INT8_ACTIVATIONS, output="same", fuses=())


def _fixed_range(scale: float, zero_point: int) -> Kernel:
    """LiteRT prescribes the grid of these results."""
    return Kernel(INT8_ACTIVATIONS, output=FixedRange(scale, zero_point), fuses=())


class Elementwise(NamedTuple):
    """All that the planner and the writer need to know of an elementwise op."""

    builtin: Builtin
    kernel: Kernel = _OWN_RANGE
    options: Callable[[Op], dict[str, Any]] = lambda op: {}
    """Gives the fields of the operator's options, under their names in the schema."""


def _fusing(op: Op) -> dict[str, Any]:
    """An operator with this field can take over a clip that follows it."""
    return {"fusedActivationFunction": "NONE"}


UNARY = {
    "abs": Elementwise(Builtin("ABS", 2, "Abs")),
    "elu": Elementwise(Builtin("ELU", 1)),
    "exp": Elementwise(Builtin("EXP", 2, "Exp")),
    "gelu": Elementwise(
        Builtin("GELU", 2, "Gelu"), options=lambda op: {"approximate": op.option("approximate") == "tanh"}
    ),
    "hardswish": Elementwise(Builtin("HARD_SWISH", 1, "HardSwish")),
    "leaky_relu": Elementwise(
        Builtin("LEAKY_RELU", 2, "LeakyRelu"), options=lambda op: {"alpha": op.option("negative_slope")}
    ),
    "rsqrt": Elementwise(Builtin("RSQRT", 2)),
    "sigmoid": Elementwise(Builtin("LOGISTIC", 2), _fixed_range(1 / 256, -128)),
    "tanh": Elementwise(Builtin("TANH", 2), _fixed_range(1 / 128, 0)),
}
BINARY = {
    "add": Elementwise(Builtin("ADD", 2, "Add"), options=_fusing),
    "sub": Elementwise(Builtin("SUB", 2, "Sub"), options=_fusing),
    "mul": Elementwise(Builtin("MUL", 2, "Mul"), options=_fusing),
    "maximum": Elementwise(MAXIMUM, _SAME_RANGE),
    "minimum": Elementwise(MINIMUM, _SAME_RANGE),
}
"""Each of these ops has `Trait.BINARY` in the op table."""


def why_not(op: Op) -> str | None:
    if op.shape is None or op.kind == "output":
        return None
    if not op.is_float:
        return "it is no float tensor, and the file holds only quantized ones"
    if op.writes_in_place:
        return "it writes into a tensor that other ops read"
    if len(op.shape) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    source = op.source.shape if op.source and op.source.shape else ()
    if isinstance(op.module, QuantLayer):
        return _why_not_layer(op, source)
    if op.has(Trait.SPATIAL) or op.kind in ADAPTIVE_MAX_POOLS:
        return _why_not_pool(op, source, op.shape)
    if op.spelling is operator.getitem and source and not _has_plain_indices(op):
        return "only slices and single indices can pick from a tensor"
    if op.kind == "div" and _is_tensor(op, op.operands[1]):
        return "only a constant can divide"
    if op.has(Trait.ARITHMETIC) and (op.node.kwargs.get("alpha", 1) != 1 or op.node.kwargs.get("rounding_mode")):
        return "it takes no `alpha` and no `rounding_mode`"
    if op.kind == "matmul" and min(len(op.at(node).shape or ()) for node in op.operands) < 2:
        return "both sides of a matmul need two axes or more"
    if op.kind in ("clamp", "hardtanh") and any(_is_tensor(op, node) for node in op.node.all_input_nodes[1:]):
        return "only numbers can be bounds"
    if op.kind in ("softmax", *LOG_SOFTMAXES) and op.option("dim") is None:
        return "a softmax needs its `dim`"
    if op.kind == "elu" and op.option("alpha") != 1:
        return "ELU takes only alpha=1"
    return None


def _is_tensor(op: Op, argument: object) -> bool:
    return isinstance(argument, fx.Node) and op.at(argument).shape is not None


def _has_plain_indices(op: Op) -> bool:
    given = op.node.args[1]
    indices = given if isinstance(given, tuple) else (given,)
    return not any(isinstance(index, list) or _is_tensor(op, index) for index in indices)


def _why_not_layer(op: Op, source: tuple[int, ...]) -> str | None:
    geometry = op.module.geometry
    if geometry.kernel and len(source) != len(geometry.kernel) + 2:
        return "a conv needs a batch axis"
    if len(geometry.kernel) == 3 and geometry.is_transposed:
        return "a 3-D conv cannot be transposed"
    return None


def _why_not_pool(op: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    is_adaptive = op.kind in ("adaptive_avg_pool", *ADAPTIVE_MAX_POOLS)
    if source[:2] != result[:2]:
        return "a pool needs a batch axis"
    if is_adaptive and set(result[2:]) == {1}:
        return None
    if len(source) not in (3, 4):
        return "only a global pool takes more than two axes"
    if is_adaptive:
        return why_uneven(source, result)
    if op.kind == "resize":
        return _why_not_resize(op, source, result)
    if op.kind == "max_pool":
        return "a max pool takes no dilation" if is_dilated(op) else None
    return _why_not_average_pool(op, source, result)


def _why_not_average_pool(op: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    if op.option("divisor_override"):
        return "an average pool takes no `divisor_override`"
    if len(op.node.all_input_nodes) > 1:  # Its window comes from a size, which only the writer knows.
        return None
    windows = pool_windows(op.option, source, result)
    if op.option("count_include_pad"):
        windows = [window.padded(window.before, window.before) for window in windows]
    return None if padding_of(windows) else "an average pool leaves out padding only where `SAME` would put it"


def _why_not_resize(op: Op, source: tuple[int, ...], result: tuple[int, ...]) -> str | None:
    mode = op.option("mode")
    if mode not in ("nearest", "nearest-exact", "linear", "bilinear"):
        return f"there is no {mode} resizing"
    if op.option("antialias") or rounds_size(op, source, result):
        return "resizing takes no `antialias`, and only a `scale_factor` that gives a whole size"
    return None


_NOISE_FOR_SPEED = 4.0
"""Each SiLU's gain costs a pass over its tensor, and EfficientNet-B0 needs only a few of them."""

LITERT = Target(
    "litert",
    runtime="litert",
    rules=(*GATE_RULES, *INTEGER_RULES),
    kernels={
        **dict.fromkeys(LAYER_KINDS, Kernel(INT8_ACTIVATIONS, INT8_WEIGHTS)),
        **{kind: entry.kernel for kind, entry in (UNARY | BINARY).items()},
        **dict.fromkeys(("div", "neg", "matmul", "mean", "sum", "adaptive_avg_pool"), _OWN_RANGE),
        **dict.fromkeys(("relu6", "hardtanh", "clamp", "prelu"), _OWN_RANGE),
        **dict.fromkeys(("concat", "stack", "avg_pool", "resize", "amax", *ADAPTIVE_MAX_POOLS), _SAME_RANGE),
        "softmax": _fixed_range(1 / 256, -128),
        **dict.fromkeys(LOG_SOFTMAXES, _fixed_range(1 / 16, 127)),
    },
    allows_float=False,
    joins_outputs_in_float=True,
    why_not=why_not,
    noise_for_speed=_NOISE_FOR_SPEED,
)
