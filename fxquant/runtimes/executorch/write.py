"""`.pte` files for ExecuTorch, delegated to XNNPACK."""

import importlib
from pathlib import Path

from torch import Tensor

from fxquant.errors import ExportError, summary
from fxquant.export import Draft, ExportJob, Outcome, Runtime, isolation
from fxquant.export.job import Run
from fxquant.export.messages import quiet
from fxquant.export.metadata import metadata_of
from fxquant.export.runtime import InputShapes
from fxquant.graph.info import info_of
from fxquant.runtimes.executorch import run
from fxquant.runtimes.executorch.decompositions import decompositions
from fxquant.runtimes.executorch.grids import put_on_integers
from fxquant.runtimes.executorch.inputs import read_input_shapes, require_bounds, shapes_as_constant_method
from fxquant.runtimes.executorch.metadata import read_constant_methods
from fxquant.runtimes.executorch.primitives import XnnpackPrimitives
from fxquant.runtimes.executorch.table import EXECUTORCH


class ExecuTorch(Runtime):
    suffix = ".pte"
    package = "executorch"
    extra = "executorch"
    takes_dynamic_shapes = True
    has_dynamic_batch = False
    needs_bounds = True
    holds_text_models = True

    def require_package(self) -> None:
        """A release of ExecuTorch imports only with the torch that it was built for."""
        super().require_package()
        try:
            with quiet():
                importlib.import_module("fxquant.runtimes.executorch.backend")
        except ImportError as error:
            raise ExportError(f"a file for {self.name} needs: {self.install_command} ({summary(error)})") from error

    def as_stored(self, x: Tensor) -> Tensor:
        """`contiguous()` would leave the strides of a channels-last image with one channel, and a file records them."""
        return run.in_plain_layout(x)

    def write(self, job: ExportJob, path: Path) -> None:
        from fxquant.runtimes.executorch import backend

        require_bounds(job.interface)
        target = info_of(job.model).target or EXECUTORCH
        program = job.program(XnnpackPrimitives(target.name))
        try:
            with quiet():
                program = program.run_decompositions(dict(decompositions()))
                put_on_integers(program.graph_module)
                content = backend.serialize(program, metadata_of(job) | shapes_as_constant_method(job.interface))
        except Exception as error:
            raise job.refusal(f"ExecuTorch cannot lower it: {summary(error)}") from error
        path.write_bytes(content)

    def load(self, path: Path) -> Run:
        return isolation.start(run.load, path)

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return isolation.start(run.load, path, threads)

    def check(self, draft: Draft) -> str | None:
        return draft.find_problem(self.name, self.load, Outcome.beyond_arithmetic)

    def metadata(self, path: Path) -> dict[str, str]:
        return read_constant_methods(path)

    def input_shapes(self, path: Path) -> InputShapes:
        return read_input_shapes(path)


RUNTIME = ExecuTorch()
