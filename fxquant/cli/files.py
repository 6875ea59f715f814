"""The kinds of file that the command writes and runs, by suffix."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import fxquant as fq
from fxquant.runtimes.onnxruntime.write import as_function
from fxquant.saving.student import example_shape

Run = Callable[..., Any]


class Kind(NamedTuple):
    write: Callable[..., Any]
    open: Callable[[Path, nn.Module, Any], Run]
    input_shape: Callable[[Path], Sequence[Any]] = lambda _: ()
    target: str | None = None
    """The one that such a file needs, which is also the name of the extra with its runtime."""
    package: str = "torch"
    holds_text: bool = False

    def picture_size(self, path: Path) -> tuple[int, int] | None:
        """The height and width that the file was made for, if it says."""
        sides = tuple(self.input_shape(path))[2:]
        return sides if len(sides) == 2 and all(type(side) is int and side > 0 for side in sides) else None


def _open_onnx(path: Path, _: nn.Module, example: Any) -> Run:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    if isinstance(example, dict):
        return functools.partial(_on_tokens, session)
    run = as_function(session)
    return _one_by_one(lambda x: run([x])) if session.get_inputs()[0].shape[0] == 1 else lambda x: run([x])


def _on_tokens(session: onnxruntime.InferenceSession, **tokens: Any) -> list[Tensor]:
    """A file with a cache is given an empty one."""
    ports, mask = session.get_inputs(), tokens["attention_mask"]
    cache = {
        port.name: torch.zeros(len(mask), port.shape[1], 0, port.shape[3]) for port in ports if "past_key" in port.name
    }
    tokens |= cache | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    if unknown := [port.name for port in ports if port.name not in tokens]:
        raise fq.ModelError(f"the file takes {unknown}, and so is not of this text model")
    return as_function(session)([tokens[port.name] for port in ports])[: 1 if cache else None]


def _one_by_one(run: Run) -> Run:
    return lambda batch: [torch.cat(parts) for parts in zip(*(run(x) for x in batch.split(1)), strict=True)]


def _open_pte(path: Path, *_: Any) -> Run:
    from fxquant.runtimes.executorch import backend

    run = backend.load(path.read_bytes())
    return _one_by_one(lambda x: run([x]))


def _pte_shape(path: Path) -> Sequence[int]:
    from executorch.runtime import Runtime

    return Runtime.get().load_program(path.read_bytes()).metadata("forward").input_tensor_meta(0).sizes()


def _interpreter(path: Path) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    (interpreter := Interpreter(model_content=path.read_bytes())).allocate_tensors()
    return interpreter


def _open_tflite(path: Path, *_: Any) -> Run:
    interpreter = _interpreter(path)

    def run(x: Tensor) -> list[Tensor]:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x.movedim(1, -1).contiguous().numpy())
        interpreter.invoke()
        outputs = (torch.as_tensor(interpreter.get_tensor(y["index"])) for y in interpreter.get_output_details())
        return [y.movedim(-1, 1) if y.dim() == 4 else y for y in outputs]

    return _one_by_one(run)


def _tflite_shape(path: Path) -> list[int]:
    batch, *sides, channels = _interpreter(path).get_input_details()[0]["shape"].tolist()
    return [batch, channels, *sides]


def _onnx_shape(path: Path) -> list[int]:
    return [dim.dim_value for dim in onnx.load(path, "protobuf", False).graph.input[0].type.tensor_type.shape.dim]


KINDS = {
    ".onnx": Kind(fq.export_onnx, _open_onnx, _onnx_shape, holds_text=True),
    ".pte": Kind(fq.export_executorch, _open_pte, _pte_shape, "executorch", "executorch"),
    ".tflite": Kind(fq.export_litert, _open_tflite, _tflite_shape, "litert", "ai_edge_litert"),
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
        holds_text=True,
    ),
}


def kind_of(path: Path) -> Kind:
    kind = KINDS[path.suffix.lower()]
    if not importlib.util.find_spec(kind.package):
        raise fq.ConfigError(f'a {path.suffix} file needs: pip install "fxquant[{kind.target}]"')
    return kind


def target_for(paths: Iterable[Path], chosen: str | None) -> str:
    targets = {path: target for path in paths if (target := kind_of(path).target)}
    if len(needed := sorted(set(targets.values()))) > 1:
        raise fq.ConfigError(f"these files need the targets {' and '.join(needed)}; quantize once for each")
    for path, own in targets.items():
        if chosen not in (None, own):
            warnings.warn(f"`{path}` is meant for --target {own}, and may be refused after quantizing", stacklevel=1)
    return chosen or next(iter(needed), "onnxruntime")
