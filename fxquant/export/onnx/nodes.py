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

OPSET = 21
DOMAIN = "fxquant"
_RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def symbolic(kind: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: Any) -> Tensor:
    """A node whose result has the shape of its first input."""
    if recording := _RECORDING.get():
        return recording.add(kind, inputs, dtype, attributes)
    if torch.jit.is_tracing():
        raise ExportError("the older exporter writes only quantizers whose scales are fixed, of ONNX's own types")
    return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=dtype, shape=inputs[0].shape, version=OPSET)


class _Step(NamedTuple):
    kind: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    result: Tensor


class NotRecorded(Exception):
    pass


class Recording(TorchFunctionMode):
    """What a module's primitives write. Its tensors are placeholders, but for the constants."""

    def __init__(self, module: FixedGrid | IntegerLayer, path: str) -> None:
        super().__init__()
        self.module, self.path = module, path
        self.geometry = module.geometry if isinstance(module, IntegerLayer) else None
        self.input, self.steps = torch.empty(1), list[_Step]()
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
        with torch._C.DisableTorchFunction():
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
        if name in ("unflatten", "flatten", "transpose") and x.dim() > 1:  # of a weight, whose shape is the real one
            shape = func(*args).shape
            if name != "transpose":
                return self.add("Reshape", [x, torch.tensor(shape)], x.dtype, {}, shape)
            order = [dict(zip(others, others[::-1], strict=True)).get(axis, axis) for axis in range(x.dim())]
            return self.add("Transpose", [x], x.dtype, {"perm": order}, shape)
        raise NotRecorded

    def spell(self, tape: ir.tape.Tape, graph: ir.Graph, x: ir.Value, constants: dict[int, ir.Value]) -> ir.Value:
        known: dict[int, Any] = {id(self.input): x, id(None): None}
        for number, step in enumerate(self.steps):
            for place, tensor in enumerate(step.inputs):
                if tensor is not None and id(tensor) not in known and id(tensor) not in constants:
                    name = self.names.get(id(tensor), f"{self.path}.constant_{number}_{place}")
                    stored = TorchTensor(tensor.contiguous(), name)
                    value = ir.Value(
                        name=name, shape=stored.shape, type=ir.TensorType(stored.dtype), const_value=stored
                    )
                    graph.register_initializer(constants.setdefault(id(tensor), value))
            inputs = [known[id(each)] if id(each) in known else constants[id(each)] for each in step.inputs]
            domain, _, kind = step.kind.rpartition("::")
            known[id(step.result)] = result = tape.op(kind, inputs, step.attributes, domain=domain)
            result.dtype = from_torch_dtype(step.result.dtype)
            graph.opset_imports.setdefault(domain, 1)
        return known[id(self.output)]


def _conv_attributes(geometry: Geometry, options: Sequence[Any]) -> dict[str, Any]:
    """From the arguments of torch's function that follow the bias."""
    names = ("output_padding", "group", "dilations") if geometry.is_transposed else ("dilations", "group")
    given = {
        name: x if name == "group" else list(x) for name, x in zip(("strides", "pads", *names), options, strict=True)
    }
    return given | {"pads": given["pads"] * 2, "kernel_shape": list(geometry.kernel)}
