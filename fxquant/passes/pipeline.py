"""Passes in order. Timing, verifying and naming a failure happen here, so that a pass holds only its own idea."""

import copy
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fxquant.errors import ConfigError, Error, PassError, summary
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.module import Captured, regions
from fxquant.graph.tolerance import real_difference
from fxquant.looking import diff
from fxquant.nn import quantizers_off
from fxquant.passes.base import Pass, as_pass

_Outputs = dict[str, Any]
"""What each graph of a model returns for its example, by the graph's path."""


class Pipeline(Pass, tends_shapes=True):
    """A pass that runs other passes in order.

    Args:
        passes: each is a `Pass`, a function that edits a GraphModule or returns a new one, a torch.fx `PassBase`
            instance, or a torch.fx `Transformer` or `Interpreter` class.
        verify: whether to run the example after each exact pass, with the quantizers off. A `PassError` names a pass
            that moves an output by more than rounding errors explain.
        print_diffs: whether to print what each pass changed. That takes a copy of the model.

    Attributes:
        passes: a plain list, which you may edit.
        timings: `(pass, seconds)` for each pass of the last run.
    """

    def __init__(self, *passes: Pass | Callable[[Any], Any], verify: bool = False, print_diffs: bool = False) -> None:
        self.passes: list[Any] = [as_pass(step) for step in passes]
        self.verify = verify
        self.print_diffs = print_diffs
        self.timings: list[tuple[str, float]] = []

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return all(as_pass(step).exact for step in self.passes)

    @property
    def judges(self) -> bool:  # type: ignore[override]
        return any(as_pass(step).judges for step in self.passes)

    @property
    def needs_original(self) -> bool:  # type: ignore[override]
        return any(as_pass(step).needs_original for step in self.passes)

    def apply(self, model: Captured) -> Captured:
        self.timings = []
        original = self._original_for_judges(model)
        outputs: _Outputs = {}  # The outputs after one verified pass are the outputs before the next.
        for step in map(as_pass, self.passes):
            earlier = ", ".join(name for name, _ in self.timings) or "no other pass"
            if self.verify and step.exact:
                before = outputs or _float_outputs(model)
                with _naming_failure(step, earlier):
                    model = self._run(step, model, original)
                    outputs = _float_outputs(model)
                _require_same_outputs(model, before, outputs, step, earlier)
            else:
                with _naming_failure(step, earlier):
                    model = self._run(step, model, original)
                outputs = {}
        return model

    def _original_for_judges(self, model: Captured) -> Captured | None:
        """None where verification shows that the student, with its quantizers off, stays equal to the model."""
        if self.original is not None:
            return self.original
        stays_equal = self.exact and self.verify and not self.needs_original
        return clone(model) if self.judges and not stays_equal else None

    def _run(self, step: Pass, model: Captured, original: Captured | None) -> Captured:
        before = clone(model) if self.print_diffs else None
        started = time.perf_counter()
        if step.judges and original is not None:
            model = step.against(original).apply(model)
        else:
            model = step.apply(model)
        self.timings.append((repr(step), time.perf_counter() - started))
        step.tidy_up_after(model)
        if before is not None:
            print(f"{step.name}: {diff(before, model)}")
        return model

    def __iter__(self) -> Iterator[Any]:
        return iter(self.passes)

    def __len__(self) -> int:
        return len(self.passes)

    def __getitem__(self, index: int) -> Any:
        return self.passes[index]

    def without(self, *types: type[Pass]) -> "Pipeline":
        """A copy of the pipeline without the passes of these types, as in `recipe(data).without(Distill)`."""
        result = copy.copy(self)
        result.passes = [step for step in self.passes if not isinstance(step, types)]
        return result

    def __repr__(self) -> str:
        arguments = [repr(as_pass(step)) for step in self.passes]
        if self.verify:
            arguments.append("verify=True")
        if self.print_diffs:
            arguments.append("print_diffs=True")
        body = "".join(f"{argument},\n" for argument in arguments)
        return f"Pipeline(\n{textwrap.indent(body, '    ')})"


@contextmanager
def _naming_failure(step: Pass, earlier: str) -> Iterator[None]:
    try:
        yield
    except (Error, Warning):  # A warning is raised where the caller has turned warnings into errors.
        raise
    except Exception as error:
        raise PassError(f"{step} failed, after {earlier}: {summary(error)}") from error


def _float_outputs(model: Captured) -> _Outputs:
    """Each graph runs apart, since what lies between graphs, such as NMS, can magnify a rounding error."""
    outputs = {}
    with quantizers_off(model):
        for prefix, graph in regions(model):
            if example := graph.example:
                outputs[prefix] = example.dry_run(graph, graph.forward)
    return outputs


def _require_same_outputs(model: Captured, before: _Outputs, after: _Outputs, step: Pass, earlier: str) -> None:
    if not after and not model.is_opaque:
        raise ConfigError(f"{step} cannot be verified without an example: call pipeline(graph, example_inputs)")
    for prefix, graph in regions(model):
        if before.get(prefix) is None or after.get(prefix) is None:
            continue
        with quantizers_off(graph):
            problem = real_difference(before[prefix], after[prefix], graph, graph.example or Call())
        if problem:
            where = f" of `{prefix}`" if prefix else ""
            raise PassError(f"{step} changed the output{where}, after {earlier}: it gives {problem}")
