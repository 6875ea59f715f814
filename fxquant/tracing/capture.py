"""Traces a model and checks the graph. A module whose trace is wrong keeps its Python, and the rest is traced again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from fxquant.errors import CaptureError, DataError, GuardError, summary
from fxquant.graph import analysis, nodes
from fxquant.graph.batch_axes import find_batch_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.editing import swap_modules
from fxquant.graph.examples import annotate_with_own_example
from fxquant.graph.info import info_of
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import OPAQUE, Captured, CapturedGraph, fetch, opaque_modules, regions
from fxquant.graph.state import ORIGIN, Origin, isolated, preserved
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import describe, tensors_in
from fxquant.integrations.peft.merging import require_same_after_merging
from fxquant.integrations.transformers.fallback import PythonFallback, needs_fallback
from fxquant.tracing import modes
from fxquant.tracing.caches import forget_caches
from fxquant.tracing.prepare import Case, bake_weights, probes, stateful_modules, working_copy
from fxquant.tracing.programs import as_module, reword_guards
from fxquant.tracing.size_one import mark_guards_that_matter_at_one
from fxquant.tracing.symbols import Untraceable
from fxquant.tracing.tracer import Tracer, intercepted, is_leaf

KEEPS_STATE = "it keeps state from one call to the next"
_CALLS_KEPT = 16
"""A child of an opaque module is checked on this many of its calls, and on one for each further branch."""


def capture(
    model: nn.Module,
    example_inputs: Any,
    *,
    trainable: bool = False,
    leaves: Iterable[type[nn.Module]] = (),
    more_inputs: Iterable[Any] = (),
) -> Captured:
    """Trace a copy of `model` into a `torch.fx.GraphModule` in eval mode, checked against the model.

    The graph and the model are compared on the example and on other values and batch sizes. A submodule that cannot be
    traced correctly stays opaque: the graph calls its Python. `opaque_modules` lists such modules.

    Args:
        model: a module, a `torch.export` program, or a program's `.module()`. It is not changed.
        example_inputs: a tensor, a tuple of positional arguments, or a dict of keyword arguments.
        trainable: keep modules that branch on `self.training` as Python. Otherwise a graph with such a module raises
            `GuardError` in train mode.
        leaves: module types to record as one node.
        more_inputs: further inputs that the graph must serve, such as another size or the other side of a branch.
    """
    others = [Call.of(inputs) for inputs in more_inputs]
    return capture_with(Capturer(trainable, tuple(leaves), merges_sizes=True), model, example_inputs, others)


def capture_with(capturer: "Capturer", model: nn.Module, example_inputs: Any, others: list[Call]) -> Captured:
    with isolated(), _plain_attention():
        model = as_module(model)
        work = working_copy(model)
        example = Call.of(example_inputs)
        try:
            result = example.dry_run(work)
        except Exception as error:
            raise DataError(f"the model does not run on example_inputs: {summary(error)}") from error
        require_same_after_merging(model, example, result)
        axes = capturer.prepare(work, example, others)
        cases = [Case(example, result), *probes(work, example, axes, others)]
        bake_weights(work)
        for path, module in work.named_modules():
            vars(module)[ORIGIN] = Origin.of(path, module)
        # Capture may swap modules of `work`, so the model's own modules are noted first.
        fallback = PythonFallback(work) if needs_fallback(work) else None
        graph = capturer.capture(work, cases, is_model=True)
        if not isinstance(graph, Captured):
            graph = Captured.around(graph, running_python(), type(graph))
        graph.set_example(example, axes)
        info_of(graph).trainable = capturer.trainable
        if opaque_modules(graph):  # Otherwise the whole of it is one trace, which has passed on these cases.
            _require_same_results(graph, cases)
        for _, region in regions(graph):
            annotate_with_own_example(region)
            reword_guards(region)
        mark_guards_that_matter_at_one(graph, model, graph.example or example)
        if fallback:
            fallback.attach(graph)
        return graph


def _require_same_results(graph: Captured, cases: list[Case]) -> None:
    for call, result in cases:
        try:
            problem = difference(result, call.dry_run(graph))
        except Exception as error:
            problem = summary(error)
        if problem:
            raise CaptureError(
                f"the captured graph gives {problem}, although each module's own graph is right. "
                "The model may depend on global state or on unseeded randomness; remove that, and capture it again"
            )


def capture_below(model: Captured, examples: dict[str, Call], leaves: Iterable[type[nn.Module]] = ()) -> None:
    """Capture the modules at these paths too, which lie below opaque ones on branches that were not taken."""
    capturer = Capturer(info_of(model).trainable, tuple(leaves))
    with isolated(), _plain_attention():
        for path, example in examples.items():
            child = fetch(model, path)
            if isinstance(child, Captured):
                continue
            result = capturer.capture(child, _cases_of(child, [example]))
            swap_modules(model, {child: result})
            for _, region in regions(result):
                annotate_with_own_example(region)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """torch's fused transformer path returns zeros at padded positions, and hides the layers."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def running_python() -> fx.Graph:
    """The graph of a model that is opaque as a whole."""
    graph = CapturedGraph()
    arguments = (graph.placeholder("*args"), graph.placeholder("**kwargs"))
    graph.output(graph.call_function(nodes.run_python, (graph.create_node("get_attr", "python_forward"), *arguments)))
    return graph


class _BrokenGuard(Untraceable):
    def __init__(self, path: str, source: str) -> None:
        super().__init__(path, f"its trace depends on a size that varies at {source}")
        self.source = source


@dataclass
class Capturer:
    trainable: bool
    leaf_types: tuple[type, ...]
    merges_sizes: bool = False
    """Whether to look for one path that serves sizes on both sides of a decision."""

    def prepare(self, model: nn.Module, example: Call, others: list[Call]) -> BatchAxes | None:
        """Find the batch axes, and empty what the model keeps for one size."""
        axes = find_batch_axes(model, example, others)
        forget_caches(model, example, axes)
        return axes

    def capture(self, module: nn.Module, cases: list[Case], is_model: bool = False) -> nn.Module:
        """A graph for `module`; or the module itself, opaque, with graphs for its children."""
        calls = [case.call for case in cases]
        tracer = Tracer(module, is_model, self.leaf_types)
        stateful = [path for path in stateful_modules(module, calls[0]) if not is_leaf(fetch(module, path))]
        tracer.opaque.update(dict.fromkeys(stateful, KEEPS_STATE))
        while "" not in tracer.opaque:
            try:
                graph = self._checked_trace(tracer, cases)
            except Untraceable as refusal:
                path = refusal.path
                while path in tracer.opaque:  # That module is opaque already, so its parent is to blame.
                    path = path.rpartition(".")[0]
                tracer.opaque[path] = refusal.reason
                continue
            if tracer.opaque:
                for path, seen in _record_calls(tracer, calls, tracer.opaque).items():
                    self._capture_children(fetch(graph, path), seen)
            return graph
        vars(module)[OPAQUE] = tracer.opaque[""]
        self._capture_children(module, calls, is_model)
        return module

    def _checked_trace(self, tracer: Tracer, cases: list[Case]) -> Captured:
        """Trace and check. If a guard on sizes breaks, try the path for unequal sizes, which may serve all sizes.

        Much code resizes or pads only if two sizes differ, and would change nothing if it always ran.
        """
        try:
            graph = self._trace_both_modes(tracer, cases[0].call)
            self._check(tracer, graph, cases)
        except _BrokenGuard as broken:
            if not self.merges_sizes or broken.source in tracer.unequal_at:
                raise
            tracer.unequal_at.add(broken.source)
            try:
                return self._checked_trace(tracer, cases)
            except Untraceable:
                tracer.unequal_at.remove(broken.source)
                raise broken from None
        return graph

    def _capture_children(self, parent: nn.Module, calls: list[Call], is_model: bool = False) -> None:
        called = _record_calls(Tracer(parent, is_model), calls)
        for path, seen in called.items():
            child = fetch(parent, path)
            is_layer = isinstance(child, WEIGHTED) or not is_leaf(child, self.leaf_types)
            is_reached_into = any(other.startswith(path + ".") for other in called)
            if is_layer and not is_reached_into and any(weight.dim() > 1 for weight in child.parameters()):
                swap_modules(parent, {child: self.capture(child, _cases_of(child, seen))})

    def _trace_both_modes(self, tracer: Tracer, call: Call) -> Captured:
        graph = tracer.trace(call)
        while True:
            try:
                in_training = tracer.trace(call, training=True)
                if modes.merge(graph, in_training):
                    graph = in_training
                    break
                differing = modes.differing_modules(graph, in_training)
            except Untraceable as refusal:
                differing = [refusal.path]
            # A module without weights loses nothing as one node, and then follows the mode by itself.
            weightless = {path for path in differing if path and not list(fetch(tracer.root, path).parameters())}
            if weightless - tracer.kept_whole:
                tracer.kept_whole |= weightless
                graph = tracer.trace(call)
            elif self.trainable:
                raise Untraceable(min(differing, key=len), "it takes another path in train mode")
            else:
                modes.forbid_training(graph, differing)
                break
        with preserved(tracer.root.modules()):
            set_mode(tracer.root, True)
            info_of(graph).stay_in_eval = {path for path, module in tracer.root.named_modules() if not module.training}
        return graph

    def _check(self, tracer: Tracer, graph: Captured, cases: list[Case]) -> None:
        """Raise `Untraceable` for the module to blame, if the graph does not do what the module does."""
        for call, expected in cases:
            try:
                problem = difference(expected, call.dry_run(graph, graph.forward))
            except Exception as error:
                raise _blame_failure(graph, call, error) from error
            if problem:
                calls = [case.call for case in cases]
                raise Untraceable(self._blame_difference(tracer, calls), f"its trace gives {problem}")

    def _blame_difference(self, tracer: Tracer, calls: list[Call]) -> str:
        """The innermost module whose trace is wrong when it is taken alone."""
        for path, seen in _record_calls(tracer, calls).items():
            child = fetch(tracer.root, path)
            if is_leaf(child, self.leaf_types) or path in tracer.opaque:
                continue
            prefix = f"{path}."
            opaque = {name.removeprefix(prefix): why for name, why in tracer.opaque.items() if name.startswith(prefix)}
            alone = Tracer(child, False, self.leaf_types, opaque)
            try:
                self._check(alone, alone.trace(seen[0]), _cases_of(child, seen))
            except Untraceable as refusal:
                return f"{path}.{refusal.path}".rstrip(".")
        return ""


def _cases_of(child: nn.Module, calls: list[Call]) -> list[Case]:
    """A child keeps its hooks, so its graph stands only for its `forward`."""
    return [Case(call, call.dry_run(child, child.forward)) for call in calls]


def _blame_failure(graph: Captured, call: Call, error: Exception) -> Untraceable:
    """Run the graph again node by node, to find the module whose node raised `error`."""
    started: list[fx.Node] = []

    def step(graph: Captured, node: fx.Node, values: analysis.Values) -> Any:
        started.append(node)
        return analysis.evaluate(graph, node, values)

    try:
        call.dry_run(graph, lambda *args, **kwargs: analysis.run(graph, Call(args, kwargs), evaluate=step))
    except Exception:
        if started and started[-1].target is not nodes.unpack:
            meta = started[-1].meta
            if isinstance(error, GuardError):
                return _BrokenGuard(meta.get("owner", ""), meta.get("source", ""))
            return Untraceable(meta.get("owner", ""), f"its trace fails ({summary(error)}) at {meta.get('source')}")
    owner = started[-1].meta.get("owner", "") if started else ""
    return Untraceable(owner, "the structure of its values, or a non-tensor value, varies from call to call")


def _record_calls(tracer: Tracer, calls: list[Call], only: Iterable[str] | None = None) -> dict[str, list[Call]]:
    """The calls that the outermost submodules, or the outermost of `only`, receive: one per shape and branch."""
    seen: dict[str, dict[Any, Call]] = {}
    visited: list[str] = []  # The recorded module that is running, and all that it has called so far.

    def record(path: str, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if visited:
            visited.append(path)
            return forward(*args, **kwargs)
        if only is not None and path not in only:
            return forward(*args, **kwargs)
        call = Call(args, kwargs).copy()
        visited.append(path)
        result = forward(*args, **kwargs)
        branch = frozenset(visited)
        visited.clear()
        kept = seen.setdefault(path, {})
        is_new_branch = all(key[0] != branch for key in kept)
        if len(kept) < _CALLS_KEPT or is_new_branch:
            kept.setdefault((branch, describe(call), *(x.shape for x in tensors_in(call))), call)
        return result

    with intercepted(tracer.root, record):
        for call in calls:
            call.dry_run(tracer.root, None if tracer.is_model else tracer.root.forward)
    return {path: list(kept.values()) for path, kept in seen.items()}
