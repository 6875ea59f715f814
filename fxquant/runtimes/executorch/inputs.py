"""The inputs of a `.pte`. ExecuTorch itself keeps no names, and only the largest size of a dynamic axis."""

import json
from pathlib import Path

from fxquant.errors import ConfigError
from fxquant.export.interface import Interface
from fxquant.export.runtime import InputShapes

_METHOD = "input_shapes"


def require_bounds(interface: Interface) -> None:
    for label in interface.sizes:
        if label not in interface.bounds:
            raise ConfigError(
                f"ExecuTorch plans its memory ahead, so `{label}` needs an upper bound: "
                f"give it in free_dims as fxquant.FreeDim({label!r}, max=...)"
            )


def shapes_as_constant_method(interface: Interface) -> dict[str, str]:
    """A file with dynamic shapes gets a method that gives each input's name and shape, with null for a dynamic size."""
    if not interface.sizes:
        return {}
    shapes = {}
    for name, shape, labels in zip(interface.names, interface.shapes({}), interface.free, strict=True):
        shapes[name] = [None if axis in labels else size for axis, size in enumerate(shape)]
    return {_METHOD: json.dumps(shapes)}


def read_input_shapes(path: Path) -> InputShapes:
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(path.read_bytes())
    if _METHOD in program.method_names:
        return json.loads(program.load_method(_METHOD).execute([])[0])
    method = program.metadata("forward")
    return {f"input{index}": list(method.input_tensor_meta(index).sizes()) for index in range(method.num_inputs())}
