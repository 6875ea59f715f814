"""Gives 16 bits to the decoding of a YOLO's boxes, on a target that would otherwise do it in 8.

In 8 bits a coordinate has 256 values across the picture. That blurs small boxes, although its noise is too small beside
the coordinates for a verdict to show.
"""

from dataclasses import replace

from fxquant.graph.info import info_of
from fxquant.graph.module import Captured
from fxquant.graph.ops import Op, all_ops
from fxquant.nn import QuantLayer
from fxquant.placement.grids import keeps_grid
from fxquant.targets import Target

_REASON = "it decodes the boxes, whose coordinates need more than 256 values"


def widen_box_decoding(model: Captured, target: Target) -> None:
    """The ops that follow take their width from the layer that turns each side's distribution into a distance."""
    info = info_of(model)
    if info.yolo is None or not target.widens_ops:
        return
    for op in all_ops(model):
        layer = op.module
        if not isinstance(layer, QuantLayer) or layer.is_chosen or not _reads_a_softmax(op):
            continue
        inputs = layer.precision.input_scheme
        if inputs and inputs.bits < 16:
            layer.precision = replace(layer.precision, activations=inputs.at_least(16, signed=False).format)
            info.repairs = [*info.repairs, (op.name, str(layer.precision), _REASON)]


def _reads_a_softmax(op: Op) -> bool:
    source = op.source
    while source and keeps_grid(source):
        source = source.source
    return source is not None and source.kind == "softmax"
