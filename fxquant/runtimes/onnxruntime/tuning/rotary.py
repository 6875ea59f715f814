"""Fewer nodes around attention. For one token of a small language model, starting a node costs more than its work."""

from typing import Any

import onnx_ir as ir

from fxquant.export.onnx.constants import integers

SWAP_HEADS = [0, 2, 1, 3]


def fuse_rotary_embeddings(graph: ir.Graph) -> None:
    """Write `x * cos + cat(-x2, x1) * sin` as one node. Its tables hold a row for each token of this call."""
    tables: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}
    for node in list(graph):
        found = _rotation(node)
        if found is None:
            continue
        x, cos, sin = found
        _, heads, _, width = x.shape
        tape = ir.tape.Tape()
        flat = joined_heads(graph, tape, x)
        if (cos, sin) not in tables:
            tables[cos, sin] = _tables(graph, tape, cos, sin, width)
        rotated = tape.op("RotaryEmbedding", [flat, *tables[cos, sin]], {"num_heads": heads}, domain="com.microsoft")
        batch, _, length, _ = x.shape
        rotated.type, rotated.shape = x.type, ir.Shape([batch, length, heads * width])
        result = split_heads(graph, tape, rotated, heads, width)
        ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])


def drop_idle_reshapes(graph: ir.Graph) -> None:
    """A Reshape to the same shape between two Transposes keeps the runtime from cancelling those."""
    for node in list(graph):
        if node.op_type != "Reshape" or not source_of(node.inputs[0], "Transpose"):
            continue
        x: Any = node.inputs[0]
        result = node.outputs[0]
        is_known = x.shape is not None and not x.shape.has_unknown_dim()
        if is_known and x.shape == result.shape and not result.is_graph_output():
            result.replace_all_uses_with(x)


def joined_heads(graph: ir.Graph, tape: ir.tape.Tape, x: Any) -> ir.Value:
    """`[batch, heads, length, width]` as `[batch, length, heads * width]`. Often that is where `x` came from."""
    batch, heads, length, width = x.shape
    swap = source_of(x, "Transpose")
    if swap and list(swap.attributes.get_ints("perm", ())) == SWAP_HEADS:
        split = source_of(swap.inputs[0], "Reshape")
        if split and split.inputs[0].shape == ir.Shape([batch, length, heads * width]):
            return split.inputs[0]
    return tape.op("Reshape", [tape.op("Transpose", [x], {"perm": SWAP_HEADS}), integers(graph, [0, 0, heads * width])])


def split_heads(graph: ir.Graph, tape: ir.tape.Tape, x: ir.Value, heads: int, width: int) -> ir.Value:
    """The inverse of `joined_heads`."""
    return tape.op("Transpose", [tape.op("Reshape", [x, integers(graph, [0, 0, heads, width])])], {"perm": SWAP_HEADS})


def source_of(value: Any, kind: str) -> Any:
    """The node that computes `value`, if it is of this kind."""
    node = value and value.producer()
    return node if node and node.op_type == kind else None


def _rotation(node: Any) -> tuple[Any, Any, Any] | None:
    """`x`, `cos` and `sin`, if `node` is the sum of a rotary embedding."""
    if node.op_type != "Add" or not all(products := [source_of(each, "Mul") for each in node.inputs]):
        return None
    (x, cos), (turned, sin) = (product.inputs for product in products)
    if x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4 or x.shape.has_unknown_dim():
        return None
    batch, heads, length, width = x.shape
    if not isinstance(heads, int) or not isinstance(width, int) or width % 2 or not _is_turned(turned, x):
        return None
    fits = all(table.shape == ir.Shape([batch, 1, length, width]) and _has_equal_halves(table) for table in (cos, sin))
    return (x, cos, sin) if fits else None


def _is_turned(value: Any, x: Any) -> bool:
    """Whether `value` is the negated second half of the last axis of `x`, followed by the first half."""
    join = source_of(value, "Concat")
    if not join or len(join.inputs) != 2 or join.attributes.get_int("axis") not in (-1, 3):
        return False
    negation = source_of(join.inputs[0], "Neg")
    width = x.shape[3]
    is_second_half = negation and _columns(negation.inputs[0], x) == range(width // 2, width)
    return bool(is_second_half) and _columns(join.inputs[1], x) == range(width // 2)


def _columns(value: Any, x: Any) -> range | None:
    """The part of the last axis of `x` that `value` is."""
    cut = source_of(value, "Slice")
    if not cut or cut.inputs[0] is not x:
        return None
    tensors: list[Any] = [each and ir.convenience.get_const_tensor(each) for each in cut.inputs[1:]]
    if len(tensors) != 4 or any(tensor is None or tensor.size != 1 for tensor in tensors):
        return None
    start, end, axis, step = (int(tensor.numpy().item()) for tensor in tensors)
    return range(x.shape[3])[start:end:step] if axis in (-1, 3) else None


def _has_equal_halves(table: Any) -> bool:
    """The kernel reads only the first half of each row. So the angles must be `cat(angles, angles)`."""
    node = table.producer()
    if node is None:
        return False
    if node.op_type == "Concat":
        is_last_axis = node.attributes.get_int("axis") in (-1, len(table.shape or ()) - 1)
        return is_last_axis and len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if node.op_type == "Mul":
        factor = ir.convenience.get_const_tensor(node.inputs[1])
        return factor is not None and factor.size == 1 and _has_equal_halves(node.inputs[0])
    keeps_last_axis = node.op_type == "Unsqueeze" and table.shape and table.shape[-1] != 1
    return bool(keeps_last_axis or node.op_type in ("Cos", "Sin")) and _has_equal_halves(node.inputs[0])


def _tables(graph: ir.Graph, tape: ir.tape.Tape, cos: ir.Value, sin: ir.Value, width: int) -> list[ir.Value]:
    """The row of each token, and the two tables."""
    first_half = [integers(graph, [each]) for each in (0, width // 2, 1)]
    rows = [tape.op("Reshape", [table, integers(graph, [-1, width])]) for table in (cos, sin)]
    halves = [tape.op("Slice", [each, *first_half]) for each in rows]
    count = tape.op("Squeeze", [tape.op("Shape", [halves[0]], {"end": 1})])
    indices = tape.op("Range", [integers(graph, 0), count, integers(graph, 1)])
    batch_and_length = tape.op("Gather", [tape.op("Shape", [cos]), integers(graph, [0, 2])])
    return [tape.op("Reshape", [indices, batch_and_length]), *halves]
