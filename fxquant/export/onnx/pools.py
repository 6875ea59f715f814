"""Rewrites pools with `ceil_mode` as pools with more padding at the end.

Runtimes disagree with torch on whether a last window that starts in the padding counts, and ONNX Runtime's integer
kernel divides a window that overhangs by its full size.
"""

import numpy as np
import onnx_ir as ir

from fxquant.export.onnx.constants import constant
from fxquant.targets.windows import ceil_padding


def pad_for_ceil_mode(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "AveragePool" and not any(node.attributes.get_ints("pads") or ()):
            # Without padding this option means nothing, but QNN's 3-D pool gives wrong results with it.
            node.attributes.pop("count_include_pad", None)
        if node.op_type in ("AveragePool", "MaxPool") and node.attributes.get_int("ceil_mode"):
            _replace_ceil_mode(graph, node)


def _replace_ceil_mode(graph: ir.Graph, pool: ir.Node) -> None:
    options = pool.attributes
    kernel = np.array(options.get_ints("kernel_shape"))
    rank = len(kernel)
    strides = np.array(options.get_ints("strides") or [1] * rank)
    dilations = np.array(options.get_ints("dilations") or [1] * rank)
    spans = (kernel - 1) * dilations + 1
    before = np.array(options.get_ints("pads") or [0] * rank)[:rank]
    after = np.array(list(map(ceil_padding, before, spans, strides)))

    if pool.op_type == "MaxPool":
        no_window_starts_in_padding = (after == before + strides - 1).all()
        is_too_much_padding = (after >= kernel).any()  # ONNX Runtime refuses padding as wide as the kernel.
        if no_window_starts_in_padding or is_too_much_padding:
            return
    del options["ceil_mode"]
    if _windows_fit(pool, before, spans, strides):
        return
    if options.get_int("count_include_pad") and before.any():
        # torch counts the padding but not the overhang, so the padding becomes a node of its own.
        widths = np.array([0, 0, *before, 0, 0, *before], np.int64)
        padding = ir.node("Pad", [pool.inputs[0], constant(graph, f"{pool.name}.pads", widths)])
        graph.insert_before(pool, padding)
        pool.replace_input_with(0, padding.outputs[0])
        after = after - before
        before = np.zeros_like(before)
    options["pads"] = ir.AttrInt64s("pads", [*before.tolist(), *after.tolist()])
    options.pop("count_include_pad", None)


def _windows_fit(pool: ir.Node, padding: np.ndarray, spans: np.ndarray, strides: np.ndarray) -> bool:
    """Whether the input's sizes are fixed, and such that `ceil_mode` has nothing to round."""
    shape = pool.inputs[0].shape if pool.inputs[0] else None
    if not shape or not all(isinstance(size, int) for size in shape[2:]):
        return False
    return not ((np.array(shape[2:]) + 2 * padding - spans) % strides).any()
