"""Pools with `ceil_mode`, as pools with more padding at the end.

Runtimes disagree with torch on whether a last window that starts in the padding counts, and ONNX Runtime's integer
kernel divides a window that overhangs by its full size.
"""

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.qdq import constant
from fxquant.targets.windows import ceil_padding


def pad_for_ceil_mode(graph: ir.Graph) -> None:
    for node in list(graph):
        options = node.attributes
        if node.op_type == "AveragePool" and not any(options.get_ints("pads") or ()):
            options.pop("count_include_pad", None)  # it changes nothing here, but the HTP's 3-D pool is wrong with it
        if node.op_type not in ("AveragePool", "MaxPool") or not options.get_int("ceil_mode"):
            continue
        kernel = np.array(options.get_ints("kernel_shape"))
        rank = len(kernel)
        strides, dilations = (np.array(options.get_ints(name) or [1] * rank) for name in ("strides", "dilations"))
        before = np.array(options.get_ints("pads") or [0] * rank)[:rank]
        spans = (kernel - 1) * dilations + 1
        after = np.array(list(map(ceil_padding, before, spans, strides)))
        if node.op_type == "MaxPool" and ((after == before + strides - 1).all() or (after >= kernel).any()):
            continue  # no window can start in the padding, or ONNX Runtime would not take so much padding
        if _fits(node, before, spans, strides):
            del options["ceil_mode"]
            continue
        if options.get_int("count_include_pad") and before.any():  # torch counts the padding, but not the overhang
            widths = np.array([0, 0, *before] * 2, np.int64)
            padding = ir.node("Pad", [node.inputs[0], constant(graph, f"{node.name}.pads", widths)])
            graph.insert_before(node, padding)
            node.replace_input_with(0, padding.outputs[0])
            before, after = 0 * before, after - before
        options["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *after.tolist()])
        del options["ceil_mode"]
        options.pop("count_include_pad", None)


def _fits(pool: ir.Node, padding: np.ndarray, spans: np.ndarray, strides: np.ndarray) -> bool:
    """Whether the sizes are fixed, and such that there is nothing to round."""
    shape = pool.inputs[0] and pool.inputs[0].shape
    if not shape or not all(isinstance(size, int) for size in shape[2:]):
        return False
    return not ((np.array(shape[2:]) + 2 * padding - spans) % strides).any()
