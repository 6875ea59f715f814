"""Passes and pipelines. Calling one never changes its argument: it edits a copy."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from fxquant.errors import ConfigError, Error, PassError, summary
from fxquant.graph.analysis import annotate
from fxquant.graph.calls import Call
from fxquant.graph.examples import give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, Scope, regions, shallow_copy
from fxquant.graph.state import clone, isolated
from fxquant.graph.tolerance import real_difference
from fxquant.nn import quantizers_off
from fxquant.targets import Target, as_target


def adopt(graph: fx.GraphModule) -> Captured:
    """Take over a GraphModule from elsewhere, such as `symbolic_trace`. It is not copied."""
    if isinstance(graph, Captured):
        return graph
    if not isinstance(graph, fx.GraphModule):
        raise ConfigError(f"a pass takes a GraphModule, not a {type(graph).__name__}; call fxquant.capture first")
    return Captured.around(shallow_copy(graph, Scope), graph.graph)


class Pass:
    """A step from graph to graph. Override `edit`, or `apply` to see the whole model at once."""

    exact = True
    """Whether the model, with its quantizers off, computes the same afterwards. Verification relies on it."""
    original: Captured | None = None
    """Set by `against`."""
    judges = False
    """Whether it compares the student with the user's model, which a pipeline then keeps for it."""

    def against(self, model: Captured) -> "Pass":
        """For a pass that `judges`: the same pass, once earlier ones may have changed what `model` computed."""
        result = copy.copy(self)
        result.original = model
        return result

    def edit(self, graph: Captured, prefix: str) -> None:
        """Change one graph in place: the model's own, or that of an opaque module's child at `prefix`."""
        raise NotImplementedError

    def apply(self, model: Captured) -> Captured:
        """Change `model` in place, or build another, and return the result."""
        for prefix, graph in regions(model):
            self.edit(graph, prefix)
            graph.recompile()
        return model

    def __call__(self, graph: fx.GraphModule, example_inputs: Any = None) -> Captured:
        """Run on a copy of `graph`. Only a graph that `capture` did not make can need `example_inputs`."""
        with isolated(seed=0):
            model = adopt(clone(graph) if isinstance(graph, fx.GraphModule) else graph)
            model.eval()
            if example_inputs is not None:
                give_example(model, Call.of(example_inputs))
            return self.apply(model)

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self.name}()"


class TargetPass(Pass):
    """A pass that a `Target` steers."""

    def __init__(self, target: str | Target = "onnxruntime") -> None:
        self.target = as_target(target)

    def __repr__(self) -> str:
        return f"{self.name}('{self.target.name}')"


class _Function(Pass):
    """Any callable that edits a GraphModule or returns a new one."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not callable(function) or isinstance(function, type):
            raise ConfigError(f"{function!r} is not a pass: give an instance of Pass, or a function of a GraphModule")
        self.function = function
        self.exact = getattr(function, "exact", True)

    def apply(self, model: Captured) -> Captured:
        result = self.function(model)
        result = getattr(result, "graph_module", result)  # torch.fx's own passes return a PassResult
        result = model if result is None else adopt(result)
        if result.example is None and model.example is not None:
            result.set_example(model.example, model.batch_axes)
        info_of(result).inherit(info_of(model))
        for _, graph in regions(result):
            graph.recompile()
        return result

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def __repr__(self) -> str:
        return self.name


def as_pass(step: Any) -> Pass:
    return step if isinstance(step, Pass) else _Function(step)


class Pipeline(Pass):
    """Passes in order, as a pass. `passes` is a plain list, and `timings` holds the seconds of the last run.

    With `verify`, each exact pass must leave the outputs on the example as they were.
    """

    def __init__(self, *passes: Pass | Callable[[Any], Any], verify: bool = False) -> None:
        self.passes: list[Any] = [as_pass(step) for step in passes]
        self.verify = verify
        self.timings: list[tuple[str, float]] = []

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return all(as_pass(step).exact for step in self.passes)

    @property
    def judges(self) -> bool:  # type: ignore[override]
        return any(as_pass(step).judges for step in self.passes)

    def apply(self, model: Captured) -> Captured:
        self.timings = []
        outputs, original = None, self.original
        if original is None and self.judges and not (self.exact and self.verify):
            original = clone(model)
        for step in map(as_pass, self.passes):
            done = ", ".join(name for name, _ in self.timings) or "no other pass"
            if self.verify and step.exact and not outputs:
                outputs = _float_outputs(model)
            started = time.perf_counter()
            try:
                model = (step.against(original) if step.judges and original is not None else step).apply(model)
                self.timings.append((repr(step), time.perf_counter() - started))
                _refresh(model)
                before, outputs = outputs, _float_outputs(model) if self.verify and step.exact else None
            except (Error, Warning):  # a warning that the caller turned into an error
                raise
            except Exception as error:
                raise PassError(f"{step} failed, after {done}: {summary(error)}") from error
            if self.verify and step.exact and not outputs and not model.is_opaque:
                raise ConfigError(f"{step} cannot be verified without an example: call pipeline(graph, example_inputs)")
            for prefix, graph in regions(model) if before and outputs else ():
                if problem := _change(graph, before.get(prefix), outputs.get(prefix)):  # type: ignore[union-attr]
                    where = f" of `{prefix}`" if prefix else ""
                    raise PassError(f"{step} changed the output{where}, after {done}: it gives {problem}")
        return model

    def __iter__(self) -> Iterator[Any]:
        return iter(self.passes)

    def __len__(self) -> int:
        return len(self.passes)

    def __getitem__(self, index: int) -> Any:
        return self.passes[index]

    def without(self, *types: type[Pass]) -> "Pipeline":
        """A pipeline of the passes that are not of these types."""
        result = copy.copy(self)
        result.passes = [step for step in self.passes if not isinstance(step, types)]
        return result

    def __repr__(self) -> str:
        lines = [*map(repr, map(as_pass, self.passes)), *(["verify=True"] if self.verify else [])]
        return "Pipeline(\n" + "".join("    " + line.replace("\n", "\n    ") + ",\n" for line in lines) + ")"


def _change(graph: Captured, before: Any, after: Any) -> str | None:
    with quantizers_off(graph):
        return (
            None if before is None or after is None else real_difference(before, after, graph, graph.example or Call())
        )


def _refresh(model: Captured) -> None:
    """A pass may add nodes by hand, and the next one relies on their shapes."""
    for _, graph in regions(model):
        if any("bases" not in node.meta for node in graph.graph.nodes) and (example := graph.example) is not None:
            annotate(graph, example)


def _float_outputs(model: Captured) -> dict[str, Any]:
    """Per graph, since what lies between graphs, such as NMS, can turn a rounding error into another result."""
    with quantizers_off(model):
        examples = {prefix: (graph, graph.example) for prefix, graph in regions(model)}
        return {prefix: call.dry_run(graph, graph.forward) for prefix, (graph, call) in examples.items() if call}
