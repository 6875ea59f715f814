"""Runs a written file beside its student, on several inputs and sizes, and says where the two differ."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, GuardError
from fxquant.export.interface import Sizes
from fxquant.export.isolation import Crash
from fxquant.export.job import ExportJob, Run, Trial, in_float32
from fxquant.export.refusals import refusal, to_fix, whole_reason
from fxquant.export.sizes import undeclared_sizes
from fxquant.export.verify import mismatch
from fxquant.graph.calls import Call
from fxquant.graph.routing import routing_as_deployed
from fxquant.graph.state import rounding_once
from fxquant.graph.trees import map_leaves, tensors_in
from fxquant.running.progress import progress


@dataclass(frozen=True)
class Outcome:
    """What the student and the file gave for one input.

    Attributes:
        student: the module whose results the file must give.
        call: the input on which both ran.
        expected: the student's outputs, as a flat list.
        actual: the file's outputs, as a flat list.
        is_rough: whether the input may hold many exact ties, which makes `beyond_ties` more lenient.
        rounds_float_inputs: as in `Draft`.
        meaningful: gives a list of outputs with zeros for the values that no caller can use, such as those of padding.
    """

    student: nn.Module
    call: Call
    expected: list[Tensor]
    actual: list[Tensor]
    is_rough: bool = False
    rounds_float_inputs: bool = False
    meaningful: Callable[[list[Tensor]], list[Tensor]] = list

    def beyond_ties(self) -> str | None:
        """Why the outputs differ, or None if values near a rounding tie explain the difference."""
        return self._mismatch(closely=not self.is_rough)

    def beyond_arithmetic(self) -> str | None:
        """A more lenient `beyond_ties`, for kernels that round in their own way.

        A file also passes if it is clearly nearer to the student than the float model is.
        """
        return self._mismatch(closely=False)

    def _mismatch(self, closely: bool) -> str | None:
        outputs = (self.expected, self.actual)
        return mismatch(self.student, self.call, *outputs, closely, self.rounds_float_inputs, self.meaningful)


Comparison = Callable[[Outcome], str | None]
"""Says why the file's outputs for one input are wrong, or gives None."""


class Finding(NamedTuple):
    problem: str | None
    cause: Exception | None = None
    """The runtime's own error, whose traceback shows the author of a runtime where it failed."""


_NO_PROBLEM = Finding(None)


def checked_verdict(verdict: Any, function: str) -> str | None:
    """A predicate's False would otherwise pass for "no problem"."""
    if verdict is None or (isinstance(verdict, str) and verdict):
        return verdict
    raise ConfigError(f"{function} must return the problem as text, or None for a right file, and not {verdict!r:.60}")


def outputs_of(run: Run, inputs: list[Tensor]) -> list[Tensor]:
    """A runtime may return tensors or NumPy arrays, in any container."""
    with torch.no_grad():
        return tensors_in(map_leaves(lambda y: torch.tensor(y) if isinstance(y, np.ndarray) else y, run(inputs)))


@dataclass(frozen=True)
class Draft:
    """A file that is written, but not yet checked and moved into place.

    Attributes:
        job: the export that wrote the file.
        path: where the draft lies.
        notes: what `Runtime.write` returned.
        rounds_float_inputs: whether the file has kernels that round an input which the student leaves float.
    """

    job: ExportJob
    path: Path
    notes: Any = None
    rounds_float_inputs: bool = False
    findings: list[Finding] = field(default_factory=list, init=False)

    def find_problem(
        self, runtime: str, load: Callable[[Path], Run], compare: Comparison = Outcome.beyond_ties
    ) -> str | None:
        """Run the file beside the student on several inputs and sizes. Returns the first difference, or None.

        Args:
            runtime: the runtime's name, for the message.
            load: opens the file, as `Runtime.load` does.
            compare: says why the outputs for one input are wrong, or returns None.
        """
        self.findings.append(self._find(runtime, load, compare))
        return self.findings[-1].problem

    def _find(self, runtime: str, load: Callable[[Path], Run], compare: Comparison) -> Finding:
        try:
            run = load(self.path)
        except Exception as error:
            return Finding(str(self.job.refusal(f"{runtime} cannot load the file: {whole_reason(error)}")), error)
        with rounding_once(self.job.reference), routing_as_deployed():
            for trial in progress(self.job.trials(), "verifying"):
                problem, cause = self._try(trial, run, compare)
                if problem:
                    return Finding(self._in_full(problem, runtime, trial.sizes), cause)
        for sizes in undeclared_sizes(self.job.interface):
            if problem := self._unless_it_raises(run, sizes):
                return Finding(self._in_full(problem, runtime, sizes))
        return _NO_PROBLEM

    def _try(self, trial: Trial, run: Run, compare: Comparison) -> Finding:
        finding = _NO_PROBLEM
        for draw in trial.draws:
            call = in_float32(draw(self.job.interface.resized(trial.sizes)))
            finding = self._finding_at(call, trial, run, compare)
            if finding.problem is None:
                break
        return finding

    def _finding_at(self, call: Call, trial: Trial, run: Run, compare: Comparison) -> Finding:
        pairs = zip(tensors_in(call), tensors_in(self.job.interface.example), strict=True)
        actual: list[Tensor] = []
        failure = None
        try:
            actual = outputs_of(run, [x.to(like.dtype, copy=True) for x, like in pairs])
        except Exception as error:
            failure = Finding(whole_reason(error), error)
        has_crashed = failure is not None and isinstance(failure.cause, Crash)
        if failure and trial.is_edge and not has_crashed:
            return _NO_PROBLEM

        student = self.job.intermediates.wrap(self.job.reference, actual)
        try:
            expected = tensors_in(call.dry_run(student))
        except GuardError as error:
            if failure:  # The file is right to raise an error here, but not to crash.
                return failure if has_crashed else _NO_PROBLEM
            if 1 in trial.sizes.values():  # Capture has looked into the guards that a size of one breaks.
                return _NO_PROBLEM
            return Finding(f"it gives a result although {error}")
        except Exception:  # The file need not take what the model does not.
            return _NO_PROBLEM
        if failure:
            return failure
        if trial.sizes and any(y.isnan().any() for y in expected):  # The model has no answer at this size.
            return _NO_PROBLEM
        if len(actual) != len(expected):
            return Finding(f"it gives {len(actual)} tensors or arrays instead of {len(expected)}")
        # A runtime resizes a detector's pictures less exactly than a close comparison would need.
        is_rough = trial.is_rough or bool(self.job.intermediates.names)
        meaningful = functools.partial(self.job.meaningful, call)
        verdict = compare(Outcome(student, call, expected, actual, is_rough, self.rounds_float_inputs, meaningful))
        return Finding(checked_verdict(verdict, "a comparison"))

    def _unless_it_raises(self, run: Run, sizes: Sizes) -> str | None:
        try:
            run(tensors_in(self.job.interface.resized(sizes).copy()))
        except Crash as crash:
            return whole_reason(crash)
        except Exception:
            return None
        return "it gives a result, but should raise an error: the size breaks the `max` or `multiple_of` of its FreeDim"

    def _in_full(self, problem: str, runtime: str, sizes: Sizes) -> str:
        where = f" at {sizes}" if sizes else ""
        problem = f"in {runtime} the file differs from the student{where}: {problem}"
        if not sizes and not self.job.has_python:
            return problem
        interface = self.job.interface
        changed = [label for label, size in sizes.items() if size != interface.sizes[label]]
        way_out = to_fix(changed) if changed and not interface.implied else ""
        return str(refusal(self.job.model, problem, way_out=way_out))
