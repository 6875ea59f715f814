"""Decomposes only those nodes of a program that the ONNX exporter cannot translate, and each distinct call once.

The exporter calls `run_decompositions`, which traces the whole program twice more, and takes half of an export's time.
That is needed only where one node's meaning depends on others, as when a node writes to a tensor.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from fxquant.export.onnx.layouts import layout_of
from fxquant.internals.patching import patched
from fxquant.internals.torch import (
    compute_sizes_from_inputs,
    is_always_decomposed,
    is_higher_order,
    is_operator,
    make_fx,
    on_values_of,
    promoting_types_by_known_values,
    writes_to_argument,
)

_DETACH_IN_PLACE = torch.ops.aten.detach_.default
"""It follows each constant that the model makes with `torch.tensor`, and changes no value."""


@contextmanager
def decomposing_by_node(program: ExportedProgram) -> Iterator[None]:
    """Inside, `program.run_decompositions` edits the program in place where it can.

    A decomposition may lay its result out otherwise than the operator did. ONNX has no layouts, but a later `view` may
    no longer run in torch, so the exporter must not run the program again.
    """
    trace_again = program.run_decompositions

    def run_decompositions(table: Mapping[Any, Any]) -> ExportedProgram:
        return program if decompose_nodes(program, table) else trace_again(table)

    with patched(program, "run_decompositions", run_decompositions), promoting_types_by_known_values():
        yield


def decompose_nodes(program: ExportedProgram, table: Mapping[Any, Any]) -> bool:
    """False, with nothing edited, for a program that has to be traced as a whole."""
    graph = program.graph
    if not all(map(_stands_alone, graph.nodes)):
        return False
    operators = {node.target for node in graph.nodes if is_operator(node.target)}
    decomposed = {operator for operator in operators if operator in table or is_always_decomposed(operator)}
    computing = [node for node in graph.nodes if node.meta.get("val") is not None]  # The others are assertions.
    calls = {node: _call_key(node) for node in computing if node.target in decomposed}
    examples = {key: node for node, key in calls.items()}
    try:
        with on_values_of(program):
            decompositions = {key: _traced(node, table) for key, node in examples.items()}
    except Exception:  # If the operator is at fault, torch's own attempt gives the error that names its line.
        return False
    if not all(_can_replace(node, decompositions[key]) for key, node in examples.items()):
        return False

    inputs = {node: node.all_input_nodes for node in calls}  # Two inputs may become one node by an earlier edit.
    replacements: dict[fx.Node, fx.Node] = {}
    for node, key in calls.items():
        sources = [replacements.get(source, source) for source in inputs[node]]
        replacements |= _inline(node, decompositions[key], sources)
    for node in graph.find_nodes(op="call_function", target=_DETACH_IN_PLACE):
        node.target = torch.ops.aten.detach.default
    compute_sizes_from_inputs(program)
    graph.eliminate_dead_code()
    results: Any = graph.output_node().args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        spec.arg.name = result.name
    return True


def _stands_alone(node: fx.Node) -> bool:
    """Whether the node only computes a value, whose sizes follow from the sizes of its inputs."""
    if node.op == "get_attr" or is_higher_order(node.target) or node.meta.get("unbacked_bindings"):
        return False
    return not is_operator(node.target) or node.target is _DETACH_IN_PLACE or not writes_to_argument(node.target)


def _call_key(node: fx.Node) -> Any:
    """Equal for calls that have the same decomposition. `repr` tells 1 from 1.0 and from True."""
    inputs = node.all_input_nodes
    arguments = fx.node.map_arg((node.args, node.kwargs), lambda source: f"input {inputs.index(source)}")
    return node.target, repr(arguments), layout_of([source.meta["val"] for source in inputs])


def _traced(node: fx.Node, table: Mapping[Any, Any]) -> fx.Graph:
    """What the node computes, as a graph with a placeholder for each of its inputs."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: values[inputs.index(source)])
        return node.target(*args, **kwargs)  # type: ignore[operator]

    values = [source.meta["val"] for source in inputs]
    # A tracer knows a tensor by its identity, and two inputs may share their `val`.
    return make_fx(call, table)(*(x.detach() if isinstance(x, Tensor) else x for x in values)).graph


def _can_replace(node: fx.Node, decomposition: fx.Graph) -> bool:
    has_list = any(isinstance(source.meta["val"], (tuple, list)) for source in node.all_input_nodes)
    return not has_list and all(map(_stands_alone, decomposition.nodes))  # Each item of a list would be a placeholder.


def _inline(node: fx.Node, decomposition: fx.Graph, sources: list[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Put a copy of the decomposition in the node's place. Returns what now stands for each node that is gone."""
    graph = node.graph
    copies = dict(zip(decomposition.find_nodes(op="placeholder"), sources, strict=True))
    with graph.inserting_before(node):
        for step in decomposition.nodes:
            if step.op == "call_function":
                copies[step] = graph.node_copy(step, copies.__getitem__)
                copies[step].meta = node.meta | {"val": step.meta.get("val")}
    result: Any = fx.node.map_arg(decomposition.output_node().args[0], copies.__getitem__)
    if isinstance(result, fx.Node):
        replacements = {node: result}
    else:  # The program reads each of several results through a `getitem`.
        replacements = {user: result[user.args[1]] for user in node.users}
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
        graph.erase_node(old)
    if node not in replacements:
        graph.erase_node(node)
    return replacements
