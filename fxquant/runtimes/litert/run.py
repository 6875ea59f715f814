"""Loads a `.tflite` file in LiteRT."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

TO_CHANNELS_LAST = (0, 2, 3, 1)
TO_CHANNELS_FIRST = (0, 3, 1, 2)


def load(content: bytes, resolver: str, as_codes: bool = False, threads: int = 1) -> Callable[..., Any]:
    """The function takes and returns floats in the file's own layout.

    With `as_codes`, it returns the inputs and then the outputs, as the file holds them.
    """
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType[resolver]
    interpreter = Interpreter(model_content=content, num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    inputs = interpreter.get_input_details()
    outputs = interpreter.get_output_details()

    def run(arrays: list[Any]) -> list[Any]:
        tensors = {port["index"]: _as_input(x, port) for port, x in zip(inputs, arrays, strict=True)}
        for index, x in tensors.items():
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        for port in outputs:
            if port["index"] not in tensors:  # The file may hand an input on, whose memory has been used again by now.
                tensors[port["index"]] = interpreter.get_tensor(port["index"])
        if as_codes:
            return list(tensors.values())
        return [_as_output(tensors[port["index"]], port) for port in outputs]

    return run


def _as_input(x: Any, port: dict[str, Any]) -> Any:
    if port["dtype"] == np.int8:
        scale, zero_point = port["quantization"]
        x = (np.rint(x / np.float32(scale)) + zero_point).clip(-128, 127).astype(np.int8)
    return np.asarray(x, order="C")


def _as_output(y: Any, port: dict[str, Any]) -> Any:
    if port["dtype"] == np.int8:
        scale, zero_point = port["quantization"]
        y = (y.astype(np.float32) - zero_point) * np.float32(scale)
    return y


def input_shapes(path: Path, channels_last: bool) -> dict[str, list[Any]]:
    from ai_edge_litert.interpreter import Interpreter

    shapes = {}
    for port in Interpreter(model_content=path.read_bytes()).get_input_details():
        shape = port["shape"].tolist()
        if channels_last and len(shape) == 4:
            shape = [shape[axis] for axis in TO_CHANNELS_FIRST]
        shapes[port["name"]] = shape
    return shapes
