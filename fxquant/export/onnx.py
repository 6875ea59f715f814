"""Standard Q/DQ ONNX with integer weights."""

import glob
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from fxquant.errors import ConfigError, summary
from fxquant.export import onnx_graph
from fxquant.export.flat import FreeDims, checked_names, refusal
from fxquant.export.job import ExportJob, quiet
from fxquant.export.lowering import Primitives
from fxquant.export.onnx_optimizer import optimize
from fxquant.export.onnx_runtimes import verify_file
from fxquant.files import staged
from fxquant.graph.state import isolated
from fxquant.nn import WeightQuantizer
from fxquant.targets import ONNXRUNTIME

_BRIDGE = ".bridge"
_LARGEST_PROTOBUF = 2**31 - 2**27  # with room for the graph itself


def export_onnx(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Fold BatchNorm and write the student, or any captured float graph, as ONNX. Returns the path.

    The file takes the tensors of `example_inputs` and returns those of the result, both flattened in order.

    Args:
        free_dims: further free dimensions by input name, such as `{"x": {2: "height", 3: "width"}}`.
        free_batch: False fixes the batch size at the example's.
        verify: run the file against the student, in the runtime that it is for, before it is moved into place.
    """
    with staged_model(path) as draft, isolated(seed=0):
        job = ExportJob(student, example_inputs, input_names, free_dims, free_batch, storable)
        save(standard_model(job, output_names), draft)
        if verify or job.has_python:  # nothing else would show that an opaque module's branch was frozen
            verify_file(job, draft)
    return Path(path)


def standard_model(job: ExportJob, output_names: Sequence[str] | None) -> ir.Model:
    is_narrow = any(each.grid.bits < 8 for each in job.model.modules() if isinstance(each, WeightQuantizer))
    # A converter for an NPU looks for the weights themselves.
    packs_weights = is_narrow and job.model.meta.get("target", ONNXRUNTIME).allows_float
    onnx_graph.finish(model := translate(job, output_names, onnx_graph.QuantizeDequantize()), packs_weights)
    return model


def storable(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x  # NumPy, and so most callers of a runtime, have no bfloat16


def translate(job: ExportJob, output_names: Sequence[str] | None, primitives: Primitives) -> ir.Model:
    count, inputs = len(job.output_dtypes), job.interface.names
    outputs = checked_names(output_names, "output", ["output"] if count == 1 else [f"output_{i}" for i in range(count)])
    if clash := set(outputs) & set(inputs):
        raise ConfigError(f"{sorted(clash)} would name both an input and an output; pass other output_names")
    program = job.program(primitives)
    try:
        with quiet():
            names: Any = {"input_names": inputs, "output_names": outputs}
            exported = torch.onnx.export(
                program, **names, opset_version=onnx_graph.OPSET, optimize=False, verbose=False
            )
            assert exported is not None
            optimize(exported.model)
    except Exception as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        raise refusal(job.model, summary(error)) from error
    onnx_graph.rename_dimensions(exported.model.graph, job.interface.free)
    return exported.model


def is_large(model: ir.Model) -> bool:
    tensors = (value.const_value for value in model.graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor) > _LARGEST_PROTOBUF


def save(model: ir.Model, path: Path) -> None:
    ir.save(model, path, format="protobuf", external_data=f"{path.name}.data" if is_large(model) else None)


@contextmanager
def staged_model(path: str | os.PathLike[str]) -> Iterator[Path]:
    """As `staged`. A graph and its data file cannot be replaced at one stroke, so a bridge stands in meanwhile.

    The bridge is the new graph with its weights under another name. At every moment the graph has its own weights.
    """
    with staged(path) as draft:
        yield draft
        folder, data = draft.parents[1], f"{draft.name}.data"
        if draft.with_name(data).exists() and (folder / data).exists():
            with staged(path) as bridge:
                ir.save(ir.load(draft, "protobuf"), bridge, "protobuf", f"{data}.{secrets.token_hex(4)}{_BRIDGE}")
    for leftover in folder.glob(f"{glob.escape(data)}.*{_BRIDGE}"):
        leftover.unlink(missing_ok=True)
