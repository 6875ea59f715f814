"""Running the data through a whole model: to watch its nodes, or to record what its graphs are given."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, fx
from tqdm import tqdm

from fxquant.errors import DataError, Error, summary
from fxquant.graph import analysis
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, fetch, regions
from fxquant.graph.nodes import Observer
from fxquant.graph.state import MANY_WEIGHTS, ORIGIN, isolated, preserved
from fxquant.nn import QuantLayer, quantizers_off
from fxquant.running.batches import Batches
from fxquant.running.cache import Cache, SpillList
from fxquant.running.heap import trim_now_and_then, trimming

Item = TypeVar("Item")
_MOST_HELD = 1 << 27  # bytes of weights. Those of further layers are rounded again for each batch


def progress(items: Iterable[Item], title: str) -> Iterable[Item]:
    is_follower = dist.is_available() and dist.is_initialized() and dist.get_rank()
    return trimming(tqdm(items, title, leave=False, disable=bool(is_follower) or None))  # None: only on a terminal


def _may_draw(graph: Captured, node: fx.Node) -> bool:
    if node.op == "call_module":
        return not type(fetch(graph, str(node.target))).__module__.startswith(("torch.nn.", "fxquant.nn."))
    return node.op != "get_attr" and (analysis.is_random(name := analysis.target_name(node)) or "dropout" in name)


class Evaluator:
    """Evaluates nodes, folding and rounding each layer's weights once and not for every batch.

    The nodes in `in_float` run with their quantizers off, which makes a student its own teacher.
    """

    def __init__(
        self,
        stand_ins: Mapping[QuantLayer, Callable[..., tuple[Tensor, Tensor]]] | None = None,
        in_float: Collection[fx.Node] = (),
    ) -> None:
        self._stand_ins, self._in_float = stand_ins or {}, in_float
        self.batch: int | None = None
        self._weights: dict[tuple[fx.Node, bool], tuple[Tensor, Tensor]] = {}
        self._held = 0

    def __call__(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if self.batch is not None and _may_draw(graph, node):
            wants_gradients = torch.is_grad_enabled()
            with isolated(zlib.crc32(node.name.encode()) + self.batch), torch.set_grad_enabled(wants_gradients):
                return self._evaluate(graph, node, values)
        return self._evaluate(graph, node, values)

    def on(self, batch: int) -> "Evaluator":
        """From now on an op that draws random numbers draws the same ones as it does for this batch anywhere else."""
        self.batch = batch
        return self

    def _evaluate(self, graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        if node.op != "call_module":
            return analysis.evaluate(graph, node, values)
        module, (args, kwargs) = fetch(graph, str(node.target)), analysis.arguments(graph, node, values)
        if not isinstance(module, QuantLayer):
            with quantizers_off(module) if node in self._in_float else nullcontext():
                return module(*args, **kwargs)
        x = args[0]
        if module.layer.weight.numel() >= MANY_WEIGHTS and not module.geometry.kernel:
            trim_now_and_then()
        if (node in self._in_float or not module.weight_quantizer.enabled) and module.computes_from_master(x):
            return module.from_master(x)
        key = node, x.dim() == 4 == len(module.geometry.kernel) + 2 and x.stride(1) < x.stride(3)
        if key not in self._weights:
            trains = torch.is_grad_enabled() and node not in self._in_float
            with quantizers_off(module) if node in self._in_float else nullcontext(), torch.set_grad_enabled(trains):
                filters, bias = self._stand_ins.get(module, module.weights)(*args[1:])
            # Convs are quicker if both have their channels last.
            self._weights[key] = filters.contiguous(memory_format=torch.channels_last) if key[1] else filters, bias
            self._held += filters.nbytes
            if self._held > _MOST_HELD and not trains:
                self._held -= filters.nbytes
                return self.compute(module, x, *self._weights.pop(key))
        return self.compute(module, x, *self._weights[key])

    def compute(self, layer: QuantLayer, x: Tensor, *weights: Tensor) -> Tensor:
        return layer.compute(x, *weights)


def stateless(model: Captured) -> Any:
    """The model's own Python, in opaque modules, leaves and hooks, may count calls or keep activations."""
    return preserved(module for module in model.modules() if ORIGIN in vars(module) or isinstance(module, Observer))


@contextmanager
def redirected(model: Captured, handler: Callable[[Captured, Call], Any]) -> Iterator[None]:
    """Make each graph in `model` call `handler` in place of its forward."""
    graphs = [graph for _, graph in regions(model)]
    for graph in graphs:
        vars(graph)["forward"] = lambda *args, _graph=graph, **kwargs: handler(_graph, Call(args, kwargs))
    try:
        yield
    finally:
        for graph in graphs:
            vars(graph).pop("forward", None)


def run_float(model: Captured, data: Batches, handler: Callable[[int, Captured, Call], Any], title: str) -> None:
    """`handler` stands in for each graph, and is told the batch's number."""
    calls, batch = data.calls(model), 0
    with (
        torch.no_grad(),
        quantizers_off(model),
        redirected(model, lambda *given: handler(batch, *given)),
        stateless(model),
    ):
        for batch, call in enumerate(progress(calls, title)):  # noqa: B007
            try:
                model(*call.args, **call.kwargs)
            except Error:
                raise
            except Exception as error:
                raise DataError(f"the model fails on the data: {summary(error)}") from error


def observe(model: Captured, data: Batches, watchers: Mapping[fx.Node, Callable[[Any], None]], title: str) -> None:
    """Run the model in float on all the data, and show each watcher the values of its node."""
    watch, evaluator = analysis.watching(watchers), Evaluator()
    run_float(model, data, lambda _, graph, call: analysis.run(graph, call, watch, evaluator), title)


def calls_by_graph(model: Captured, data: Batches, cache: Cache) -> list[tuple[str, Captured, SpillList]]:
    """Each graph's path, the graph, and what it receives when the model runs in float. Inner graphs come first."""
    received = {graph: SpillList(cache) for prefix, graph in regions(model) if prefix}
    evaluator = Evaluator()

    def record(_: int, graph: Captured, call: Call) -> Any:
        if graph in received:
            received[graph].append(call)
        return analysis.run(graph, call, evaluate=evaluator)

    if received:
        run_float(model, data, record, "recording calls")
    return [(path, graph, received[graph] if path else data.calls(model)) for path, graph in regions(model)[::-1]]
