"""Which operations leave quantized values on their grid."""

import operator

from torch import fx

from fxquant.graph.ops import Op

_MOVES_VALUES = ("identity", "dropout", "reshape", "transpose", "max_pool", "relu")


def keeps_grid(op: Op) -> bool:
    """Whether, in eval mode, `op` only picks, moves or zeroes the values of its first operand."""
    if not op.operands or not isinstance(op.operands[0], fx.Node) or op.node.meta.get("writes"):
        return False
    if op.node.meta.get("dtype") != op.operands[0].meta.get("dtype") or not op.is_float:
        return False
    if op.kind == "resize":
        return op.option("mode", 3, "nearest") == "nearest"
    if op.kind == "pad":
        return not op.option("value", 3)
    if op.kind == "dropout":
        return op.module is not None or op.option("training", 2, True) is not True
    return op.kind in _MOVES_VALUES or op.spelling is operator.getitem
