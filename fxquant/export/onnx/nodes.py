"""ONNX nodes, written from torch code: into an exporter's trace, or into a recording that is made ahead of it."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.graph.layers import Geometry
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import is_jit_tracing, without_function_modes

OPSET = 21
DOMAIN = "fxquant"
_RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def symbolic(kind: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: Any) -> Tensor:
    """A node whose result has the shape of its first input."""
    if recording := _RECORDING.get():
        return recording.add(kind, inputs, dtype, attributes)
    if is_jit_tracing():
        raise ExportError("the older exporter writes only quantizers whose scales are fixed, of ONNX's own types")
    return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=dtype, shape=inputs[0].shape, version=OPSET)


def symbolic_multi_out(
    kind: str, inputs: list[Any], attributes: dict[str, Any], shapes: list[Any], dtypes: list[torch.dtype]
) -> list[Tensor]:
    """A node with several results, in the trace of `torch.export`."""
    version = 1 if "::" in kind else OPSET
    results = torch.onnx.ops.symbolic_multi_out(kind, inputs, attributes, dtypes=dtypes, shapes=shapes, version=version)
    return list(results)


class _Step(NamedTuple):
    kind: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    result: Tensor


class NotRecorded(Exception):
    """The primitives called a function that a `Recording` cannot write as a node."""


class Recording(TorchFunctionMode):
    """The nodes that a module's primitives write. Of its tensors, only the constants have real values."""

    def __init__(self, module: FixedGrid | IntegerLayer, path: str) -> None:
        super().__init__()
        self.module, self.path = module, path
        self.geometry = module.geometry if isinstance(module, IntegerLayer) else None
        self.input = torch.empty(1)
        self.steps: list[_Step] = []
        self.names = {id(tensor): f"{path}.{name}" for name, tensor in module.named_buffers(recurse=False)}
        token = _RECORDING.set(self)
        try:
            with self:
                self.output = self.written_by(module.primitives, self.input)
        finally:
            _RECORDING.reset(token)

    def written_by(self, primitives: Primitives, x: Tensor) -> Tensor:
        if isinstance(self.module, IntegerLayer):
            return primitives.compute(x, self.module)
        return primitives.requantize(x, self.module.scale, self.module.zero_point, self.module.grid)

    def add(
        self, kind: str, inputs: list[Any], dtype: torch.dtype, attributes: dict[str, Any], shape: Any = None
    ) -> Any:
        with without_function_modes():
            result = torch.empty(inputs[0].shape if shape is None else shape, dtype=dtype)
        self.steps.append(_Step(kind, inputs, attributes, result))
        return result

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = {id(self.input), *(id(step.result) for step in self.steps)}
        name = getattr(func, "__name__", "")
        if made.isdisjoint(map(id, tensors_in((args, kwargs)))) or func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return func(*args, **kwargs or {})
        x, *others = args
        if name == "float" and x.dtype == torch.float32:
            return x
        if name == "div" and not kwargs:
            return self.add("Div", list(args), x.dtype, {})
        if func is F.linear:
            return self.add("Gemm", list(args), x.dtype, {"transB": 1})
        if name.startswith("conv") and self.geometry:
            kind = "ConvTranspose" if self.geometry.is_transposed else "Conv"
            return self.add(kind, list(args[:3]), x.dtype, _conv_attributes(self.geometry, args[3:]))
        if name in ("unflatten", "flatten", "transpose") and x.dim() > 1:  # Only a weight has axes, and its real shape.
            shape = func(*args).shape
            if name != "transpose":
                return self.add("Reshape", [x, torch.tensor(shape)], x.dtype, {}, shape)
            first, second = others
            order = [{first: second, second: first}.get(axis, axis) for axis in range(x.dim())]
            return self.add("Transpose", [x], x.dtype, {"perm": order}, shape)
        raise NotRecorded

    def write_to(self, tape: ir.tape.Tape, graph: ir.Graph, x: ir.Value, constants: dict[int, ir.Value]) -> ir.Value:
        """Write the nodes to `tape`, with `x` as their input. `constants` holds the graph's initializers by tensor."""
        known: dict[int, ir.Value] = {id(self.input): x}

        def value_of(tensor: Tensor | None, default_name: str) -> ir.Value | None:
            if tensor is None:
                return None
            if id(tensor) in known:
                return known[id(tensor)]
            if id(tensor) not in constants:
                constants[id(tensor)] = _initializer(graph, tensor, self.names.get(id(tensor), default_name))
            return constants[id(tensor)]

        for number, step in enumerate(self.steps):
            inputs = [
                value_of(each, f"{self.path}.constant_{number}_{place}") for place, each in enumerate(step.inputs)
            ]
            domain, _, kind = step.kind.rpartition("::")
            known[id(step.result)] = result = tape.op(kind, inputs, step.attributes, domain=domain)
            result.dtype = from_torch_dtype(step.result.dtype)
            graph.opset_imports.setdefault(domain, 1)
        return known[id(self.output)]


def _initializer(graph: ir.Graph, tensor: Tensor, name: str) -> ir.Value:
    stored = TorchTensor(tensor.contiguous(), name)
    value = ir.Value(name=name, shape=stored.shape, type=ir.TensorType(stored.dtype), const_value=stored)
    graph.register_initializer(value)
    return value


def _conv_attributes(geometry: Geometry, options: Sequence[Any]) -> dict[str, Any]:
    """ONNX's attributes for the `options`, which are the arguments of torch's conv that follow the bias."""
    if geometry.is_transposed:
        names: tuple[str, ...] = ("strides", "pads", "output_padding", "group", "dilations")
    else:
        names = ("strides", "pads", "dilations", "group")
    given = {name: x if name == "group" else list(x) for name, x in zip(names, options, strict=True)}
    return given | {"pads": given["pads"] * 2, "kernel_shape": list(geometry.kernel)}
