"""LiteRT's operators on int8 and int16.

An elementwise op needs one entry in `UNARY` or `BINARY`, or its kind in `TABULATED`, and nothing else. Any other op
needs a kernel in `LITERT`, and a writer in `operators.py`, `pools.py`, `moves.py`, `integers.py` or `lookups.py`.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fxquant.formats import IntFormat, Scheme
from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.nn import QuantLayer
from fxquant.runtimes.litert import builtin
from fxquant.runtimes.litert.builtin import Builtin
from fxquant.runtimes.litert.rules import cast_integers
from fxquant.targets.device_rules import RULES_WITHOUT_FLOAT
from fxquant.targets.gates import GATE_RULES
from fxquant.targets.int8 import INT8_ACTIVATIONS, INT8_WEIGHTS
from fxquant.targets.integer_rules import INTEGER_RULES
from fxquant.targets.kernel import CLIPS, FixedRange, Kernel
from fxquant.targets.kinds import LAYER_KINDS
from fxquant.targets.target import Target
from fxquant.targets.windows import is_dilated, padding_of, pool_windows, rounds_size, why_uneven

_MOST_AXES = 6
ADAPTIVE_MAX_POOLS = ("AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
LOG_SOFTMAXES = ("log_softmax", "LogSoftmax")

INT16_ACTIVATIONS = Scheme(IntFormat(16, signed=True), symmetric=True)
_INT16_UNIT_RANGE = FixedRange(1 / 32768, 0)
"""On int16, this is the grid of a sigmoid, a tanh and a softmax."""

_OWN_RANGE = Kernel(INT8_ACTIVATIONS)
_SAME_RANGE = Kernel(INT8_ACTIVATIONS, output="same", fuses=())


def _fixed_range(scale: float, zero_point: int) -> Kernel:
    """LiteRT prescribes the grid of these results."""
    return Kernel(INT8_ACTIVATIONS, output=FixedRange(scale, zero_point), fuses=())


def _in_both_widths(kernel: Kernel) -> tuple[Kernel, Kernel]:
    output = _INT16_UNIT_RANGE if isinstance(kernel.output, FixedRange) else kernel.output
    return kernel, replace(kernel, inputs=INT16_ACTIVATIONS, output=output)


class Elementwise(NamedTuple):
    """All that the planner and the writer need to know of an elementwise op."""

    builtin: Builtin
    kernel: Kernel = _OWN_RANGE
    options: Callable[[Op], dict[str, Any]] = lambda op: {}
    """Gives the fields of the operator's options, under their names in the schema."""

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return _in_both_widths(self.kernel) if self.builtin.version16 else (self.kernel,)


def _fusing(op: Op) -> dict[str, Any]:
    """An operator with this field can take over a clip that follows it."""
    return {"fusedActivationFunction": "NONE"}


UNARY = {
    "abs": Elementwise(Builtin("ABS", 2, "Abs", 3)),
    "elu": Elementwise(Builtin("ELU", 1)),
    "exp": Elementwise(Builtin("EXP", 2, "Exp", 2)),
    "gelu": Elementwise(
        Builtin("GELU", 2, "Gelu", 1), options=lambda op: {"approximate": op.option("approximate") == "tanh"}
    ),
    "hardswish": Elementwise(Builtin("HARD_SWISH", 1, "HardSwish")),
    "leaky_relu": Elementwise(
        Builtin("LEAKY_RELU", 1, "LeakyRelu", 2), options=lambda op: {"alpha": op.option("negative_slope")}
    ),
    "log": Elementwise(Builtin("LOG", 2, None, 2)),
    "rsqrt": Elementwise(builtin.RSQRT),
    "sqrt": Elementwise(Builtin("SQRT", 2, None, 2)),
    "sigmoid": Elementwise(Builtin("LOGISTIC", 2, None, 3), _fixed_range(1 / 256, -128)),
    "tanh": Elementwise(Builtin("TANH", 2, None, 3), _fixed_range(1 / 128, 0)),
}
BINARY = {
    "add": Elementwise(builtin.ADD, options=_fusing),
    "sub": Elementwise(builtin.SUB, options=_fusing),
    "mul": Elementwise(builtin.MUL, options=_fusing),
    "maximum": Elementwise(builtin.MAXIMUM, _SAME_RANGE),
    "minimum": Elementwise(builtin.MINIMUM, _SAME_RANGE),
}
"""Each of these ops has `Trait.BINARY` in the op table."""
# fmt: off
TABULATED = (
    "mish", "softplus", "selu", "celu", "CELU", "softsign", "Softsign", "logsigmoid", "LogSigmoid", "sin", "cos", "erf",
    "log1p", "log2", "log10", "expm1", "pow",
)
# fmt: on
"""LiteRT has no integer operator for these functions, so the file looks their results up, by the 8-bit input."""

COMPARISONS = {
    "eq": builtin.EQUAL,
    "ne": builtin.NOT_EQUAL,
    "gt": builtin.GREATER,
    "ge": builtin.GREATER_EQUAL,
    "lt": builtin.LESS,
    "le": builtin.LESS_EQUAL,
}
LOGICAL = {
    **dict.fromkeys(("invert", "logical_not", "bitwise_not"), builtin.LOGICAL_NOT),
    **dict.fromkeys(("and_", "logical_and", "bitwise_and"), builtin.LOGICAL_AND),
    **dict.fromkeys(("or_", "logical_or", "bitwise_or"), builtin.LOGICAL_OR),
}
INTEGER_ARITHMETIC = {"add": builtin.ADD, "sub": builtin.SUB, "mul": builtin.MUL}
ARG_REDUCTIONS = {"argmax": builtin.ARG_MAX, "argmin": builtin.ARG_MIN}
CASTS = (*sorted(kinds_with(Trait.CAST)), "long", "int", "bool", "byte", "short")
EMBEDDINGS = ("Embedding", "quant_embedding")
_SELECTIONS = ("where", "masked_fill")
_MOVES_OF_ANY_TYPE = Trait.IDENTITY | Trait.RESHAPE | Trait.TRANSPOSE | Trait.SLICE | Trait.REPEAT
_LONG_INTEGERS = (torch.int32, torch.int64)


def why_not(op: Op) -> str | None:
    if op.shape is None or op.kind == "output":
        return None
    if op.writes_in_place:
        return "it writes into a tensor that other ops read"
    if len(op.shape) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if not op.is_float and (reason := _why_not_integers(op)):
        return reason
    source = op.source.shape if op.source and op.source.shape else ()
    if isinstance(op.module, QuantLayer):
        return _why_not_layer(op, source)
    if op.has(Trait.SPATIAL) or op.kind in ADAPTIVE_MAX_POOLS:
        return _why_not_pool(op, source, op.shape)
    if op.spelling is operator.getitem and source:
        return _why_not_index(op)
    if op.kind in TABULATED and (op.source is None or len(op.node.all_input_nodes) > 1):
        return "it takes one tensor, and its other arguments must be numbers"
    if op.kind in EMBEDDINGS and (getattr(op.module, "mode", None) or getattr(op.module, "max_norm", None)):
        return "an embedding takes no bags and no `max_norm`"
    if op.has(Trait.ARITHMETIC) and (op.node.kwargs.get("alpha", 1) != 1 or op.node.kwargs.get("rounding_mode")):
        return "it takes no `alpha` and no `rounding_mode`"
    if op.kind == "matmul" and min(len(op.at(node).shape or ()) for node in op.operands) < 2:
        return "both sides of a matmul need two axes or more"
    if op.kind in ("clamp", "hardtanh") and any(_is_tensor(op, node) for node in op.node.all_input_nodes[1:]):
        return "a clamp's bounds must be numbers, not tensors"
    if op.kind in ("softmax", *LOG_SOFTMAXES) and op.option("dim") is None:
        return "a softmax needs its `dim`"
    if op.kind == "elu" and op.option("alpha") != 1:
        return "ELU takes only alpha=1"
    return None


def _is_tensor(op: Op, argument: object) -> bool:
    return isinstance(argument, fx.Node) and op.at(argument).shape is not None


def _why_not_integers(op: Op) -> str | None:
    """For an op whose result is an integer or bool tensor."""
    tensors = [each for each in map(op.at, op.node.all_input_nodes) if each.dtype is not None]
    if not tensors or op.has(_MOVES_OF_ANY_TYPE) or op.kind in ("detach", "index_select", *ARG_REDUCTIONS):
        return None
    if op.kind in COMPARISONS:
        return _why_not_comparison(op, tensors)
    if any(each.is_float for each in tensors) and not (op.kind in CASTS and op.source and not op.source.is_float):
        return "only a comparison, `argmax` and `argmin` turn floats into integers"
    if op.kind in (*CASTS, "concat", "stack") or (op.kind in (*LOGICAL, "any", "all") and op.dtype == torch.bool):
        return None
    if op.kind in _SELECTIONS and op.shape and len(op.node.args) + len(op.node.kwargs) == 3:
        return None
    if op.kind in (*INTEGER_ARITHMETIC, "sum", "cumsum") and op.dtype in _LONG_INTEGERS:
        return None
    return f"there is no `{op.kind}` on {op.dtype}"


def _why_not_comparison(op: Op, tensors: list[Op]) -> str | None:
    if op.source is None or op.source.dtype is None:
        return "a comparison takes its tensor first"
    if len({each.is_float for each in tensors}) > 1:
        return "it cannot compare floats with integers"
    fractions = [x for x in (*op.node.args, *op.node.kwargs.values()) if isinstance(x, float) and x % 1]
    if fractions and op.kind in ("eq", "ne") and not op.source.is_float:
        return "an integer never equals a fraction"
    return None


def _why_not_index(op: Op) -> str | None:
    given = op.node.args[1]
    indices = given if isinstance(given, tuple) else (given,)
    picks: list[Any] = [index for index in indices if isinstance(index, list) or _is_tensor(op, index)]
    if not picks:
        return None
    others_are_slices = all(isinstance(index, slice) or index in (None, ...) or index is picks[0] for index in indices)
    if len(picks) > 1 or not others_are_slices:
        return "only one axis can be indexed by a tensor or a list, and the others by slices"
    if isinstance(picks[0], fx.Node):
        is_mask = op.at(picks[0]).dtype not in _LONG_INTEGERS
    else:
        is_mask = any(type(index) is not int for index in picks[0])
    return "indices must be integers, since a boolean mask would decide the result's size" if is_mask else None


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


# fmt: off
_WITH_OWN_RANGE = ("div", "neg", "matmul", "mean", "sum", "adaptive_avg_pool", "relu6", "hardtanh", "clamp", "prelu")
_WITH_SAME_RANGE = (
    "concat", "stack", "avg_pool", "resize", "amax", "index_select",
    *ADAPTIVE_MAX_POOLS, *_SELECTIONS, *COMPARISONS, *ARG_REDUCTIONS,
)
# fmt: on
_NOISE_FOR_SPEED = 4.0
"""Each SiLU's gain costs a pass over its tensor, and EfficientNet-B0 needs only a few of them."""

LITERT = Target(
    "litert",
    runtime="litert",
    rules=(*RULES_WITHOUT_FLOAT, cast_integers, *GATE_RULES, *INTEGER_RULES),
    kernels={
        **dict.fromkeys(LAYER_KINDS, _in_both_widths(Kernel(INT8_ACTIVATIONS, INT8_WEIGHTS))),
        **{kind: entry.kernels for kind, entry in (UNARY | BINARY).items()},
        # Beside an outlier's square, even 16 bits would round the usual terms of a variance to zero.
        "mul": (_OWN_RANGE, Kernel(INT16_ACTIVATIONS, fuses=(*CLIPS, "mean", "sum"))),
        **dict.fromkeys(_WITH_OWN_RANGE, _in_both_widths(_OWN_RANGE)),
        **dict.fromkeys(_WITH_SAME_RANGE, _in_both_widths(_SAME_RANGE)),
        **dict.fromkeys((*EMBEDDINGS, *kinds_with(Trait.CAST)), _in_both_widths(replace(_OWN_RANGE, fuses=()))),
        **dict.fromkeys(TABULATED, _OWN_RANGE),
        "softmax": _in_both_widths(_fixed_range(1 / 256, -128)),
        **dict.fromkeys(LOG_SOFTMAXES, _fixed_range(1 / 16, 127)),
    },
    stores_integers=True,
    widens_ops=True,
    allows_float=False,
    joins_outputs_in_float=True,
    why_not=why_not,
    noise_for_speed=_NOISE_FOR_SPEED,
)
"""The target `"litert"`: LiteRT, and NPU compilers such as Vela. Every op runs on int8 or int16."""
