"""The runtimes of torch's three kinds of file."""

import io
import shutil
import tempfile
import weakref
from pathlib import Path

import torch
from torch import fx

from fxquant.errors import ExportError, summary
from fxquant.export import isolation
from fxquant.export.checking import Draft
from fxquant.export.decompositions import Decompositions
from fxquant.export.job import ExportJob, Run
from fxquant.export.messages import quiet
from fxquant.export.metadata import metadata_of
from fxquant.export.runtime import InputShapes, Runtime
from fxquant.export.torch import run
from fxquant.export.torch.archives import write_archive
from fxquant.export.torch.float_codes import OnFloatCodes, TorchPrimitives
from fxquant.export.torch.metadata import read_extra_files
from fxquant.export.torch.onednn import OnOneDnn
from fxquant.export.torch.torchscript import write_script
from fxquant.graph.module import regions
from fxquant.graph.trees import map_tensors, with_tensors
from fxquant.internals.torch import aoti_compile
from fxquant.tracing.programs import input_shapes


class TorchScript(Runtime):
    suffix = ".pt"
    takes_dynamic_shapes = True
    keeps_branches = True

    def produce(self, job: ExportJob, path: Path, verify: bool) -> None:
        with quiet(), torch.no_grad():
            if verify:  # The file fixes no size, so it is tried along every axis.
                job.interface.free_inner_axes(job.model)
            super().produce(job, path, verify)

    def write(self, job: ExportJob, path: Path) -> None:
        write_script(job, path)

    def metadata(self, path: Path) -> dict[str, str]:
        return read_extra_files(path)

    def load(self, path: Path) -> Run:
        """For a model whose arguments are plain tensors."""
        loaded = torch.jit.load(path)
        return lambda tensors: loaded(*tensors)

    def check(self, draft: Draft) -> str | None:
        def load_with_the_models_arguments(path: Path) -> Run:
            loaded = torch.jit.load(path)
            return lambda tensors: with_tensors(draft.job.interface.example, tensors).on(loaded)

        return draft.find_problem(self.name, load_with_the_models_arguments)


class Program(Runtime):
    """For `torch.export.load`."""

    name = "torch"
    suffix = ".pt2"
    takes_dynamic_shapes = True
    raises_at_unpromised_sizes = True
    declines_with = "Guard failed"

    def produce(self, job: ExportJob, path: Path, verify: bool) -> None:
        with quiet():
            super().produce(job, path, verify)

    def write(self, job: ExportJob, path: Path) -> None:
        program = _program_of(job, OnFloatCodes)
        program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # They are the user's data.
        for graph in program.graph_module.modules():
            if isinstance(graph, fx.GraphModule):
                for node in graph.graph.nodes:
                    node.meta.pop("stack_trace", None)  # It holds the user's paths.
        content = io.BytesIO()
        try:
            torch.export.save(program, content)
        except RuntimeError as error:
            raise ExportError(f"torch cannot store the program: {summary(error)}") from error
        write_archive(content, path, metadata_of(job))

    def metadata(self, path: Path) -> dict[str, str]:
        return read_extra_files(path)

    def load(self, path: Path) -> Run:
        loaded = _read_program(path).module()
        return lambda tensors: loaded(*tensors)

    def input_shapes(self, path: Path) -> InputShapes:
        return {f"input{index}": shape for index, shape in enumerate(input_shapes(_read_program(path)))}


def _program_of(job: ExportJob, kernels: type[OnFloatCodes]) -> torch.export.ExportedProgram:
    lowered = job.stateless(TorchPrimitives())
    with torch.no_grad():
        for _, graph in regions(lowered):
            kernels(graph).rewrite()
    return job.exported(lowered, Decompositions)


def _read_program(path: Path) -> torch.export.ExportedProgram:
    with path.open("rb") as file:  # Given a name, torch would insist on the suffix .pt2.
        return torch.export.load(file)


class Package(Runtime):
    """Compiled for this CPU by AOTInductor."""

    name = "torch"
    suffix = ".pt2"
    takes_dynamic_shapes = True
    raises_at_unpromised_sizes = True

    def produce(self, job: ExportJob, path: Path, verify: bool) -> None:
        with quiet(), torch.no_grad():
            super().produce(job, path, verify)

    def write(self, job: ExportJob, path: Path) -> None:
        program = _program_of(job, OnOneDnn)
        content = io.BytesIO()
        try:
            aoti_compile(program, content, {"freezing": True})
        except Exception as error:
            raise ExportError(f"AOTInductor cannot compile the model: {summary(error)}") from error
        write_archive(content, path, metadata_of(job))

    def metadata(self, path: Path) -> dict[str, str]:
        return read_extra_files(path)

    def load(self, path: Path) -> Run:
        """torch insists on the suffix, so it gets a copy, which lasts as long as the result."""
        folder = tempfile.TemporaryDirectory()
        loaded = isolation.start(run.load_package, shutil.copy(path, Path(folder.name, "model.pt2")))
        weakref.finalize(loaded, folder.cleanup)
        return loaded
