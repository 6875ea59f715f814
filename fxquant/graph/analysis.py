"""Running a graph node by node, and noting each node's shape and memory."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.graph.calls import Call
from fxquant.graph.dataflow import ancestors
from fxquant.graph.module import fetch
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import storage_id, version_of

Values = dict[str, Any]
"""Node values by node name, so that copies of a graph can share them."""
Watcher = Callable[[fx.Node, Any], None]


def bind(graph: fx.GraphModule, call: Call) -> Values:
    bound = inspect.signature(type(graph).forward).bind(graph, *call.args, **call.kwargs)
    bound.apply_defaults()
    return {
        node.name: bound.arguments[str(node.target).lstrip("*")] for node in graph.graph.find_nodes(op="placeholder")
    }


def arguments(graph: fx.GraphModule, node: fx.Node, values: Values) -> tuple[Any, Any]:
    return _read(node.args, graph, values), _read(node.kwargs, graph, values)


def _read(argument: Any, graph: fx.GraphModule, values: Values) -> Any:
    """This is no closure, since a recursive closure is a cycle that keeps `values` alive until a full collection."""
    if isinstance(argument, fx.Node):
        return value_of(graph, argument, values)
    if isinstance(argument, dict):  # The containers of fx are immutable, which the callee may not expect.
        return {key: _read(item, graph, values) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*_read((argument.start, argument.stop, argument.step), graph, values))
    if isinstance(argument, (list, tuple)):
        items = [_read(item, graph, values) for item in argument]
        return items if isinstance(argument, list) else tuple(items)
    return argument


def evaluate(graph: fx.GraphModule, node: fx.Node, values: Values) -> Any:
    if node.op == "placeholder":
        return values[node.name]
    if node.op == "get_attr":
        return fetch(graph, str(node.target))
    args, kwargs = arguments(graph, node, values)
    if node.op == "output":
        return args[0]
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    function = node.target if callable(node.target) else fetch(graph, node.target)
    return function(*args, **kwargs)


def value_of(graph: fx.GraphModule, node: fx.Node, values: Values) -> Any:
    """The value of a node that has run. Stored tensors are not among `values`, and are fetched from the graph."""
    return fetch(graph, str(node.target)) if node.op == "get_attr" else values[node.name]


class Segment:
    """Consecutive nodes. `run` maps the values that are alive before them to the values alive after, plus `kept`."""

    def __init__(self, nodes: Iterable[fx.Node], kept: Collection[fx.Node] = ()) -> None:
        self.nodes = list(nodes)
        self._dying: dict[fx.Node, list[str]] = {node: [] for node in self.nodes}
        for value in {source for node in self.nodes for source in (node, *node.all_input_nodes)}:
            last_reader = max(value.users, default=value)
            if last_reader in self._dying and value.op != "output" and value not in kept:
                self._dying[last_reader].append(value.name)

    def run(
        self, graph: fx.GraphModule, values: Values, watch: Watcher | None = None, evaluate: Any = evaluate
    ) -> Values:
        values = dict(values)
        for node in self.nodes:
            result = evaluate(graph, node, values)
            if node.op != "get_attr":
                values[node.name] = result
            if watch:
                watch(node, result)
            for name in self._dying[node]:
                values.pop(name, None)
        return values


def run(graph: fx.GraphModule, call: Call, watch: Watcher | None = None, evaluate: Any = evaluate) -> Any:
    """What `graph.forward` returns, showing each node's value to `watch`."""
    values = Segment(graph.graph.nodes).run(graph, bind(graph, call), watch, evaluate)
    return values[graph.graph.output_node().name]


def watching(watchers: Mapping[fx.Node, Callable[[Any], None]]) -> Watcher:
    def watch(node: fx.Node, value: Any) -> None:
        if node in watchers:
            watchers[node](value)

    return watch


def storage_of(tensor: Tensor) -> int:
    return storage_id(tensor) if tensor.layout == torch.strided else id(tensor)


def annotate(graph: fx.GraphModule, example: Call) -> None:
    """Record in each node's `meta` its `shape` and `dtype`, and the memory that it views and writes.

    `bases` names the nodes that allocated the memory of the value; `writes` names those whose memory it changes.
    """

    def step(graph: fx.GraphModule, node: fx.Node, values: Values) -> Any:
        inputs = [
            (source, tensor, version_of(tensor))
            for source in node.all_input_nodes
            for tensor in tensors_in(value_of(graph, source, values))
        ]
        result = evaluate(graph, node, values)
        owners = {storage_of(tensor): source.meta["bases"] for source, tensor, _ in inputs}
        bases = [owners.get(storage_of(tensor), {node.name}) for tensor in tensors_in(result)]
        written = [source.meta["bases"] for source, tensor, version in inputs if version_of(tensor) != version]
        node.meta.update(bases=frozenset().union(*bases), writes=frozenset().union(*written))
        is_tensor = isinstance(result, Tensor)
        node.meta.update(shape=tuple(result.shape) if is_tensor else None, dtype=result.dtype if is_tensor else None)
        return result

    example.dry_run(graph, lambda *args, **kwargs: run(graph, Call(args, kwargs), evaluate=step))


def constant_value(graph: fx.GraphModule, argument: Any) -> Any:
    """Evaluate an argument whose nodes are all constant. A parameter comes back as itself."""

    def compute(node: fx.Node) -> Any:
        values: Values = {}
        with torch.no_grad():
            for source in ancestors(node):
                values[source.name] = evaluate(graph, source, values)
        return values[node.name]

    return fx.node.map_arg(argument, compute)
