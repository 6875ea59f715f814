"""What every writer starts from: a float32 copy of the student on the CPU, and an example that it accepts."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, DataError, ExportError, ModelError, summary
from fxquant.export.decompositions import Decompositions
from fxquant.export.fixed_sizes import at_fixed_sizes
from fxquant.export.flat import FlatExport
from fxquant.export.graph_lowering import lower
from fxquant.export.interface import FreeDims, Interface, Sizes, checked_names, is_in_order, output_names_of
from fxquant.export.intermediates import IntermediateOutputs
from fxquant.export.lowering import Primitives
from fxquant.export.messages import quiet
from fxquant.export.own_grids import fix_own_grids
from fxquant.export.refusals import refusal
from fxquant.export.sizes import awkward_sizes, smallest_sizes
from fxquant.export.verify import forget_last_call, remembers_calls
from fxquant.graph.calls import Call
from fxquant.graph.copying import clone
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.examples import give_example
from fxquant.graph.info import info_of
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.ops import Op, ops
from fxquant.graph.state import rounding_once, unwrap
from fxquant.graph.trees import map_tensors, tensors_in, with_tensors
from fxquant.nn.quantizers import why_uncalibrated
from fxquant.tracing.caches import forget_caches
from fxquant.tracing.source_lines import warn

Run = Callable[[list[Tensor]], Any]
"""A loaded file. It takes the inputs as a flat list, and returns the outputs in order."""

DRAWS = 4
"""The inputs that a trial may try. A rounding that falls the other way spoils one of them, and a fault spoils all."""


def in_float32(call: Call) -> Call:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, call)


def require_captured(student: Any) -> Captured:
    student = unwrap(student) if isinstance(student, nn.Module) else student
    if not isinstance(student, Captured):
        raise ModelError(
            f"cannot export a {type(student).__name__}: pass the result of quantize, fold_batchnorm or capture"
        )
    return student


class Trial(NamedTuple):
    """One comparison of a file with its student."""

    sizes: Sizes
    draws: Sequence[Callable[[Call], Call]]
    """Each function makes an input from the example. It is enough that one input passes."""
    is_rough: bool = False
    """The example itself may hold many exact ties, so the file is allowed more."""
    is_edge: bool = False
    """`torch.export` gave no promise for these sizes, so the file may raise an error. It may not be wrong."""


class ExportJob:
    """One export: the student, its example and the names of its inputs and outputs. `Runtime.write` receives it.

    Attributes:
        model: a float32 copy of the student on the CPU.
        interface: the example, with the name and the dynamic axes of each input.
        output_names: a name for each tensor of the result, in order.
        output_dtypes: the types that those tensors have in the file.
        has_python: whether Python takes a decision that a file cannot hold. Such a file is always verified.
    """

    raises_beyond = False
    """Whether the file raises an error at sizes that break a guard. Otherwise such a model is refused."""

    def __init__(
        self,
        student: Any,
        example_inputs: Any,
        *,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        free_dims: FreeDims | None = None,
        free_batch: bool = True,
        as_stored: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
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
        self.interface = Interface.of(self.model, map_tensors(as_stored, example), input_names, free_dims, free_batch)
        self.output_names = checked_names(output_names, "output", output_names_of(result, self.interface.names))
        if clash := set(self.output_names) & set(self.interface.names):
            raise ConfigError(f"{sorted(clash)} would name both an input and an output; pass other output_names")
        self.output_dtypes = [as_stored(y).dtype for y in tensors_in(result)]
        self.model.float()
        fix_own_grids(self.model)
        self.intermediates = IntermediateOutputs()
        # These two are facts about the student, to which `torch.export` adds. They hold for any later exporter too.
        self.has_python = bool(opaque_modules(self.model))
        self._edges = smallest_sizes(self.interface)

    @property
    def example(self) -> Call:
        """The example as `model` takes it."""
        return in_float32(self.interface.example)

    @property
    def reference(self) -> nn.Module:
        """The module whose results the file must give."""
        return self.model

    def meaningful(self, call: Call, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs as they are compared. A subclass may zero the values that no caller can use."""
        return outputs

    def refusal(self, problem: str) -> ExportError:
        """The error to raise for a student that the file cannot hold. It lists the opaque modules too."""
        return refusal(self.model, problem)

    def with_model(self, model: Captured) -> "ExportJob":
        """The job of exporting a part of the student, which takes the same inputs."""
        result = self.example.dry_run(model)
        job = copy.copy(self)
        job.model = model
        job.output_dtypes = [y.dtype for y in tensors_in(result)]
        job.output_names = output_names_of(result, self.interface.names)
        return job

    def with_intermediates(self) -> "ExportJob":
        """The job of writing a draft that also returns what each graph below an opaque module gave."""
        job = copy.copy(self)
        job.intermediates = IntermediateOutputs(self.model, self.example)
        return job

    def lowered(self, primitives: Primitives | None = None) -> Captured:
        """A copy with its BatchNorms folded, each quantizer a `FixedGrid`, and each layer an `IntegerLayer`."""
        result = clone(self.model)
        lower(result, primitives or Primitives())
        return result

    def ops(self) -> list[Op]:
        """The lowered student at the example's sizes: one op for each input, those that compute, and the output.

        No guard and no arithmetic on sizes is left. The output's one argument is a flat tuple of nodes.
        """
        if self.has_python:
            raise self.refusal("this kind of file cannot hold a module that runs its own Python")
        with torch.no_grad():
            return ops(at_fixed_sizes(self.lowered(), self.example))

    def stateless(self, primitives: Primitives) -> Captured:
        """As `lowered`, but refuses a model whose result depends on earlier calls, since a file keeps no state."""
        if self.interface.lacks_batch:
            warn(
                "the file takes only the example's sizes, since no axis was found along which the model takes "
                "another batch. Name the axes in free_dims, or pass free_batch=False"
            )
        if self.has_python:
            example = self.example
            with rounding_once(self.model):
                if remembers_calls(self.model, example):
                    raise self.refusal("its result depends on earlier calls, and a file keeps no state")
                forget_last_call(self.model, example)
                forget_caches(self.model, example, self.model.batch_axes)
        return self.lowered(primitives)

    def program(self, primitives: Primitives) -> torch.export.ExportedProgram:
        """The lowered student in ATen ops, over flat tensors."""
        return self.exported(self.stateless(primitives), Decompositions)

    def exported(self, lowered: Captured, decompositions: type[Decompositions]) -> torch.export.ExportedProgram:
        """The result of `torch.export` on a lowered student, with these decompositions applied."""
        with quiet():
            export = FlatExport(lowered, self.interface, self.output_dtypes, decompositions, self.raises_beyond)
            program, self._edges, has_decided = export.run()
        self.has_python |= has_decided
        return program

    def trials(self) -> list[Trial]:
        """The inputs and sizes at which the file is compared with the student."""
        on_example: list[Callable[[Call], Call]] = [Call.copy]
        if self.intermediates.names:
            on_example += [Call.perturbed] * DRAWS
        trials = [Trial({}, on_example, is_rough=True), Trial({}, [Call.perturbed] * DRAWS)]
        if opaque_modules(self.model):  # Its Python may take the other side of a branch for other values.
            trials.append(Trial({}, [lambda call: call.perturbed(-1.0)] * DRAWS))

        drawn = [self.like_the_data] * DRAWS
        usual = self._usual_sizes()
        edges = [sizes for sizes in self._edges if not sizes.items() <= self.interface.sizes.items()]
        trials += [Trial(sizes, drawn) for sizes in usual or [{}]]
        trials += [Trial(sizes, drawn) for sizes in awkward_sizes(self.interface) if sizes not in edges]
        trials += [Trial(sizes, drawn, is_edge=True) for sizes in edges if sizes not in usual]
        return trials

    def _usual_sizes(self) -> list[Sizes]:
        """One other size for each dynamic axis that the user asked for, and then all the bounds at once."""
        found = []
        for label, size in self.interface.sizes.items():
            step = self.interface.step(label)
            if label == "batch":
                found.append({label: step if size > step else 2 * step})
            elif label not in self.interface.implied:
                found.append({label: max(2 * size, 3 * step)})
        if self.interface.bounds:
            return [*map(self.interface.within_bounds, found), dict(self.interface.bounds)]
        return found

    def like_the_data(self, call: Call) -> Call:
        """Random inputs with the shapes of `call` and the spread of the calibration data.

        An example of zeros, or of the wrong magnitude, would leave layers idle and hide their faults.
        """
        spreads = info_of(self.model).input_spreads
        tensors = tensors_in(call.perturbed())
        drawn = [x if is_in_order(x) else spread.draw(x) for spread, x in zip(spreads, tensors, strict=False)]
        drawn += tensors[len(spreads) :]
        if all(x.is_floating_point() for x in drawn) and not self.has_python:  # A graph takes any floats.
            return with_tensors(call, drawn)
        floats_only = [new if new.is_floating_point() else old for new, old in zip(drawn, tensors, strict=True)]
        for choice in (with_tensors(call, drawn), with_tensors(call, floats_only)):
            if in_float32(choice).is_accepted_by(self.model):
                return choice
        return call.perturbed()
