"""Writes the graph of a plain CNN without `torch.export`, which takes seconds to load and to trace.

With its layers and grids as macro ops, such a student has only a few pools and elementwise ops left. It runs once on
an empty batch, and each call becomes the nodes that the exporter would write. A test holds the two graphs equal.
The batch is dynamic because no call may read a size, or work along the first axis. Any other student is traced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.export.decompositions import Decompositions
from fxquant.export.job import ExportJob
from fxquant.export.onnx.constants import constant
from fxquant.export.onnx.macro_ops import ELEMENTWISE, SCHEMA, output_shape
from fxquant.export.onnx.nodes import DOMAIN, OPSET
from fxquant.graph.dataflow import is_random
from fxquant.graph.module import Captured
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.internals.torch import is_operator
from fxquant.targets.windows import per_axis
from fxquant.tracing.torch_calls import name_of_call

_IR_VERSION = 10  # It came with opset 21, and torch's exporter writes it too.
_DYNAMIC_BATCH = "s0"  # `name_dimensions` expects the names that the exporter gives to sizes.
_SAME_AT_ANY_SIZE = ("dim", "ndim", "dtype", "device", "is_floating_point", "requires_grad")


class _NeedsExporter(Exception):
    pass


def _require(holds: Any) -> None:
    if not holds:
        raise _NeedsExporter


def direct_model(job: ExportJob, lowered: Captured, decompositions: type[Decompositions]) -> ir.Model | None:
    """None if the student needs the exporter. The macro ops of `lowered` must be active."""
    try:
        with torch.no_grad():
            graph = _graph(job, lowered, decompositions)
    except Exception:  # If torch has refused a call, the exporter will say whether the model is at fault.
        return None
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="pytorch", producer_version=torch.__version__)


def _graph(job: ExportJob, lowered: Captured, decompositions: type[Decompositions]) -> ir.Graph:
    interface = job.interface
    examples = tensors_in(interface.example)
    _require(not job.has_python and not interface.multiples)
    _require({x.dtype for x in examples} | {*job.output_dtypes} == {torch.float32})
    _require(all(dims == interface.free[0] and dims.keys() <= {0} for dims in interface.free))
    _require(len({len(x) for x in examples}) == 1)

    writer = _Writer(_DYNAMIC_BATCH if interface.free[0] else len(examples[0]), decompositions)
    inputs = [torch.empty(0, *x.shape[1:], dtype=x.dtype) for x in examples]
    for x, name in zip(inputs, interface.names, strict=True):
        writer.graph.inputs.append(writer.pair(x, ir.Value(name=name)))
    call = with_tensors(interface.example, inputs)
    with writer:
        results = tensors_in(lowered(*call.args, **call.kwargs))
    for y, name in zip(results, job.output_names, strict=True):
        value = writer.value_of(y)
        _require(value.producer() and not value.is_graph_output())
        value.name = name
        writer.graph.outputs.append(value)
    return writer.graph


class _Writer(TorchFunctionMode):
    """Each translation takes the arguments of torch's function, and returns the value that holds its result."""

    def __init__(self, batch: int | str, decompositions: type[Decompositions]) -> None:
        super().__init__()
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET, DOMAIN: 1}, name="main_graph")
        self._batch = batch
        self._decompositions = decompositions().table
        self._values: dict[int, tuple[Tensor, ir.Value]] = {}
        """By id, each tensor that depends on the inputs. It is held so that its id is not used again."""
        self._translations: dict[Any, Callable[..., ir.Value]] = {
            torch.ops.fxquant.stand_in: self._macro_op,
            torch.cat: self._concat,
            F.hardswish: functools.partial(self._activation, "HardSwish", {}),
            F.silu: self._silu,
            F.hardtanh: self._clip,
            F.relu6: functools.partial(self._clip, min_val=0.0, max_val=6.0),
            F.max_pool2d: self._max_pool,
            F.avg_pool2d: self._average_pool,
            F.adaptive_avg_pool2d: self._global_pool,
            F.dropout: self._dropout,
        }
        for name, translation in {"mean": self._mean, "flatten": self._flatten, "clamp": self._clamp}.items():
            self._translate(name, translation)
        for name, (_, operator, attributes) in ELEMENTWISE.items():
            if name in ("add", "mul"):
                self._translate(name, functools.partial(self._arithmetic, operator))
            else:
                self._translate(name, functools.partial(self._activation, operator, attributes or {}))

    def _translate(self, name: str, translation: Callable[..., ir.Value]) -> None:
        self._translations |= {getattr(home, name): translation for home in (torch, Tensor, F) if hasattr(home, name)}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of_call(func)
        tensors = tensors_in((args, kwargs))
        if name in _SAME_AT_ANY_SIZE:
            return func(*args, **kwargs)
        if not any(id(x) in self._values for x in tensors):
            # The result becomes a constant. Codes must stay codes, and a custom operator may stand for an ONNX node.
            _require(not is_random(name) and not is_operator(func) and all(x.dtype == torch.float32 for x in tensors))
            return func(*args, **kwargs)
        _require(func in self._translations)
        if func in self._decompositions:
            _require(self._decompositions[func](*args, **kwargs) is NotImplemented)
        value = self._translations[func](*args, **kwargs)
        if func is torch.ops.fxquant.stand_in:
            x, index = args
            result = x.new_empty(output_shape(index, list(x.shape)))
        else:
            result = func(*args, **kwargs)
        self.pair(result, value)
        return result

    def pair(self, x: Tensor, value: ir.Value) -> ir.Value:
        _require(x.dtype == torch.float32 and len(x) == 0 and all(x.shape[1:]))
        value.dtype = ir.DataType.FLOAT
        value.shape = ir.Shape([self._batch, *x.shape[1:]])
        self._values[id(x)] = x, value
        return value

    def value_of(self, x: Tensor) -> ir.Value:
        _require(id(x) in self._values)
        return self._values[id(x)][1]

    def _node(self, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes, domain=domain)
        self.graph.append(node)
        return node.outputs[0]

    def _constant(self, values: Any, dtype: type[np.generic] = np.float32) -> ir.Value:
        array = values.detach().numpy() if isinstance(values, Tensor) else values
        return constant(self.graph, f"constant_{len(self.graph.initializers)}", np.array(array, dtype))

    def _operand(self, operand: Any, other: Any) -> ir.Value:
        """Broadcasting must leave the batch on the first axis."""
        if id(operand) not in self._values:
            _require(not isinstance(operand, Tensor) or operand.dim() <= other.dim())
            return self._constant(operand)
        _require(id(other) not in self._values or operand.dim() == other.dim())
        return self.value_of(operand)

    def _macro_op(self, x: Tensor, index: int) -> ir.Value:
        return self._node(SCHEMA.name, self.value_of(x), domain=DOMAIN, index=index)

    def _activation(self, operator: str, attributes: dict[str, float], x: Tensor, inplace: bool = False) -> ir.Value:
        _require(not inplace)
        return self._node(operator, self.value_of(x), domain="", **attributes)

    def _silu(self, x: Tensor, inplace: bool = False) -> ir.Value:
        gate = self.pair(torch.empty_like(x), self._activation("Sigmoid", {}, x, inplace))
        return self._node("Mul", self.value_of(x), gate)

    def _clip(self, x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> ir.Value:
        _require(not inplace)
        return self._node("Clip", self.value_of(x), self._constant(min_val), self._constant(max_val))

    def _clamp(self, x: Tensor, min: Any = None, max: Any = None) -> ir.Value:
        value = self.value_of(x)
        if all(bound is None or isinstance(bound, float) for bound in (min, max)):
            return self._node(
                "Clip", value, *(None if bound is None else self._constant(bound) for bound in (min, max))
            )
        if min is not None:
            value = self.pair(x.clamp(min=min), self._node("Max", value, self._operand(min, x)))
        if max is not None:
            value = self._node("Min", value, self._operand(max, x))
        return value

    def _arithmetic(self, operator: str, x: Tensor, other: Any) -> ir.Value:
        inputs = self._operand(x, other), self._operand(other, x)
        scalars = [value.const_value.numpy() for value in inputs if value.const_value and value.shape == ()]
        _require(not any(scalar in (0, 1) for scalar in scalars))  # The exporter's optimizer drops `x * 1`.
        return self._node(operator, *inputs)

    def _dropout(self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> ir.Value:
        _require(not training)
        return self.value_of(x)

    def _concat(self, tensors: Sequence[Tensor], dim: int = 0) -> ir.Value:
        _require(len(tensors) > 1 and all(x.dim() > 1 for x in tensors) and dim % tensors[0].dim())
        return self._node("Concat", *map(self.value_of, tensors), axis=dim)

    def _mean(self, x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> ir.Value:
        axes = [dim] if isinstance(dim, int) else dim
        _require(axes and all(axis % x.dim() for axis in axes))
        axes_value = self._constant(axes, np.int64)
        return self._node("ReduceMean", self.value_of(x), axes_value, keepdims=int(keepdim), noop_with_empty_axes=0)

    def _global_pool(self, x: Tensor, output_size: Any) -> ir.Value:
        _require(x.dim() == 4 and list(per_axis(output_size, 2)) == [1, 1])
        return self._mean(x, [-1, -2], keepdim=True)

    def _flatten(self, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> ir.Value:
        _require(start_dim % x.dim())
        sizes = x.flatten(start_dim, end_dim).shape[1:]
        if sizes == x.shape[1:]:
            return self.value_of(x)
        shape = [self._batch if isinstance(self._batch, int) else -1, *sizes]
        return self._node("Reshape", self.value_of(x), self._constant(shape, np.int64), allowzero=1)

    def _pool(self, operator: str, x: Tensor, kernel: Any, stride: Any, padding: Any, **attributes: Any) -> ir.Value:
        _require(x.dim() == 4)
        window = {"kernel_shape": per_axis(kernel, 2), "strides": per_axis(stride or kernel, 2)}
        attributes |= window | {"pads": [*per_axis(padding, 2)] * 2, "auto_pad": "NOTSET", "ceil_mode": 0}
        return self._node(operator, self.value_of(x), **attributes)

    def _max_pool(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> ir.Value:
        _require(not ceil_mode and not return_indices)
        return self._pool("MaxPool", x, kernel_size, stride, padding, dilations=per_axis(dilation, 2), storage_order=0)

    def _average_pool(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> ir.Value:
        _require(not ceil_mode and divisor_override is None)
        return self._pool("AveragePool", x, kernel_size, stride, padding, count_include_pad=int(count_include_pad))
