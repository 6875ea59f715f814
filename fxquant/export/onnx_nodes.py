"""ONNX nodes, written from torch code.

Exporters are slow for each node and each buffer that they trace. So the nodes of a layer or a grid are recorded once,
ahead of the trace, where one stand-in takes their place. It also computes their values, which the older exporter needs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx.defs import OpSchema
from onnx_ir.tensor_adapters import TorchTensor, from_torch_dtype
from onnxscript import values
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.errors import ExportError
from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.graph.layers import Geometry
from fxquant.graph.trees import tensors_in

OPSET = 21
DOMAIN = "fxquant"
_RECORDING: ContextVar["_Recording | None"] = ContextVar("recording", default=None)
_STOOD_FOR: ContextVar[list["_Recording"]] = ContextVar("stood_for")


def node(kind: str, inputs: list[Tensor], dtype: torch.dtype, **attributes: Any) -> Tensor:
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


class _NotRecorded(Exception):
    pass


class _Recording(TorchFunctionMode):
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
            return self.add(kind, list(args[:3]), x.dtype, _conv_attributes(self.geometry))
        if name in ("unflatten", "flatten", "transpose") and x.dim() > 1:  # of a weight, whose shape is the real one
            shape = func(*args).shape
            if name != "transpose":
                return self.add("Reshape", [x, torch.tensor(shape)], x.dtype, {}, shape)
            order = [dict(zip(others, others[::-1], strict=True)).get(axis, axis) for axis in range(x.dim())]
            return self.add("Transpose", [x], x.dtype, {"perm": order}, shape)
        raise _NotRecorded

    def spell(self, graph: ir.Graph, x: ir.Value | None, constants: dict[int, ir.Value]) -> tuple[list[ir.Node], Any]:
        known, tape = {id(self.input): x, id(None): None}, ir.tape.Tape()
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
        return list(tape.nodes), known[id(self.output)]


def _conv_attributes(geometry: Geometry) -> dict[str, Any]:
    stride, padding, dilation, groups = geometry.conv_options
    extra = {"output_padding": list(geometry.output_padding)} if geometry.output_padding is not None else {}
    sizes = {"kernel_shape": list(geometry.kernel), "strides": stride, "pads": padding * 2, "dilations": dilation}
    return sizes | {"group": groups} | extra


def _values(x: Tensor, index: int) -> Tensor:
    return _STOOD_FOR.get()[index].written_by(Primitives(), x).contiguous()


def _shape_only(x: Tensor, index: int) -> Tensor:
    if not (geometry := _STOOD_FOR.get()[index].geometry):
        return x.new_empty(x.shape)
    return x.new_empty(x.shape[0], geometry.out_channels, *geometry.output_sizes(x.shape[2:]))


STAND_IN = torch.library.custom_op(f"{DOMAIN}::stand_in", _values, mutates_args=())
STAND_IN.register_fake(_shape_only)
_SCHEMA = OpSchema(
    "StandIn",
    DOMAIN,
    1,
    inputs=[OpSchema.FormalParameter("x", "T")],
    outputs=[OpSchema.FormalParameter("y", "T")],
    type_constraints=[("T", ["tensor(float)"], "")],
    attributes=[OpSchema.Attribute("index", OpSchema.AttrType.INT, "")],
)


def _as_node(x: Any, index: int) -> Any:
    return values.Op(values.Opset(DOMAIN, 1), _SCHEMA.name, _SCHEMA)(x, index=index)


TRANSLATIONS: dict[Any, Any] = {torch.ops.fxquant.stand_in.default: _as_node}


class _StandIn(Primitives):
    def __init__(self, index: int) -> None:
        self.index = index

    def requantize(self, x: Tensor, *_: Any) -> Tensor:
        return torch.ops.fxquant.stand_in(x if x.dtype == torch.float32 else x.float(), self.index)

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        has_batch = x.dim() == len(layer.geometry.kernel) + 2
        return self.requantize(x) if has_batch else self.requantize(x[None])[0]


class StandIns:
    def __init__(self) -> None:
        self._recordings: list[_Recording] = []

    def put_into(self, lowered: nn.Module) -> None:
        """What cannot be recorded, such as a format of the user's own, is traced as usual."""
        for path, module in lowered.named_modules():
            if isinstance(module, (FixedGrid, IntegerLayer)):
                with suppress(_NotRecorded):
                    self._recordings.append(_Recording(module, f"model.{path}"))
                    module.primitives = _StandIn(len(self._recordings) - 1)
                    vars(module).update(module._buffers, _buffers={})  # or they would be traced, though unused

    @contextmanager
    def known(self) -> Iterator[None]:
        """For the time in which an exporter runs."""
        token = _STOOD_FOR.set(self._recordings)
        try:
            yield
        finally:
            _STOOD_FOR.reset(token)

    def spell_out(self, graph: ir.Graph) -> None:
        constants: dict[int, ir.Value] = {}
        for each in [each for each in graph.all_nodes() if (each.domain, each.op_type) == (DOMAIN, _SCHEMA.name)]:
            made, result = self._recordings[each.attributes["index"].as_int()].spell(graph, each.inputs[0], constants)
            ir.convenience.replace_nodes_and_values(each.graph, each, [each], made, each.outputs, [result])  # type: ignore[arg-type]
