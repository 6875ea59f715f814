"""Names the dimensions of an ONNX graph after the user's labels."""

import re

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from fxquant.export.interface import Interface

# The exporter calls a dynamic size `s0` or `u1`, for example, and writes `32*((s0//32))` where a size is rounded down.
_SYMBOL = re.compile(r"\b[a-z]\d+\b")
_ROUNDED_DOWN = re.compile(r"\b(?P<step>\d+)\*\(+(?P<symbol>[a-z]\d+)//(?P=step)\)\)")


def name_dimensions(model: ir.Model, interface: Interface) -> None:
    """A size that follows from the labels is written as a formula in them. Any other is named after its output."""
    graph = model.graph
    labels: dict[str, str] = {}  # The keys are the exporter's names for the sizes of the inputs.
    for value, dims in zip(graph.inputs, interface.free, strict=True):
        if value.shape:
            labels |= {str(value.shape[axis]): label for axis, label in dims.items()}
    fallback_of: dict[str, str] = {}  # Outputs with the same unknown size get the same name for it.

    def without_needless_rounding(match: re.Match[str]) -> str:
        declared_step = interface.step(labels.get(match["symbol"], ""))
        return match["symbol"] if declared_step % int(match["step"]) == 0 else match[0]

    def named(dim: int | ir.SymbolicDim, fallback: str | None) -> int | str | None:
        if isinstance(dim, int):
            return dim
        text = _ROUNDED_DOWN.sub(without_needless_rounding, str(dim))
        if text in labels:
            return labels[text]
        symbols = _SYMBOL.findall(text)
        if symbols and all(symbol in labels for symbol in symbols):
            return _SYMBOL.sub(lambda match: labels[match[0]], text)
        if fallback and dim.value:
            return fallback_of.setdefault(text, fallback)
        return fallback

    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *inner]):
        if value.shape is not None:
            output_name = value.name if value in graph.outputs else None
            value.shape = ir.Shape(
                [
                    named(dim, f"{output_name}_dim{axis}" if output_name else None)
                    for axis, dim in enumerate(value.shape)
                ]
            )
    NameFixPass()(model)
