"""torch's older ONNX exporter, which traces with real values.

It writes some models that `torch.export` cannot: those with TorchScript inside, and those that were written for it, as
torchvision's detectors were. It freezes whatever Python reads from a tensor, so such a model is refused.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from fxquant.errors import ExportError, summary
from fxquant.export.decompositions import ONNX_FORMS, Forms
from fxquant.export.flat import Flat
from fxquant.export.interface import Interface
from fxquant.export.jit import keep_sizes_free
from fxquant.export.job import ExportJob, in_float32, quiet
from fxquant.export.onnx.nodes import DOMAIN, OPSET
from fxquant.export.onnx.stand_ins import SCHEMA, sizes_after
from fxquant.export.refusals import NO_SUCH_OPERATOR, ON_VALUES, refusal
from fxquant.graph.module import Captured, regions
from fxquant.graph.trees import leaves, tensors_in
from fxquant.integrations.torchvision import detectors
from fxquant.tracing.symbols import is_users, only_checks, source_line

_NEWEST_OPSET = 20
_READS = {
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


class _TracedForms(Forms):
    def __init__(self) -> None:
        super().__init__()
        self.table |= {torch.tensor: _stacked, torch.as_tensor: _stacked, torch._pad_packed_sequence: _wrongly_padded}
        self.table |= ONNX_FORMS
        self.frozen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS and torch.jit.is_tracing():
            frame = sys._getframe(1)
            frame = frame.f_back if frame.f_code.co_name == "handle_torch_function" else frame  # type: ignore[assignment]
            frame = frame.f_back if frame.f_code.co_name == func.__name__ else frame  # type: ignore[assignment]
            filename = frame.f_code.co_filename
            is_models = is_users(filename) and not detectors.is_torchvisions(filename)
            if is_models and not only_checks(frame) and not _is_constant(args[0]):
                self.frozen.append(source_line(filename, frame.f_lineno))
        return super().__torch_function__(func, types, args, kwargs)


def _is_constant(x: Tensor) -> bool:
    return isinstance(x, torch.nn.Parameter)


def _stacked(data: Any, dtype: Any = None, **_: Any) -> Any:
    """`torch.tensor` would take sizes, which are tensors here, for constants."""
    if not tensors_in(data):
        return NotImplemented

    def build(part: Any) -> Tensor:
        if isinstance(part, (list, tuple)):
            return torch.stack([build(each) for each in part])
        return (part if isinstance(part, Tensor) else torch.tensor(part)).to(dtype)

    has_floats = any(torch.as_tensor(leaf).is_floating_point() for leaf in leaves(data))
    dtype = dtype or (
        torch.get_default_dtype() if has_floats and not isinstance(data, Tensor) else tensors_in(data)[0].dtype
    )
    return build(data)


def _wrongly_padded(*_: Any) -> Any:
    raise ExportError("the older exporter pads a packed sequence to its input's length")


def traced_model(job: ExportJob, lowered: Captured, outputs: list[str]) -> ir.Model:
    interface, frozen = job.interface, list[str]()

    @contextmanager
    def with_forms(_: Any) -> Iterator[None]:
        with detectors.exact_forms(), _TracedForms.applied(lowered) as forms:
            forms.frozen = frozen
            yield

    flat = Flat(job.taps.around(lowered), interface, job.output_dtypes + job.taps.dtypes, with_forms)
    names = outputs + job.taps.names
    for _, graph in regions(lowered):  # nothing here can tell whether a free size breaks a guard, so all stay
        keep_sizes_free(graph, lambda holds, _: flat.conditions.append(holds))
    # An output that is not listed would be taken to keep the example's sizes.
    axes = dict(zip(interface.names, interface.free, strict=True)) | {name: dict[int, str]() for name in names}
    options: Any = {"input_names": interface.names, "output_names": names, "dynamic_axes": axes, "f": io.BytesIO()}
    example = tuple(tensors_in(in_float32(job.like_the_data(interface.example))))  # no data of the user's can freeze
    torch.onnx.register_custom_op_symbolic(f"{DOMAIN}::stand_in", _stand_in, _NEWEST_OPSET)
    try:
        with quiet(), torch.no_grad(), mock.patch.object(torch._C, "_jit_onnx_log"):  # which prints a failed graph
            # The exporter's own trace cannot call a TorchScript submodule.
            has_script = any(isinstance(module, torch.jit.ScriptModule) for module in lowered.modules())
            traced = torch.jit.trace(flat, example, check_trace=False) if has_script else flat
            torch.onnx.export(traced, example, dynamo=False, opset_version=_NEWEST_OPSET, **options)
    except ExportError:
        raise
    except Exception as error:
        raise refusal(job.model, summary(error), way_out=NO_SUCH_OPERATOR) from error
    if frozen:
        raise refusal(job.model, "it needs tensor values or sizes in Python", frozen[0], ON_VALUES)
    model = ir.from_proto(onnx.load_from_string(options["f"].getvalue()))
    model.opset_imports[""], model.ir_version = OPSET, 10  # no operator that it writes has changed its meaning since
    for each in model.graph.all_nodes():
        each.version, each.doc_string = None, None
    _restore_unread_inputs(model.graph, interface)
    return model


def _restore_unread_inputs(graph: ir.Graph, interface: Interface) -> None:
    kept = {value.name for value in graph.inputs}
    for place, (name, x, dims) in enumerate(
        zip(interface.names, tensors_in(interface.example), interface.free, strict=True)
    ):
        if name not in kept:
            shape = [dims.get(axis, size) for axis, size in enumerate(x.shape)]
            graph.inputs.insert(place, ir.val(name, from_torch_dtype(x.dtype), shape))


def _stand_in(context: Any, x: Any, index: Any) -> Any:
    number, kind = int(index.node().t("value")), torch._C.TensorType.get().with_dtype(torch.float32)
    rank = x.type().dim() or context.original_node.output().type().dim()
    sizes = rank and sizes_after(number, x.type().varyingSizes() or [None] * rank)
    return context.op(f"{DOMAIN}::{SCHEMA.name}", x, index_i=number).setType(kind.with_sizes(sizes) if rank else kind)
