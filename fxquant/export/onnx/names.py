"""Names the dimensions of an ONNX graph after the user's labels."""

import re

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from fxquant.export.interface import Interface

_ROUNDED_DOWN = re.compile(r"\b(\d+)\*\(+([a-z]\d+)//\1\)\)")


def name_dimensions(model: ir.Model, interface: Interface) -> None:
    """A size that follows from the labels is written as a formula in them. Any other is named after its output."""
    graph, labels = model.graph, dict[str, str]()
    for value, dims in zip(graph.inputs, interface.free, strict=True):
        labels |= {str(value.shape[axis]): label for axis, label in dims.items() if value.shape}
    symbol, counts = re.compile(r"\b[a-z]\d+\b"), dict[str, str]()

    def exactly(match: re.Match[str]) -> str:
        return match[0] if interface.step(labels.get(match[2], "")) % int(match[1]) else match[2]

    def named(dim: int | ir.SymbolicDim, fallback: str | None) -> int | str | None:
        text = _ROUNDED_DOWN.sub(exactly, str(dim))
        if isinstance(dim, int) or text in labels:
            return dim if isinstance(dim, int) else labels[text]
        if (found := symbol.findall(text)) and labels.keys() >= set(found):
            return symbol.sub(lambda match: labels[match[0]], text)
        return counts.setdefault(text, fallback) if fallback and dim.value else fallback

    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *inner]):
        if value.shape is not None:
            stem = value.name if value in graph.outputs else None
            value.shape = ir.Shape([named(dim, stem and f"{stem}_dim{axis}") for axis, dim in enumerate(value.shape)])
    NameFixPass()(model)
