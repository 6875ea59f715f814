"""Joins the two parts of a decoder into Optimum's merged file, in which an If chooses between first and later steps.

A later step reads the keys and values of cross-attention where the caller keeps them. Any graph without the If would
copy them for each token, which for Whisper takes as long as all the rest. Both branches share the weights.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.integrations.transformers.encoder_decoder import SWITCH

_PAST, _PRESENT = "past_key_values", "present"
_LARGEST_OWN = 256  # A branch has its own copy of a constant up to this size, since fusions look for those nearby.


def merged_decoder(projection: ir.Model, step: ir.Model) -> ir.Model:
    """The first step reads none of the past inputs, since callers guess the shapes of those empty tensors."""
    inputs = {str(value.name): _like(value, str(value.name)) for value in step.graph.inputs}
    pasts = {name: value for name, value in inputs.items() if name.startswith(_PAST)}
    names = ["logits", *(name.replace(_PAST, _PRESENT) for name in pasts)]
    switch = ir.val(SWITCH, ir.DataType.BOOL, [1])
    imports = {**projection.opset_imports, **step.opset_imports}
    graph = ir.Graph([*inputs.values(), switch], [], nodes=[], opset_imports=imports, name="decoder")

    first = _Branch("first", graph, inputs["input_ids"])
    first.inline("projection", projection.graph, inputs)
    start = {name: first.results.get(name.replace(_PAST, _PRESENT)) or first.empty(x) for name, x in pasts.items()}
    first.inline("step", step.graph, inputs | start)

    later = _Branch("later", graph, inputs["input_ids"])
    later.inline("step", step.graph, inputs)
    for name, value in pasts.items():
        if ".encoder." in name:
            later.results[name.replace(_PAST, _PRESENT)] = later.empty(value)
            value.shape = _with_length(value, "past_encoder_sequence_length")

    outputs = [_like(first.results[name], name) for name in names]
    for output in outputs:
        if ".encoder." in str(output.name):
            output.shape = _with_length(output, "present_encoder_sequence_length")
    branches = {"then_branch": later.returning(names), "else_branch": first.returning(names)}
    graph.append(ir.node("If", [switch], branches, outputs=outputs, name="first_or_later_step"))
    graph.outputs.extend(outputs)
    model = ir.Model(
        graph, ir_version=step.ir_version, producer_name=step.producer_name, metadata_props=dict(step.metadata_props)
    )
    RemoveUnusedNodesPass()(model)
    return model


def loosen_past_shapes(model: ir.Model, heads: int, width: int) -> None:
    """Optimum makes its empty caches with these sizes, which it works out from the config, and not always rightly."""
    for value in model.graph.inputs:
        if str(value.name).startswith(_PAST) and value.shape:
            batch, own_heads, length, own_width = value.shape
            if (own_heads, own_width) != (heads, width):
                value.shape = ir.Shape([batch, None, length, None])


class _Branch:
    """One side of the If. `results` holds the outputs of the graphs that were inlined, by their names there."""

    def __init__(self, name: str, outer: ir.Graph, input_ids: ir.Value) -> None:
        self._graph = ir.Graph([], [], nodes=[], name=name)
        self._outer = outer
        self._batch = self._add("Shape", [input_ids], f"{name}.batch", {"end": 1})
        self.results: dict[str, ir.Value] = {}

    def inline(self, part: str, source: ir.Graph, inputs: dict[str, ir.Value]) -> None:
        copy = source.clone()
        prefix = f"{self._graph.name}.{part}"
        self.results |= {str(value.name): value for value in copy.outputs}
        copy.outputs.clear()
        for value in copy.inputs:
            value.replace_all_uses_with(inputs[str(value.name)])
        for name, value in copy.initializers.items():
            tensor: Any = value.const_value
            if tensor.size > _LARGEST_OWN:
                value.replace_all_uses_with(_stored(self._outer, f"{part}.{name}", tensor))
            else:
                value.replace_all_uses_with(_stored(self._graph, f"{prefix}.{name}", tensor))
        for node in copy.all_nodes():
            node.name = f"{prefix}.{node.name}"
            for value in node.outputs:
                if value.name:  # An optional output that is left out has an empty name.
                    value.name = f"{prefix}.{value.name}"
        nodes = list(copy)
        copy.remove(nodes)
        self._graph.extend(nodes)

    def empty(self, past: ir.Value) -> ir.Value:
        """A cache like `past`, with no tokens."""
        name = f"{self._graph.name}.empty.{past.name}"
        _, heads, _, width = list(past.shape or ())
        sizes = _stored(self._graph, f"{name}.sizes", ir.tensor(np.array([heads, 0, width], np.int64)))
        result = self._add(
            "ConstantOfShape", [self._add("Concat", [self._batch, sizes], f"{name}.shape", {"axis": 0})], name
        )
        result.type, result.shape = past.type, _with_length(past, 0)
        return result

    def returning(self, names: list[str]) -> ir.Graph:
        self._graph.outputs.extend(self.results[name] for name in names)
        return self._graph

    def _add(self, kind: str, inputs: list[ir.Value], name: str, attributes: Any = None) -> ir.Value:
        node = ir.node(kind, inputs, attributes, outputs=[ir.Value(name=name)], name=name)
        self._graph.append(node)
        return node.outputs[0]


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.Value(name=name, type=value.type, shape=value.shape and value.shape.copy())


def _with_length(cache: ir.Value, length: int | str) -> ir.Shape:
    batch, heads, _, width = list(cache.shape or ())
    return ir.Shape([batch, heads, length, width])


def _stored(graph: ir.Graph, name: str, tensor: Any) -> ir.Value:
    if name not in graph.initializers:
        value = ir.Value(name=name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor)
        graph.register_initializer(value)
    return graph.initializers[name]
