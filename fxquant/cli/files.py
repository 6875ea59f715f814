"""The kinds of file that the command writes and runs, by suffix."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import fxquant as fq
from fxquant.saving.student import example_shape

Run = Callable[[Tensor], Any]


class Kind(NamedTuple):
    write: Callable[[Any, Tensor, Path], Any]
    open: Callable[[Path, nn.Module, Tensor], Run]
    input_shape: Callable[[Path], Sequence[Any]] = lambda _: ()

    def picture_size(self, path: Path) -> tuple[int, int] | None:
        """The height and width that the file was made for, if it says."""
        sides = tuple(self.input_shape(path))[2:]
        return sides if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides) else None


def _open_onnx(path: Path, *_: Any) -> Run:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: [torch.as_tensor(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]


def _onnx_shape(path: Path) -> list[int]:
    return [dim.dim_value for dim in onnx.load(path, "protobuf", False).graph.input[0].type.tensor_type.shape.dim]


KINDS = {
    ".onnx": Kind(fq.export_onnx, _open_onnx, _onnx_shape),
    ".pt": Kind(fq.export_torchscript, lambda path, *_: torch.jit.load(path)),
    ".pt2": Kind(
        fq.export_program,
        lambda path, *_: torch.export.load(path).module(),
        lambda path: torch.export.load(path).example_inputs[0][0].shape,
    ),
    ".safetensors": Kind(
        lambda student, _, path: fq.save(student, path),
        lambda path, model, example: fq.load(model, example, path),
        example_shape,
    ),
}


def kind_of(path: Path) -> Kind:
    return KINDS[path.suffix.lower()]
