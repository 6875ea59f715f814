"""What every writer starts from: a float32 copy of the student on the CPU, and an example that it accepts."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import DataError, ExportError, ModelError, summary
from fxquant.export.flat import FreeDims, Interface, export_flat, refusal
from fxquant.export.lowering import Primitives, lower
from fxquant.export.verify import mismatch, remembers_calls
from fxquant.graph.calls import Call
from fxquant.graph.devices import copy_on_cpu
from fxquant.graph.examples import give_example
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import clone, unwrap
from fxquant.graph.trees import map_tensors, tensors_in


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


class Subject:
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
        self.model = copy_on_cpu(student)
        example = map_tensors(Tensor.cpu, Call.of(example_inputs))
        try:
            self.output_dtypes = [stored(y).dtype for y in tensors_in(example.rehearse(self.model))]
        except Exception as error:
            raise DataError(f"the student does not run on example_inputs: {summary(error)}") from error
        if self.model.meta.get("is_made_up"):
            give_example(self.model, example)
        self.interface = Interface.of(self.model, map_tensors(stored, example), input_names, free_dims, free_batch)
        self.model.float()
        self.has_python = bool(opaque_modules(self.model))

    def lowered(self, primitives: Primitives) -> Captured:
        lower(result := clone(self.model), primitives)
        return result

    def program(self, primitives: Primitives) -> torch.export.ExportedProgram:
        if self.has_python and remembers_calls(self.model, in_float32(self.interface.example)):
            raise refusal(self.model, "its result depends on earlier calls, and a file keeps no state")
        lowered = self.lowered(primitives)
        with quiet():
            return export_flat(lowered, self.interface, self.output_dtypes)

    def verify(self, run: Callable[[list[Tensor]], Any]) -> None:
        """Compare a written file, which `run` calls on flat tensors, with the student at several sizes."""
        dtypes = [x.dtype for x in tensors_in(self.interface.example)]

        def run_flat(tensors: list[Tensor]) -> list[Tensor]:
            with torch.no_grad():
                return tensors_in(run([x.to(dtype, copy=True) for x, dtype in zip(tensors, dtypes, strict=True)]))

        other_sizes = [
            {label: 1 if size > 1 else 3} if label == "batch" else {label: size * 2}
            for label, size in self.interface.sizes.items()
        ]
        for sizes in [{}, *other_sizes]:
            call = in_float32(self.interface.resized(sizes))
            if not call.is_accepted_by(self.model):
                continue
            try:
                problem = mismatch(self.model, call, run_flat)
            except Exception as error:
                problem = summary(error)
            if problem and not (sizes or self.has_python):
                raise ExportError(f"the file differs from the student on the example: {problem}")
            if problem:
                where = f" at {sizes}" if sizes else ""
                raise refusal(self.model, f"the file differs from the student on the example{where}: {problem}")
