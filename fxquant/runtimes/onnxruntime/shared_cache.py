"""Rewrites a causal file so that its KV cache can be one buffer, which each token adds to in place.

That needs `GroupQueryAttention`. It is faster only for a caller that binds past and present to the same memory, as
onnxruntime-genai does, and slower for any other. It also refuses a batch that adds several tokens to a cache.
"""

from contextlib import suppress
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from fxquant.export.onnx.constants import integers
from fxquant.runtimes.onnxruntime.tuning.rotary import SWAP_HEADS, joined_heads, source_of, split_heads

_WIDTH_STEP = 8  # The kernel takes only heads whose width is a multiple of this.
_LENGTH_AXIS = 2


class _Unsuitable(Exception):
    """The graph uses its cache in some way that the kernel does not."""


def share_cache(model: ir.Model) -> bool:
    """Rewrite `model` in place. If this returns False, the model is of no use any more."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs}
    keys, values = graph.outputs[1::2], graph.outputs[2::2]
    tape = ir.tape.Tape()
    # The buffer is longer than its tokens, so the lengths must come from the mask.
    total = tape.op("Shape", [inputs["attention_mask"]], {"start": 1})
    cached = tape.op("Sub", [total, tape.op("Shape", [inputs["input_ids"]], {"start": 1})])
    batch = tape.op("Shape", [inputs["input_ids"]], {"end": 1})
    # Padding counts as tokens here, and the model's own mask hides it.
    last_places = tape.op("Expand", [tape.op("Sub", [total, integers(graph, [1])]), batch])
    lengths = [tape.op("Cast", [x], {"to": ir.DataType.INT32}) for x in (last_places, tape.op("Squeeze", [total]))]
    graph.insert_before(graph[0], tape.nodes)
    try:
        for pair in zip(keys, values, strict=True):
            for present in pair:
                _read_length_from(present, total)
                _read_length_from(_required(source_of(present, "Concat")).inputs[0], cached)
            _fuse_attention(graph, *pair, lengths)
    except _Unsuitable:
        return False
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return True


def _required(found: Any) -> Any:
    if not found:
        raise _Unsuitable
    return found


def _read_length_from(cache: ir.Value, length: ir.Value) -> None:
    for node in cache.consumers():
        if node.op_type == "Shape":
            axes = range(4)[node.attributes.get_int("start", 0) : node.attributes.get_int("end", 4)]
            if _LENGTH_AXIS in axes:
                _required(len(axes) == 1)
                node.outputs[0].replace_all_uses_with(length)


def _only_reader(value: ir.Value, kind: str) -> Any:
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return _required(len(readers) == 1 and readers[0].op_type == kind and readers[0])


def _zeroed_and_joined(result: ir.Value, channels: int) -> ir.Value:
    """The result with its heads joined again, after attention.py has zeroed each query that sees no key.

    In a causal model such a query is padding, which no token reads. So the kernel's own result can stand for this.
    """

    def swapped(value: ir.Value) -> ir.Value:
        swap = _only_reader(value, "Transpose")
        _required(list(swap.attributes.get_ints("perm", ())) == SWAP_HEADS)
        return swap.outputs[0]

    zeroing = _only_reader(swapped(result), "Mul")
    factor = _required(source_of(zeroing.inputs[1], "Transpose"))
    _required(source_of(factor.inputs[0], "ReduceMax"))
    joined = _only_reader(swapped(swapped(zeroing.outputs[0])), "Reshape").outputs[0]
    shape = _required(zeroing.outputs[0].shape)
    _required(not shape.has_unknown_dim() and joined.shape == ir.Shape([*shape[:2], channels]))
    return joined


def _fuse_attention(graph: ir.Graph, keys: Any, values: Any, lengths: list[ir.Value]) -> None:
    """Match what attention.py writes for a mask. Where heads share their keys, Reshapes lie around both products."""
    joins = [keys.producer(), values.producer()]
    pasts = [join.inputs[0] for join in joins]
    _required(all(len(join.inputs) == 2 and _only_reader(join.inputs[0], "Concat") for join in joins))
    _, key_heads, _, width = pasts[0].shape
    _required(pasts[0].shape == pasts[1].shape and width % _WIDTH_STEP == 0)

    first, second = _only_reader(keys, "FusedMatMul"), _only_reader(values, "MatMul")
    is_grouped = bool(source_of(second.inputs[0], "Reshape"))

    def before(value: Any) -> Any:
        return _required(source_of(value, "Reshape")).inputs[0] if is_grouped else value

    softmax = _required(source_of(before(second.inputs[0]), "Softmax"))
    logits, bias = _required(source_of(softmax.inputs[0], "Add")).inputs
    _required(before(logits) is first.outputs[0] and first.inputs[1] is keys and second.inputs[1] is values)
    query = before(first.inputs[0])
    last = _only_reader(second.outputs[0], "Reshape") if is_grouped else second
    new = [query, *(join.inputs[1] for join in joins)]
    _required(all(x.shape and len(x.shape) == 4 for x in (*new, bias)))

    tape = ir.tape.Tape()
    inputs = [*(joined_heads(graph, tape, x) for x in new), *pasts, *lengths, None, None, None, bias]
    heads = query.shape[1]
    attributes = {"num_heads": heads, "kv_num_heads": key_heads, "scale": first.attributes.get_float("alpha")}
    joined, *presents = tape.op_multi_out("GroupQueryAttention", inputs, attributes, num_outputs=3, domain=first.domain)
    result = split_heads(graph, tape, joined, heads, width)
    for present in (keys, values):
        _required(all(node.op_type != "Shape" or not node.outputs[0].uses() for node in present.consumers()))
        present.shape = ir.Shape([*present.shape[:_LENGTH_AXIS], "present_sequence_length", width])
    graph.insert_after(last, tape.nodes)
    with suppress(_Unsuitable):  # This saves three nodes in each layer, and the graph is right without it.
        _zeroed_and_joined(last.outputs[0], heads * width).replace_all_uses_with(joined)
    last.outputs[0].replace_all_uses_with(result)
    for old, present in zip((keys, values), presents, strict=True):
        present.type, present.shape, present.name, old.name = old.type, old.shape, old.name, f"{old.name}.unused"
        graph.outputs[graph.outputs.index(old)] = present
