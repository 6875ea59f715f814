"""`.pt2` files that need only torch: an exported program, or one compiled by AOTInductor."""

import functools
import io
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from fxquant.errors import ExportError, summary
from fxquant.export.faults import naming_the_op
from fxquant.export.interface import FreeDims
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run, quiet
from fxquant.export.lowering import IntegerLayer, Primitives
from fxquant.export.torch.archives import write_archive
from fxquant.files import staged
from fxquant.graph.state import isolated
from fxquant.graph.trees import map_tensors


def export_program(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Write the student with integer weights for `torch.export.load`. The options are those of `export_onnx`.

    The program takes the tensors of `example_inputs`, flattened in order, and returns one tensor or a flat tuple.
    """
    with staged(path) as draft, isolated(seed=0), quiet():
        job = ExportJob(student, example_inputs, None, free_dims, free_batch)
        with naming_the_op(job, lambda part: _write_program(part, draft)):
            _write_program(job, draft, verify)
    return Path(path)


def _write_program(job: ExportJob, path: Path, verify: bool = True) -> None:
    program = job.program(Primitives())
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # they are the user's data
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    try:
        torch.export.save(program, content := io.BytesIO())
    except RuntimeError as error:
        raise ExportError(f"torch cannot store the program: {summary(error)}") from error
    write_archive(content, path)
    if verify or job.has_python:
        job.verify(lambda: load_program(path), "torch")


def load_program(path: Path) -> Run:
    with path.open("rb") as file:  # by name, torch would insist on the suffix .pt2
        loaded = torch.export.load(file).module()
    return lambda tensors: loaded(*tensors)


def export_package(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Compile the student for this CPU with AOTInductor, for `torch._inductor.aoti_load_package`.

    It needs a C++ compiler. Inputs, outputs and options are those of `export_program`.
    """
    with staged(path) as draft, isolated(seed=0), quiet(), torch.no_grad():
        job = ExportJob(student, example_inputs, None, free_dims, free_batch)
        with naming_the_op(job, lambda part: _write_package(part, draft)):
            _write_package(job, draft, verify)
    return Path(path)


def _write_package(job: ExportJob, path: Path, verify: bool = True) -> None:
    from torch import _inductor  # slow to import

    program, content = job.program(_OneDnn()), io.BytesIO()
    try:
        _inductor.aoti_compile_and_package(program, package_path=content, inductor_configs={"freezing": True})
    except Exception as error:
        raise ExportError(f"AOTInductor cannot compile the model: {summary(error)}") from error
    write_archive(content, path)
    if verify or job.has_python:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copy(path, Path(folder, "model.pt2")))  # torch insists on the suffix
            job.verify(lambda: Session(worker.load_package, copy), "torch")


@functools.cache
def _declare_packing() -> None:
    """torch cannot trace oneDNN's packing of weights without being told its shape. Inductor then folds it."""
    torch.library.register_fake("onednn::qconv_prepack", lambda weight, *_: torch.empty_like(weight))
    torch.library.register_fake("onednn::qlinear_prepack", lambda weight, *_: weight.new_empty(weight.shape[::-1]))


class _OneDnn(Primitives):
    """Calls oneDNN's integer kernels. Inductor fuses all that lies between two of them into one loop."""

    def __init__(self) -> None:
        _declare_packing()

    def prepare(self, layer: IntegerLayer) -> bool:
        return len(layer.geometry.kernel) in (0, 2) and layer.suits_torch_kernels(layer.weight, layer.weight.shape[1])

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        geometry, grid = layer.geometry, layer.input_grid
        if not layer.note or not grid or (geometry.kernel and x.dim() != 4):
            return super().compute(x, layer)
        codes = (x * (1 / grid.plain_scale) + (grid.plain_zero + 0.5)).to(torch.uint8)  # x lies on the grid already
        scales, zero_points = layer.row_scales(), torch.zeros(geometry.out_channels, dtype=torch.int64)
        result: Any = (1.0, 0, torch.float32, "none", [], "")
        if not geometry.kernel:
            packed = torch.ops.onednn.qlinear_prepack(layer.weight, None)
            operands = (codes, grid.plain_scale, grid.plain_zero, packed, scales, zero_points, layer.float_bias())
            return torch.ops.onednn.qlinear_pointwise(*operands, *result)
        packed = torch.ops.onednn.qconv_prepack(
            layer.weight, scales, grid.plain_scale, grid.plain_zero, *geometry.conv_options, None
        )
        operands = (codes, grid.plain_scale, grid.plain_zero, packed, scales, zero_points, layer.float_bias())
        return torch.ops.onednn.qconv_pointwise(*operands, *geometry.conv_options, *result)
