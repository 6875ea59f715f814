"""Finds a runtime by its name or by a target. Its writer, and the libraries behind it, are imported only then."""

import importlib
from typing import TYPE_CHECKING

from fxquant.errors import ConfigError
from fxquant.export import Runtime
from fxquant.targets import TARGETS, Target

if TYPE_CHECKING:
    from fxquant.export.onnx.reader import OnnxReader


def built_in(name: str) -> Runtime:
    """Each built-in target has a runtime, and a folder, of its own name."""
    if name not in TARGETS:  # The name may come from a saved student, and must not choose what is imported.
        raise ConfigError(f"unknown runtime {name!r}: choose one of {list(TARGETS)}, or pass a Runtime")
    return importlib.import_module(f"fxquant.runtimes.{name.replace('-', '_')}.write").RUNTIME


def torch_files() -> dict[str, Runtime]:
    """These take a student of any target."""
    from fxquant.export.torch.write import Package, Program, TorchScript

    return {"torchscript": TorchScript(), "program": Program(), "package": Package()}


def is_torch_file(runtime: Runtime) -> bool:
    return any(type(runtime) is type(each) for each in torch_files().values())


def runtime_for(target: Target | None) -> Runtime:
    """If the target names no runtime, the file is ONNX. A graph that was never quantized has no target."""
    return _named_by(target) or onnx_reader_for(target)


def onnx_reader_for(target: Target | None) -> "OnnxReader":
    """Any student can be written as plain Q/DQ ONNX, also one whose own runtime reads another format."""
    from fxquant.export.onnx.reader import OnnxReader
    from fxquant.runtimes.onnxruntime.write import ForAnotherTarget, WithoutTarget

    if target is None:
        return WithoutTarget()
    runtime = _named_by(target)
    return runtime if isinstance(runtime, OnnxReader) else ForAnotherTarget()


def _named_by(target: Target | None) -> Runtime | None:
    runtime = target.runtime if target else None
    return built_in(runtime) if isinstance(runtime, str) else runtime
