"""The oldest release of TensorRT whose parser reads a file. The facts are from the changelog of onnx-tensorrt."""

from typing import NamedTuple

import onnx_ir as ir

from fxquant.export.onnx.constants import constant

OLDEST_RELEASE = (10, 1)
"""The checker's rules are those of this release's parser."""
_ADDED_IN = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (10, 4)),
    "STFT": (10, 5),
    "GroupNormalization": (10, 9),  # Earlier releases take its gains by group, as opsets before 21 have them.
    "Attention": (10, 14),
    **dict.fromkeys(("RMSNormalization", "RotaryEmbedding", "TensorScatter"), (10, 15)),
}
_COMPUTED_AXES = {
    "Slice": (3, (10, 3)),
    "Pad": (3, (10, 4)),
    "Squeeze": (1, (10, 7)),
    "Unsqueeze": (1, (10, 7)),
    "CumSum": (1, (10, 8)),
}
"""For each op, which input holds its axes, and from which release they need not be constant."""


class Need(NamedTuple):
    release: tuple[int, int]
    cause: str
    """The op that needs it. It is empty for `OLDEST_RELEASE`."""

    @property
    def number(self) -> str:
        return ".".join(map(str, self.release))


def need_of(graph: ir.Graph) -> Need:
    needs = (Need(release, node.op_type) for node in graph.all_nodes() if (release := _release_of(node)))
    return max(needs, default=Need(OLDEST_RELEASE, ""))


def _release_of(node: ir.Node) -> tuple[int, int] | None:
    if node.op_type in _COMPUTED_AXES:
        place, release = _COMPUTED_AXES[node.op_type]
        axes = node.inputs[place] if place < len(node.inputs) else None
        return release if axes is not None and ir.convenience.get_const_tensor(axes) is None else None
    if node.op_type == "Pow":
        base, exponent = map(_is_integer, node.inputs)
        return (10, 12) if base else (10, 8) if exponent else None
    if node.op_type == "ScatterND" and "reduction" in node.attributes:  # Earlier releases reject even "none".
        return 10, 9
    if node.op_type == "Einsum":
        terms = (node.attributes.get_string("equation") or "").partition("->")[0].replace(" ", "").split(",")
        has_ellipsis_or_diagonal = any(len(set(term)) < len(term) for term in terms)
        return (10, 12) if has_ellipsis_or_diagonal else None
    return _ADDED_IN.get(node.op_type)


def _is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def suit_older_releases(graph: ir.Graph) -> None:
    """Write a few nodes in an equal form that every release reads."""
    for node in graph.all_nodes():
        if node.op_type == "ScatterND" and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]
        elif node.op_type == "TopK":  # It must sort, which is right for a caller that takes any order too.
            node.attributes.pop("sorted", None)
        elif node.op_type == "Pow":
            _make_exponent_float(graph, node)


def _make_exponent_float(graph: ir.Graph, power: ir.Node) -> None:
    base, exponent = power.inputs
    stored = ir.convenience.get_const_tensor(exponent) if exponent else None
    if base and exponent and base.dtype == ir.DataType.FLOAT and _is_integer(exponent) and stored is not None:
        power.replace_input_with(1, constant(graph, f"{exponent.name}.float", stored.numpy().astype("float32")))
