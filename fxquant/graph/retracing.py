"""Lets `torch.fx.symbolic_trace` trace a captured graph, as most of torch's own fx passes do first.

The graph's code cannot run on proxies, since its guards and its leaf modules look at real values. So the graph hands
the tracer its nodes as they are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxquant.errors import ModelError
from fxquant.graph.nodes import run_python
from fxquant.internals.torch import is_fx_tracing

_CARRIED_META = ("owner", "source", "only_checks", "matters_at_one", "is_static", "declined", "checkpoint")
"""What stays true of a node whatever a pass does next. Shapes do not, and are recorded again."""


class TraceableForward:
    """Takes the place of a graph's `forward` in its class. Unless fx is tracing, it gives that very function.

    TorchScript reads the function's source, and error messages find a node by the function's file and line.
    """

    def __init__(self, forward: Callable[..., Any], checkpointed: Callable[..., Any] | None = None) -> None:
        self.forward = forward
        self.checkpointed = checkpointed
        """What takes the place of `forward` in train mode, if the model had gradient checkpoints."""

    def __get__(self, graph: fx.GraphModule | None, owner: type | None = None) -> Any:
        forward = self.forward
        if self.checkpointed is not None and graph is not None and graph.training:
            forward = self.checkpointed
        if graph is not None and torch.compiler.is_dynamo_compiling():  # In torch 2.11 it cannot bind a method.
            return functools.partial(forward, graph)
        function = _taking_proxies(self.forward) if is_fx_tracing() else forward
        return function.__get__(graph, owner)


def _taking_proxies(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def forward_or_replay(self: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        tracer = _tracer_of((args, kwargs))
        if tracer is None:
            return forward(self, *args, **kwargs)
        _require_nodes(self)
        bound = inspect.signature(forward).bind(self, *args, **kwargs)
        bound.apply_defaults()
        return _replay(self, tracer, bound.arguments)

    return forward_or_replay


def _tracer_of(arguments: Any) -> fx.Tracer | None:
    found: list[Any] = []
    fx.node.map_aggregate(arguments, found.append)
    return next((x.tracer for x in found if isinstance(x, fx.Proxy) and isinstance(x.tracer, fx.Tracer)), None)


def _require_nodes(graph: fx.GraphModule) -> None:
    if graph.graph.find_nodes(op="call_function", target=run_python):
        raise ModelError(
            "the model is opaque as a whole, so its graph is one call of its Python and cannot be traced again. "
            "fxquant.graph.opaque_modules says why"
        )


def _replay(graph: fx.GraphModule, tracer: fx.Tracer, arguments: dict[str, Any]) -> Any:
    """Add each node of `graph` to the trace. The graph may be a child of the module that is being traced."""
    prefix = "" if graph is tracer.root else f"{tracer.path_of_module(graph)}."
    values: dict[fx.Node, Any] = {}
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            values[node] = arguments[str(node.target).lstrip("*")]
        elif node.op != "output":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            target = f"{prefix}{node.target}" if node.op in ("call_module", "get_attr") else node.target
            values[node] = tracer.create_proxy(node.op, target, args, dict(kwargs), name=node.name)
            values[node].node.meta.update({key: node.meta[key] for key in _CARRIED_META if key in node.meta})
            if node.target is len:  # A proxy has no length, so fx must keep this call whole if it traces its result.
                values[node].node.meta["is_wrapped"] = True
    return fx.node.map_arg(graph.graph.output_node().args[0], values.__getitem__)
