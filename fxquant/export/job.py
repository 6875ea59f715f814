"""What every writer starts from: a float32 copy of the student on the CPU, and an example that it accepts."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import DataError, ExportError, GuardError, ModelError, summary
from fxquant.export.flat import FreeDims, Interface, export_flat, refusal
from fxquant.export.lowering import Primitives, lower
from fxquant.export.sizes import Sizes
from fxquant.export.verify import forget_last_call, mismatch, remembers_calls
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.examples import give_example
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import clone, unwrap
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors
from fxquant.nn.quantizers import why_uncalibrated

Run = Callable[[list[Tensor]], Any]
_DRAWS = 4


def in_float32(call: Call) -> Call:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, call)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch's exporters print whole graphs when they fail, and warn of their own internals when they do not."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class ExportJob:
    def __init__(
        self,
        student: Any,
        example_inputs: Any,
        input_names: Sequence[str] | None = None,
        free_dims: FreeDims | None = None,
        free_batch: bool = True,
        stored: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        """`stored` gives an input or output the type that it has in the file."""
        student = unwrap(student) if isinstance(student, nn.Module) else student
        if not isinstance(student, Captured):
            raise ModelError(
                f"cannot export a {type(student).__name__}: pass the result of quantize, fold_batchnorm or capture"
            )
        if problem := why_uncalibrated(student):
            raise ExportError(f"the file would not be quantized: {problem}")
        self.model = copy_on_cpu(student)
        example = map_tensors(Tensor.cpu, Call.of(example_inputs))
        try:
            self.output_dtypes = [stored(y).dtype for y in tensors_in(example.dry_run(self.model))]
        except Exception as error:
            raise DataError(f"the student does not run on example_inputs: {summary(error)}") from error
        if self.model.meta.get("is_made_up"):
            give_example(self.model, example)
        self.interface = Interface.of(self.model, map_tensors(stored, example), input_names, free_dims, free_batch)
        self.model.float()
        self.has_python = bool(opaque_modules(self.model))
        self._edges: list[Sizes] = []

    def lowered(self, primitives: Primitives) -> Captured:
        lower(result := clone(self.model), primitives)
        return result

    def program(self, primitives: Primitives) -> torch.export.ExportedProgram:
        example = in_float32(self.interface.example)
        if self.has_python and remembers_calls(self.model, example):
            raise refusal(self.model, "its result depends on earlier calls, and a file keeps no state")
        if self.has_python:
            forget_last_call(self.model, example)
        lowered = self.lowered(primitives)
        with quiet():
            program, self._edges, has_decided = export_flat(lowered, self.interface, self.output_dtypes)
        self.has_python |= has_decided
        return program

    def verify(self, run: Run, runtime: str, *, closely: bool = True, run_at_edges: Run | None = None) -> None:
        """Compare a written file, which `run` calls on flat tensors, with the student on several inputs and sizes.

        At sizes that `torch.export` gave no promise for, the file may raise an error, but not give a wrong result.
        """
        self._require({}, runtime, self._problem(run, in_float32(self.interface.example), {}, closely=False))
        usual = [
            {label: 1 if size > 1 else 3} if label == "batch" else {label: size * 2}
            for label, size in self.interface.sizes.items()
        ]
        edges = [sizes for sizes in self._edges if sizes not in usual]
        trials: list[tuple[Sizes, Callable[[Call], Call]]] = [({}, Call.perturbed)]
        for sizes, vary in trials + [(sizes, self._like_the_data) for sizes in ({}, *usual, *edges)]:
            is_edge = sizes in edges
            # A rounding may fall otherwise in the file and not in the student. A fault shows in every draw.
            for _ in range(_DRAWS):
                call = in_float32(vary(self.interface.resized(sizes)))
                problem = self._problem((run_at_edges or run) if is_edge else run, call, sizes, closely, is_edge)
                if not problem:
                    break
            self._require(sizes, runtime, problem)

    def _like_the_data(self, call: Call) -> Call:
        """An example of zeros, or of the wrong magnitude, would leave layers idle and hide their faults."""
        spreads, tensors = self.model.meta.get("input_spreads", ()), tensors_in(call.perturbed())
        drawn = [spread.draw(x) for spread, x in zip(spreads, tensors, strict=False)] + tensors[len(spreads) :]
        floats_only = [new if new.is_floating_point() else old for new, old in zip(drawn, tensors, strict=True)]
        choices = (with_tensors(call, choice) for choice in (drawn, floats_only))
        return next((choice for choice in choices if in_float32(choice).is_accepted_by(self.model)), call.perturbed())

    def _problem(self, run: Run, call: Call, sizes: Sizes, closely: bool, is_edge: bool = False) -> str | None:
        """At an edge the file may raise an error. At a size where the student gives NaN, it may give anything."""
        expected, broken_guard = [], None
        try:
            expected = tensors_in(call.dry_run(self.model))
        except GuardError as error:
            broken_guard = error
        except Exception:  # what the model does not take, the file need not
            return None
        pairs = zip(tensors_in(call), tensors_in(self.interface.example), strict=True)
        try:
            with torch.no_grad():
                actual = tensors_in(run([x.to(like.dtype, copy=True) for x, like in pairs]))
        except Exception as error:
            return None if is_edge or broken_guard else summary(error)
        if broken_guard:  # capture has looked into those that a size of one breaks
            return None if 1 in sizes.values() else f"it gives a result although {broken_guard}"
        if sizes and any(y.isnan().any() for y in expected):
            return None
        return mismatch(self.model, call, expected, actual, closely)

    def _require(self, sizes: Sizes, runtime: str, problem: str | None) -> None:
        if problem:
            problem = f"in {runtime} the file differs from the student{f' at {sizes}' if sizes else ''}: {problem}"
            raise refusal(self.model, problem) if sizes or self.has_python else ExportError(problem)
