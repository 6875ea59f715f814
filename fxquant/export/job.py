"""What every writer starts from: a float32 copy of the student on the CPU, and an example that it accepts."""

import contextlib
import copy
import gc
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, DataError, ExportError, GuardError, ModelError, summary
from fxquant.export.decompositions import Forms
from fxquant.export.flat import FlatExport
from fxquant.export.graph_lowering import lower
from fxquant.export.interface import FreeDims, Interface, Sizes, checked_names, is_in_order, output_names_of
from fxquant.export.isolation import Crash
from fxquant.export.lowering import Primitives
from fxquant.export.refusals import Unverified, refusal, to_fix, whole_reason
from fxquant.export.sizes import awkward, smallest, undeclared
from fxquant.export.taps import Taps
from fxquant.export.verify import forget_last_call, mismatch, remembers_calls
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.examples import give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import clone, rounding_once, unwrap
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors
from fxquant.nn.live_norms import refuse_live_norms
from fxquant.nn.quantizers import why_uncalibrated
from fxquant.running.evaluator import progress
from fxquant.tracing.caches import forget_caches

Run = Callable[[list[Tensor]], Any]
DRAWS = 4


def in_float32(call: Call) -> Call:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, call)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch's exporters print whole graphs when they fail, and warn of their own internals when they do not.

    They also make millions of small objects, and each sweep for cycles would visit all of torch's too.
    """
    level, thresholds = logging.root.manager.disable, gc.get_threshold()
    logging.disable(logging.CRITICAL)
    gc.set_threshold(200_000)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        gc.set_threshold(*thresholds)


def require_captured(student: Any) -> Captured:
    student = unwrap(student) if isinstance(student, nn.Module) else student
    if not isinstance(student, Captured):
        raise ModelError(
            f"cannot export a {type(student).__name__}: pass the result of quantize, fold_batchnorm or capture"
        )
    refuse_live_norms(student)
    return student


class Trial(NamedTuple):
    sizes: Sizes
    draws: Sequence[Callable[[Call], Call]]
    """Each makes an input from the example. It is enough that one passes."""
    is_rough: bool = False
    is_edge: bool = False


class ExportJob:
    raises_beyond = False
    """See `FlatExport`."""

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
        student = require_captured(student)
        if problem := why_uncalibrated(student):
            raise ExportError(f"the file would not be quantized: {problem}")
        self.model = copy_on_cpu(student)
        example = map_tensors(Tensor.cpu, Call.of(example_inputs))
        try:
            result = example.dry_run(self.model)
        except Exception as error:
            raise DataError(f"the student does not run on example_inputs: {summary(error)}") from error
        if info_of(self.model).is_made_up:
            give_example(self.model, example)
        self.interface = Interface.of(self.model, map_tensors(stored, example), input_names, free_dims, free_batch)
        self.output_dtypes = [stored(y).dtype for y in tensors_in(result)]
        self._output_names = output_names_of(result, self.interface.names)
        self.model.float()
        self.has_python = bool(opaque_modules(self.model))
        self.taps = Taps()
        self.may_round_more, self.rounds_more = True, False
        """Whether the file may have, and has, kernels that round a float input although the student does not."""
        self._edges = smallest(self.interface)

    def output_names(self, given: Sequence[str] | None) -> list[str]:
        names = checked_names(given, "output", self._output_names)
        if clash := set(names) & set(self.interface.names):
            raise ConfigError(f"{sorted(clash)} would name both an input and an output; pass other output_names")
        return names

    def with_model(self, model: Captured) -> "ExportJob":
        """The job of exporting a part of the student, which takes the same inputs."""
        job, result = copy.copy(self), in_float32(self.interface.example).dry_run(model)
        job.model, job.output_dtypes = model, [y.dtype for y in tensors_in(result)]
        job._output_names = output_names_of(result, self.interface.names)
        return job

    def lowered(self, primitives: Primitives) -> Captured:
        lower(result := clone(self.model), primitives)
        return result

    def stateless(self, primitives: Primitives) -> Captured:
        """Lowered, for a file that keeps no state."""
        example = in_float32(self.interface.example)
        if self.interface.lacks_batch:
            warnings.warn(
                "the file takes only the example's sizes, since no axis was found along which the model takes "
                "another batch. Name the axes in free_dims, or pass free_batch=False",
                stacklevel=4,
            )
        if self.has_python:
            with rounding_once(self.model):
                if remembers_calls(self.model, example):
                    raise refusal(self.model, "its result depends on earlier calls, and a file keeps no state")
                forget_last_call(self.model, example)
                forget_caches(self.model, example, self.model.batch_axes)
        return self.lowered(primitives)

    def program(self, primitives: Primitives) -> torch.export.ExportedProgram:
        return self.exported(self.stateless(primitives), Forms)

    def exported(self, lowered: Captured, forms: type[Forms]) -> torch.export.ExportedProgram:
        with quiet():
            program, self._edges, has_decided = FlatExport(
                lowered, self.interface, self.output_dtypes, forms, self.raises_beyond
            ).run()
        self.has_python |= has_decided
        return program

    def verify(self, load: Callable[[], Run], runtime: str, *, closely: bool = True) -> None:
        """Compare a written file with the student on several inputs and sizes. The loaded file takes flat tensors.

        At sizes that `torch.export` gave no promise for, the file may raise an error, but not give a wrong result.
        """
        try:
            run = load()
        except Exception as error:
            problem = f"{runtime} cannot load the file: {whole_reason(error)}"
            raise refusal(self.model, problem, kind=Unverified) from error
        closely &= not self.taps.names  # a runtime resizes pictures less exactly than that would need
        with rounding_once(self.model):
            for trial in progress(self.trials(), "verifying"):
                self._try(trial, run, runtime, closely and not trial.is_rough)
        for sizes in undeclared(self.interface):
            self._require(sizes, runtime, self._unless_it_raises(run, sizes))

    def _unless_it_raises(self, run: Run, sizes: Sizes) -> str | None:
        try:
            run(tensors_in(self.interface.resized(sizes).copy()))
        except Crash as crash:
            return whole_reason(crash)
        except Exception:
            return None
        return "it gives a result although that is no multiple of what free_dims declares"

    def _try(self, trial: Trial, run: Run, runtime: str, closely: bool) -> None:
        # A rounding may fall otherwise in the file and not in the student. A fault shows in every draw.
        for vary in trial.draws:
            call = in_float32(vary(self.interface.resized(trial.sizes)))
            if not (problem := self._problem(run, call, trial.sizes, closely, trial.is_edge)):
                break
        self._require(trial.sizes, runtime, problem)

    def trials(self) -> list[Trial]:
        usual = []
        for label, size in self.interface.sizes.items():
            step = self.interface.step(label)
            if label == "batch":
                usual.append({label: step if size > step else 2 * step})
            elif label not in self.interface.implied:
                usual.append({label: max(2 * size, 3 * step)})
        drawn = [self.like_the_data] * DRAWS
        edges = [sizes for sizes in self._edges if not sizes.items() <= self.interface.sizes.items()]
        # Python may take another side of a branch for other values, and select otherwise after the least difference.
        opposite = [Trial({}, [lambda call: call.perturbed(-1.0)] * DRAWS)] * bool(opaque_modules(self.model))
        return [
            Trial({}, [Call.copy] + [Call.perturbed] * DRAWS * bool(self.taps.names), is_rough=True),
            Trial({}, [Call.perturbed] * DRAWS),
            *opposite,
            *(Trial(sizes, drawn) for sizes in usual or [{}]),
            *(Trial(sizes, drawn) for sizes in awkward(self.interface) if sizes not in edges),
            *(Trial(sizes, drawn, is_edge=True) for sizes in edges if sizes not in usual),
        ]

    def like_the_data(self, call: Call) -> Call:
        """An example of zeros, or of the wrong magnitude, would leave layers idle and hide their faults."""
        spreads, tensors = info_of(self.model).input_spreads, tensors_in(call.perturbed())
        drawn = [x if is_in_order(x) else spread.draw(x) for spread, x in zip(spreads, tensors, strict=False)]
        drawn += tensors[len(spreads) :]
        floats_only = [new if new.is_floating_point() else old for new, old in zip(drawn, tensors, strict=True)]
        choices = (with_tensors(call, choice) for choice in (drawn, floats_only))
        if all(x.is_floating_point() for x in drawn) and not self.has_python:  # a graph takes any floats
            return next(choices)
        return next((choice for choice in choices if in_float32(choice).is_accepted_by(self.model)), call.perturbed())

    def _problem(self, run: Run, call: Call, sizes: Sizes, closely: bool, is_edge: bool = False) -> str | None:
        """At an edge the file may raise an error. At a size where the student gives NaN, it may give anything."""
        pairs = zip(tensors_in(call), tensors_in(self.interface.example), strict=True)
        actual, failure, has_crashed = [], None, False
        try:
            with torch.no_grad():
                actual = tensors_in(run([x.to(like.dtype, copy=True) for x, like in pairs]))
        except Exception as error:
            failure, has_crashed = whole_reason(error), isinstance(error, Crash)
        if failure and is_edge and not has_crashed:
            return None
        student = self.taps.around(self.model, actual)
        try:
            expected = tensors_in(call.dry_run(student))
        except GuardError as error:  # capture has looked into those that a size of one breaks
            if failure:
                return failure if has_crashed else None
            return None if 1 in sizes.values() else f"it gives a result although {error}"
        except Exception:  # what the model does not take, the file need not
            return None
        if failure or (sizes and any(y.isnan().any() for y in expected)):
            return failure
        return mismatch(student, call, expected, actual, closely, self.rounds_more)

    def _require(self, sizes: Sizes, runtime: str, problem: str | None) -> None:
        if problem:
            problem = f"in {runtime} the file differs from the student{f' at {sizes}' if sizes else ''}: {problem}"
            if sizes or self.has_python:
                changed = [label for label, size in sizes.items() if size != self.interface.sizes[label]]
                way_out = to_fix(changed) if changed and not self.interface.implied else ""
                raise refusal(self.model, problem, way_out=way_out, kind=Unverified)
            raise Unverified(problem)
