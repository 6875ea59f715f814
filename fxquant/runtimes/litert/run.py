"""Loads a `.tflite` file in LiteRT or in TFLite Micro."""

import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)
MICRO = "micro"
"""It stands for TFLite Micro, beside LiteRT's own names for its sets of kernels."""
_SPARE_BYTES = 2**20
_ARENA_STEP = 16
"""TFLite Micro aligns its arena to this many bytes."""
ARENA = "arena_bytes"
"""The name of the metadata that holds the size of TFLite Micro's arena."""
UNTURNED = "fxquant_unturned_inputs"
"""The name of the metadata that lists, as JSON, the inputs that are channels-last in the model already."""


def load(content: bytes, resolver: str, as_codes: bool = False, threads: int = 1) -> Callable[..., Any]:
    """The function takes and returns tensors in the file's own layout. It quantizes floats where the file wants that.

    With `as_codes`, it returns the inputs and then the outputs, as the file holds them.
    """
    kernels = _Micro(content) if resolver == MICRO else _Interpreted(content, resolver, threads)
    inputs, outputs = ports_of(content)

    def run(arrays: list[Any]) -> list[Any]:
        given = [port.stored(x) for port, x in zip(inputs, arrays, strict=True)]
        results = kernels(given)
        if as_codes:
            return [*given, *results]
        return [port.real(y) for port, y in zip(outputs, results, strict=True)]

    return run


class Port(NamedTuple):
    """An input or an output. With a scale of zero it holds plain numbers."""

    name: str
    shape: list[int]
    dtype: str
    scale: float
    zero_point: int

    def stored(self, x: Any) -> Any:
        if self.scale and x.dtype.kind == "f":
            codes = np.iinfo(self.dtype)
            x = (np.rint(x / np.float32(self.scale)) + self.zero_point).clip(codes.min, codes.max)
        return np.asarray(x, self.dtype, order="C")

    def real(self, y: Any) -> Any:
        return np.asarray((y.astype(np.float32) - self.zero_point) * np.float32(self.scale)) if self.scale else y


def ports_of(content: bytes) -> tuple[list[Port], list[Port]]:
    from ai_edge_litert import schema_py_generated as schema

    types = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
    graph = schema.Model.GetRootAs(content).Subgraphs(0)

    def port(index: int) -> Port:
        tensor = graph.Tensors(index)
        grid = tensor.Quantization()
        scale, zero_point = (grid.Scale(0), grid.ZeroPoint(0)) if grid and grid.ScaleLength() else (0.0, 0)
        shape = [tensor.Shape(axis) for axis in range(tensor.ShapeLength())]
        return Port(tensor.Name().decode(), shape, types[tensor.Type()], scale, zero_point)

    inputs = [port(graph.Inputs(number)) for number in range(graph.InputsLength())]
    return inputs, [port(graph.Outputs(number)) for number in range(graph.OutputsLength())]


def metadata_of(content: bytes, name: str) -> bytes | None:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name().decode() == name:
            return bytes(model.Buffers(entry.Buffer()).DataAsNumpy())
    return None


def turned_inputs(content: bytes, channels_last: bool) -> list[bool]:
    """For each input, whether the file takes as NHWC what the model takes as NCHW."""
    unturned = json.loads(metadata_of(content, UNTURNED) or "[]")
    inputs, _ = ports_of(content)
    return [channels_last and len(port.shape) == 4 and number not in unturned for number, port in enumerate(inputs)]


def input_shapes(path: Path, channels_last: bool) -> dict[str, list[Any]]:
    content = path.read_bytes()
    shapes = {}
    for port, is_turned in zip(ports_of(content)[0], turned_inputs(content, channels_last), strict=True):
        shapes[port.name] = [port.shape[axis] for axis in TO_CHANNELS_FIRST] if is_turned else port.shape
    return shapes


class _Interpreted:
    def __init__(self, content: bytes, resolver: str, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType[resolver]
        self.interpreter = Interpreter(
            model_content=content, num_threads=threads, experimental_op_resolver_type=kernels
        )
        self.interpreter.allocate_tensors()
        self.inputs = [port["index"] for port in self.interpreter.get_input_details()]
        self.outputs = [port["index"] for port in self.interpreter.get_output_details()]

    def __call__(self, arrays: list[Any]) -> list[Any]:
        for index, x in zip(self.inputs, arrays, strict=True):
            self.interpreter.set_tensor(index, x)
        self.interpreter.invoke()
        return [np.asarray(self.interpreter.get_tensor(index)) for index in self.outputs]


class _Micro:
    def __init__(self, content: bytes, arena_bytes: int | None = None) -> None:
        from tflite_micro import runtime

        self.interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes or _ample_arena(content))
        _, self.outputs = ports_of(content)

    def __call__(self, arrays: list[Any]) -> list[Any]:
        for number, x in enumerate(arrays):
            self.interpreter.set_input(x, number)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_output(number)) for number in range(len(self.outputs))]


def measure_arena(content: bytes, least_spare: int) -> Callable[[], int]:
    """The function gives the least size of an arena in which TFLite Micro has been seen to run the file."""

    def run_once(arena_bytes: int | None) -> _Micro:
        kernels = _Micro(content, arena_bytes)
        kernels([np.zeros(port.shape, port.dtype) for port in ports_of(content)[0]])
        return kernels

    def measure() -> int:
        kernels = _with_what_it_prints(lambda: run_once(None))[0]
        _, printed = _with_what_it_prints(kernels.interpreter.print_allocations)
        (used,) = map(int, re.findall(r"Arena allocation total (\d+)", printed))
        spare = least_spare
        while True:  # While the runtime plans its memory, it may need more than it keeps.
            size = -(-(used + spare) // _ARENA_STEP) * _ARENA_STEP
            try:
                run_once(size)
                return size
            except RuntimeError:
                spare *= 2

    return measure


def failed_operator(message: str) -> int | None:
    """The number of the operator that an error of TFLite Micro names."""
    found = re.search(r"Node \w+ \(number (\d+)", message)
    return int(found[1]) if found else None


def _with_what_it_prints(work: Callable[[], Any]) -> tuple[Any, str]:
    """TFLite Micro gives its figures, and the reasons for its errors, only on the standard error stream."""
    with tempfile.TemporaryFile() as log:
        usual = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result, failure = work(), None
        except RuntimeError as error:
            result, failure = None, error
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        log.seek(0)
        printed = log.read().decode(errors="replace").strip()
    if failure:
        raise RuntimeError(printed or str(failure))
    return result, printed


def _ample_arena(content: bytes) -> int:
    """Room for all tensors at once, each with the scratch buffer of a kernel that sums in 64 bits."""
    from ai_edge_litert import schema_py_generated as schema

    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    tensors = [tensor for tensor in map(graph.Tensors, range(graph.TensorsLength())) if not tensor.Buffer()]
    counts = [math.prod(map(tensor.Shape, range(tensor.ShapeLength()))) for tensor in tensors]
    return _SPARE_BYTES + len(content) + 4 * sum(counts) + 8 * max(counts)
