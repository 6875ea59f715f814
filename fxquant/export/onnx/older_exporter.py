"""torch's older ONNX exporter, which traces with real values.

It writes some models that `torch.export` cannot: those with TorchScript inside, and those that were written for it, as
torchvision's detectors were. It freezes whatever Python reads from a tensor, so such a model is refused.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from fxquant.errors import ExportError, summary
from fxquant.export.decompositions import ONNX_DECOMPOSITIONS, Decompositions
from fxquant.export.flat import Flat
from fxquant.export.interface import Interface
from fxquant.export.jit import keep_shapes_dynamic
from fxquant.export.job import ExportJob, in_float32
from fxquant.export.messages import quiet
from fxquant.export.onnx.macro_ops import SCHEMA, output_shape
from fxquant.export.onnx.nodes import DOMAIN, OPSET
from fxquant.export.refusals import NO_SUCH_OPERATOR, ON_VALUES, refusal
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import leaves, tensors_in
from fxquant.integrations.torchvision import detectors
from fxquant.internals.torch import (
    float_tensor_type,
    is_jit_tracing,
    is_scripted,
    pad_packed_sequence,
    without_older_exporters_log,
)
from fxquant.tracing.source_lines import is_users, only_checks, source_line

_NEWEST_OPSET = 20  # The older exporter writes no later opset.
_IR_VERSION = 10  # This version of the file format came with `OPSET`.
_READS_INTO_PYTHON = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__len__",
    "__iter__",
    "__array__",
    "item",
    "tolist",
    "numpy",
}


class _TracedDecompositions(Decompositions):
    """This mode also notes, in `frozen`, each line of the model that reads a tensor into Python."""

    def __init__(self) -> None:
        super().__init__()
        self.table |= {torch.tensor: _stacked, torch.as_tensor: _stacked, pad_packed_sequence: _refuse_padding}
        self.table |= ONNX_DECOMPOSITIONS
        self.frozen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS_INTO_PYTHON and is_jit_tracing():
            frame = _caller_of(func, sys._getframe(1))
            filename = frame.f_code.co_filename
            is_in_model = is_users(filename) and not detectors.is_written_for_tracing(filename)
            is_constant = isinstance(args[0], torch.nn.Parameter)
            if is_in_model and not is_constant and not only_checks(frame):
                self.frozen.append(source_line(filename, frame.f_lineno))
        return super().__torch_function__(func, types, args, kwargs)


def _caller_of(func: Any, frame: Any) -> Any:
    """A tensor method that is written in Python has up to two frames between its caller and a mode."""
    for name in ("handle_torch_function", func.__name__):
        if frame.f_code.co_name == name:
            frame = frame.f_back
    return frame


def _stacked(data: Any, dtype: Any = None, **_: Any) -> Any:
    """`torch.tensor` would take sizes, which are tensors here, for constants."""
    if not tensors_in(data):
        return NotImplemented

    has_floats = any(torch.as_tensor(leaf).is_floating_point() for leaf in leaves(data))
    if dtype is None:
        is_list_with_floats = has_floats and not isinstance(data, Tensor)
        dtype = torch.get_default_dtype() if is_list_with_floats else tensors_in(data)[0].dtype

    def build(part: Any) -> Tensor:
        if isinstance(part, (list, tuple)):
            return torch.stack([build(each) for each in part])
        if not isinstance(part, Tensor):
            part = torch.tensor(part)
        return part.to(dtype)

    return build(data)


def _refuse_padding(*_: Any) -> Any:
    raise ExportError("the older exporter pads a packed sequence to its input's length")


def traced_model(job: ExportJob, lowered: Captured, outputs: list[str]) -> ir.Model:
    interface = job.interface
    frozen: list[str] = []

    @contextmanager
    def decomposing(_: Any) -> Iterator[None]:
        with detectors.with_exact_export_code(), _TracedDecompositions.applied(lowered) as mode:
            mode.frozen = frozen
            yield

    flat = Flat(job.intermediates.wrap(lowered), interface, job.output_dtypes + job.intermediates.dtypes, decomposing)
    names = outputs + job.intermediates.names
    for _, graph in regions(lowered):  # Nothing here can tell whether a size can break a guard, so all guards stay.
        keep_shapes_dynamic(graph, lambda holds, _: flat.conditions.append(holds))
    # An output that is not listed would be taken to keep the example's sizes.
    axes = dict(zip(interface.names, interface.free, strict=True)) | {name: dict[int, str]() for name in names}
    options: Any = {"input_names": interface.names, "output_names": names, "dynamic_axes": axes, "f": io.BytesIO()}
    # The inputs are made up, so that none of the user's data can be frozen into the file.
    example = tuple(tensors_in(in_float32(job.like_the_data(interface.example))))
    torch.onnx.register_custom_op_symbolic(f"{DOMAIN}::stand_in", _macro_op, _NEWEST_OPSET)
    try:
        with quiet(), torch.no_grad(), without_older_exporters_log():
            # The exporter's own trace cannot call a TorchScript submodule.
            has_script = any(map(is_scripted, lowered.modules()))
            traced = torch.jit.trace(flat, example, check_trace=False) if has_script else flat
            torch.onnx.export(traced, example, dynamo=False, opset_version=_NEWEST_OPSET, **options)
    except ExportError:
        raise
    except Exception as error:
        raise refusal(job.model, summary(error), way_out=NO_SUCH_OPERATOR) from error
    if frozen:
        raise refusal(job.model, "it needs tensor values or sizes in Python", frozen[0], ON_VALUES)
    model = ir.from_proto(onnx.load_from_string(options["f"].getvalue()))
    model.opset_imports[""] = OPSET  # No operator that the older exporter writes has changed its meaning since.
    model.ir_version = _IR_VERSION
    for node in model.graph.all_nodes():
        node.version = None
        node.doc_string = None
    _restore_unread_inputs(model.graph, interface)
    return model


def _restore_unread_inputs(graph: ir.Graph, interface: Interface) -> None:
    kept = {value.name for value in graph.inputs}
    inputs = zip(interface.names, tensors_in(interface.example), interface.free, strict=True)
    for place, (name, x, dims) in enumerate(inputs):
        if name not in kept:
            shape = [dims.get(axis, size) for axis, size in enumerate(x.shape)]
            graph.inputs.insert(place, ir.val(name, from_torch_dtype(x.dtype), shape))


def _macro_op(context: Any, x: Any, index: Any) -> Any:
    """Write the operator that stands in for a run of layers, with what is known of its result's shape."""
    number = int(index.node().t("value"))
    result_type = float_tensor_type()
    rank = x.type().dim() or context.original_node.output().type().dim()
    if rank:
        result_type = result_type.with_sizes(output_shape(number, x.type().varyingSizes() or [None] * rank))
    return context.op(f"{DOMAIN}::{SCHEMA.name}", x, index_i=number).setType(result_type)
