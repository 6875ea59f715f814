"""A wholly int8 `.tflite`, for LiteRT and for the compilers of NPUs."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxquant.errors import ConfigError, ExportError
from fxquant.export.job import ExportJob, in_float32
from fxquant.export.lowering import Primitives
from fxquant.export.refusals import refusal
from fxquant.files import staged
from fxquant.graph.state import isolated
from fxquant.runtimes.litert.check import verify_file
from fxquant.runtimes.litert.translation import Translation


def export_litert(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    io_dtype: torch.dtype = torch.float32,
    channels_last: bool = True,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    verify: bool = True,
) -> Path:
    """Write a student of the target `"litert"` with int8 operators alone. Returns the path.

    The file takes the tensors of `example_inputs`, at exactly their sizes, and returns those of the result, both
    flattened in order.

    Args:
        io_dtype: of its inputs and outputs: `torch.float32`, or `torch.int8`, which an NPU needs to run all of it.
        channels_last: inputs and outputs with four axes are NHWC. All others keep torch's order.
        verify: run the file against the student, with XNNPACK and with the built-in kernels, before it is moved into
            place.
    """
    if importlib.util.find_spec("ai_edge_litert") is None:
        raise ExportError("export_litert needs LiteRT: pip install 'fxquant[litert]'")
    if io_dtype not in (torch.float32, torch.int8):
        raise ConfigError(f"io_dtype must be torch.float32 or torch.int8, not {io_dtype!r}")
    with staged(path) as draft, isolated(seed=0), torch.no_grad():
        job = ExportJob(student, example_inputs, input_names, None, False)
        if job.has_python:
            raise refusal(job.model, "LiteRT runs only graphs")
        inputs, outputs = job.interface.names, job.output_names(output_names)
        lowered = job.lowered(Primitives())
        translation = Translation(lowered, in_float32(job.interface.example), io_dtype == torch.int8, channels_last)
        sides = zip(inputs, translation.inputs, strict=True), zip(outputs, translation.outputs, strict=True)
        draft.write_bytes(translation.file.to_bytes(*map(dict, sides)))
        if verify:
            verify_file(job, lowered, translation, draft.read_bytes())
    return Path(path)
