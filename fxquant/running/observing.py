"""Shows the tensors inside a graph to the caller's callbacks, batch by batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import ConfigError, DataError, Error, nearest, summary
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, Scope, join, outside_graphs, regions
from fxquant.graph.ops import Op, all_ops, ops
from fxquant.graph.state import isolated, preserved, rounding_once
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import map_tensors
from fxquant.running.batches import Batches
from fxquant.running.float_runs import redirected

Callback = Callable[[Any], Any]
Place = fx.Node | nn.Module
"""Where a value appears: at a node, or as the result of a module that an opaque module's Python calls."""


def observe(graph: fx.GraphModule, data: Any, callbacks: Mapping[Any, Callback]) -> None:
    """Run `graph` on each batch of `data`, and call each callback with a copy of the tensor that its key computes.

    The graph runs in eval mode and without gradients. A student's quantizers stay as they are, on or off.

    Args:
        graph: a captured model or a student.
        data: any iterable of batches, as for `quantize`.
        callbacks: `{key: callback}`. A key is an `Op`, a node, or the name of an op or of a module.
    """
    if not isinstance(graph, fx.GraphModule):
        raise ConfigError(f"observe takes a GraphModule, not a {type(graph).__name__}; call fxquant.capture first")
    if not isinstance(callbacks, Mapping):
        raise ConfigError(
            f"observe takes a dict of callbacks, as in {{op: callback}}, not a {type(callbacks).__name__}"
        )
    audience = _Audience(graph, callbacks)

    def run_watched(inner: fx.GraphModule, call: Call) -> Any:
        return analysis.run(inner, call, audience.show)

    with ExitStack() as stack:
        batches = stack.enter_context(Batches.opened(data, split=False))
        for context in (isolated(seed=0), preserved(graph.modules()), torch.no_grad(), rounding_once(graph)):
            stack.enter_context(context)
        set_mode(graph, False)
        stack.enter_context(redirected(graph, run_watched))
        for module in audience.modules():
            stack.enter_context(module.register_forward_hook(lambda module, _, y: audience.show(module, y)))

        for index, call in enumerate(batches.to_watch(graph)):
            fresh = call.copy()  # The graph may write to its inputs.
            try:
                if isinstance(graph, Captured):
                    # The graph's own __call__ could hand a batch to a language model's Python, which has no nodes.
                    nn.Module.__call__(graph, *fresh.args, **fresh.kwargs)
                else:
                    run_watched(graph, fresh)
            except Exception as error:
                if isinstance(error, Error) or audience.has_failed:
                    raise
                raise DataError(f"the graph fails on batch {index} of the data: {summary(error)}") from error


class _Audience:
    """The callbacks, by the places whose values they are to see."""

    def __init__(self, graph: fx.GraphModule, callbacks: Mapping[Any, Callback]) -> None:
        self.has_failed = False
        """Whether a callback raised an error, which is then no fault of the data."""
        self._callbacks: dict[Place, list[Callback]] = defaultdict(list)
        index = _Index(graph)
        for key, callback in callbacks.items():
            if not callable(callback):
                raise ConfigError(f"the callback for `{key}` is a {type(callback).__name__}, which cannot be called")
            for place in index.places_of(key):
                self._callbacks[place].append(callback)

    def modules(self) -> list[nn.Module]:
        return [place for place in self._callbacks if isinstance(place, nn.Module)]

    def show(self, place: Place, value: Any) -> None:
        for callback in self._callbacks.get(place, ()):
            try:
                # A later op may overwrite the tensor, and so may the callback.
                callback(map_tensors(torch.clone, value))
            except Exception:
                self.has_failed = True
                raise


class _Index:
    """Finds the places that a key stands for."""

    def __init__(self, graph: fx.GraphModule) -> None:
        found = all_ops(graph) if isinstance(graph, Captured) else ops(graph)
        self._ops = {op.node: op for op in found}
        self._by_name: dict[str, list[Place]] = defaultdict(list)
        for op in found:
            self._by_name[op.name].append(op.node)
        for name, module in _called_by_python(graph):
            self._by_name.setdefault(name, [module])
        self._by_node_name = {join(op.prefix, op.node.name): op for op in found}
        self._traced_through = {name for name, module in graph.named_modules() if name and isinstance(module, Scope)}

    def places_of(self, key: Any) -> list[Place]:
        if isinstance(key, str):
            return self._named(key)
        if not isinstance(key, (Op, fx.Node)):
            raise ConfigError(f"a key of observe is an Op, a node or a name, not a {type(key).__name__}")
        node = key.node if isinstance(key, Op) else key
        if node in self._ops:
            return [node]
        if isinstance(key, fx.Node):
            raise ConfigError(f"the node `{key}` is not in this graph. A pass returns a copy; give an Op or a name")
        # The op is from a copy of the graph, such as the one that `find_groups` searches.
        twin = self._by_node_name.get(join(key.prefix, node.name))
        if twin is not None and twin.name == key.name:
            return [twin.node]
        return self._named(key.name)

    def _named(self, name: str) -> list[Place]:
        if name in self._by_name:
            return self._by_name[name]
        if name in self._traced_through:
            return [self._result_of(name)]
        if name in self._by_node_name:
            return [self._by_node_name[name].node]
        hint = nearest(name, {*self._by_name, *self._traced_through})
        raise ConfigError(f"the graph has no op or module `{name}`; {hint}")

    def _result_of(self, path: str) -> fx.Node:
        """The one tensor that leaves a module whose code became part of the graph."""
        inside = {node: op for node, op in self._ops.items() if op.name.startswith(f"{path}.")}
        leaving = [
            op
            for node, op in inside.items()
            if op.shape is not None and not op.is_constant and any(user not in inside for user in node.users)
        ]
        if len(leaving) != 1:
            names = [op.name for op in leaving or inside.values()]
            raise ConfigError(f"{len(leaving)} tensors leave the module `{path}`; name one of its ops: {names}")
        return leaving[0].node


def _called_by_python(graph: fx.GraphModule) -> Iterator[tuple[str, nn.Module]]:
    """The modules directly below opaque ones, with their names. No node stands for their results."""
    yield from ((path, inner) for path, inner in regions(graph) if path)
    for path, name, module in outside_graphs(graph):
        is_container = type(module).forward is nn.Module.forward
        if name and not is_container:
            yield join(path, name), module
