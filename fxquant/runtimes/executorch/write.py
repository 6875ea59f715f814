"""`.pte` files for ExecuTorch, delegated to XNNPACK."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxquant.errors import ExportError, summary
from fxquant.export.faults import naming_the_op
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, quiet
from fxquant.export.refusals import refusal
from fxquant.files import staged
from fxquant.graph.info import info_of
from fxquant.graph.state import isolated
from fxquant.runtimes.executorch.decompositions import decompositions
from fxquant.runtimes.executorch.grids import put_on_integers
from fxquant.runtimes.executorch.primitives import XnnpackPrimitives
from fxquant.runtimes.executorch.table import EXECUTORCH


def export_executorch(
    student: fx.GraphModule, example_inputs: Any, path: str | os.PathLike[str], *, verify: bool = True
) -> Path:
    """Write a student made with `target="executorch"` as a `.pte` file that runs on XNNPACK. Returns the path.

    Its method `forward` takes the tensors of `example_inputs`, at their sizes, and returns those of the result, both
    flattened in order.

    Args:
        verify: run the file in ExecuTorch against the student before it is moved into place.
    """
    try:
        with quiet():
            import executorch  # noqa: F401

            from fxquant.runtimes.executorch import backend  # noqa: F401
    except ImportError as error:
        raise ExportError(f'a .pte file needs: pip install "fxquant[executorch]" ({summary(error)})') from error

    with staged(path) as draft, isolated(seed=0):
        job = ExportJob(student, example_inputs, free_batch=False, stored=torch.Tensor.contiguous)
        with naming_the_op(job, lambda part: _write(part, draft)):
            _write(job, draft, verify)
    return Path(path)


def _write(job: ExportJob, path: Path, verify: bool = True) -> None:
    from fxquant.runtimes.executorch import backend

    program = job.program(XnnpackPrimitives((info_of(job.model).target or EXECUTORCH).name))
    try:
        with quiet():
            program = program.run_decompositions(dict(decompositions()))
            put_on_integers(program.graph_module)
            content = backend.serialize(program)
    except Exception as error:
        raise refusal(job.model, f"ExecuTorch cannot lower it: {summary(error)}") from error
    path.write_bytes(content)
    if verify or job.has_python:
        job.verify(lambda: Session(worker.load_in_executorch, path.read_bytes()), "ExecuTorch", closely=False)
