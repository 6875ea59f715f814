"""How each format is written and run, for a property test."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxquant import export
from fxquant.export.isolation import Session, worker
from fxquant.export.job import Run
from fxquant.export.torch.program import load_program
from fxquant.runtimes.onnxruntime import write as onnxruntime
from fxquant.runtimes.openvino import write as openvino
from fxquant.runtimes.qnn import write as qnn


class FileFormat(NamedTuple):
    target: str
    write: Callable[..., Any]
    load: Callable[[Path], Run]
    package: str | None = None
    """What must be installed."""
    takes_free_dims: bool = True
    has_fixed_sizes: bool = False
    may_raise: bool = False
    """Whether it raises an error at sizes that `torch.export` did not vouch for."""
    declines_with: str | None = None
    """The words by which its runtime declines a file or a size. That is a refusal, and no wrong result."""

    @property
    def is_installed(self) -> bool:
        return self.package is None or importlib.util.find_spec(self.package) is not None


def _load_torchscript(path: Path) -> Run:
    loaded = torch.jit.load(path)
    return lambda tensors: loaded(*tensors)


def _load_litert(path: Path) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    file, session = Interpreter(str(path)), Session(worker.load_in_litert, path.read_bytes(), "AUTO")
    inputs, outputs = (
        [port["index"] for port in side] for side in (file.get_input_details(), file.get_output_details())
    )

    def run(tensors: list[Tensor]) -> list[Tensor]:
        found = session({index: x.numpy() for index, x in zip(inputs, tensors, strict=True)}, outputs)
        return [torch.as_tensor(found[index]) for index in outputs]

    return run


def _load_executorch(path: Path) -> Run:
    return Session(worker.load_in_executorch, path.read_bytes())


_in_onnxruntime = functools.partial(onnxruntime.load, fuses=True)
_fixed = functools.partial(FileFormat, takes_free_dims=False, has_fixed_sizes=True)
FORMATS = {
    "onnx": FileFormat("onnxruntime", export.export_onnx, _in_onnxruntime),
    "openvino": FileFormat("openvino", export.export_onnx, openvino.load, "openvino"),
    "tensorrt": FileFormat("tensorrt", export.export_onnx, _in_onnxruntime),
    "torchscript": FileFormat("onnxruntime", export.export_torchscript, _load_torchscript, takes_free_dims=False),
    "program": FileFormat(
        "onnxruntime", export.export_program, load_program, may_raise=True, declines_with="Guard failed"
    ),
    "package": FileFormat(
        "onnxruntime", export.export_package, functools.partial(Session, worker.load_package), may_raise=True
    ),
    "qnn": _fixed("qnn", export.export_onnx, qnn.load, "onnxruntime_qnn", declines_with="EP_FAIL"),
    "litert": _fixed(
        "litert", functools.partial(export.export_litert, channels_last=False), _load_litert, "ai_edge_litert"
    ),
    "executorch": _fixed("executorch", export.export_executorch, _load_executorch, "executorch"),
}
