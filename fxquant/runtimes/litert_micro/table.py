"""LiteRT's table, less what TFLite Micro lacks."""

from dataclasses import replace

from fxquant.graph.ops import Op
from fxquant.runtimes.litert import table
from fxquant.runtimes.litert.table import LITERT

# fmt: off
_ONLY_INT8 = (
    "gelu", "exp", "log", "sqrt", "div", "amax", "resize", "index_select",
    *table.ARG_REDUCTIONS, *table.EMBEDDINGS,
)
# fmt: on
"""TFLite Micro has no int16 kernel for these. For the first four it has none at all, so they are lookup tables."""
_NOT_ON_INTEGERS = ("cumsum", "sum", "index_select", "where", "masked_fill")
_MOST_AXES = 5


def _why_not(op: Op) -> str | None:
    if reason := table.why_not(op):
        return reason
    if op.shape is None or op.kind == "output":
        return None
    if len(op.shape) > _MOST_AXES:
        return f"it has more than {_MOST_AXES} axes"
    if not op.is_float and op.kind in _NOT_ON_INTEGERS:
        return f"TFLite Micro has no `{op.kind}` on {op.dtype}"
    return None


LITERT_MICRO = replace(
    LITERT,
    name="litert-micro",
    runtime="litert-micro",
    kernels={kind: kernels[:1] if kind in _ONLY_INT8 else kernels for kind, kernels in LITERT.kernels.items()},
    why_not=_why_not,
)
"""The target `"litert-micro"`: the operators of `"litert"` that TFLite Micro has too."""
