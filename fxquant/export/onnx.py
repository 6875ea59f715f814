"""Standard Q/DQ ONNX with integer weights."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, fx

from fxquant.errors import ConfigError, DataError, ModelError, summary
from fxquant.export import onnx_graph
from fxquant.export.files import staged
from fxquant.export.lowering import lower
from fxquant.export.program import FreeDims, Interface, checked_names, export_flat, refusal
from fxquant.export.verify import mismatch, remembers_calls
from fxquant.graph.calls import Call
from fxquant.graph.module import Captured, opaque_modules
from fxquant.graph.state import clone, isolated, unwrap
from fxquant.graph.trees import map_tensors, tensors_in

_LARGEST_PROTOBUF = 2**31 - 2**27  # with room for the graph itself


def export_onnx(
    student: fx.GraphModule,
    example_inputs: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    free_dims: FreeDims | None = None,
    free_batch: bool = True,
    verify: bool = True,
) -> Path:
    """Fold BatchNorm and write the student, or any captured float graph, as ONNX. Returns the path.

    The file takes the tensors of `example_inputs` and returns those of the result, both flattened in order.

    Args:
        free_dims: further free dimensions by input name, such as `{"x": {2: "height", 3: "width"}}`.
        free_batch: False fixes the batch size at the example's.
        verify: run the file in ONNX Runtime against the student before it is moved into place.
    """
    student = unwrap(student) if isinstance(student, torch.nn.Module) else student  # type: ignore[assignment]
    if not isinstance(student, Captured):
        raise ModelError(
            f"cannot export a {type(student).__name__}: pass the result of quantize, fold_batchnorm or capture"
        )
    with staged(path) as draft, isolated(seed=0):
        model = clone(student).eval().cpu()
        example = map_tensors(Tensor.cpu, Call.of(example_inputs))
        try:
            results = tensors_in(example.rehearse(model))
        except Exception as error:
            raise DataError(f"the student does not run on example_inputs: {summary(error)}") from error
        interface = Interface.of(model, map_tensors(_storable, example), input_names, free_dims, free_batch)
        defaults = ["output"] if len(results) == 1 else [f"output_{index}" for index in range(len(results))]
        outputs = checked_names(output_names, "output", defaults)
        if clash := set(outputs) & set(interface.names):
            raise ConfigError(f"{sorted(clash)} would name both an input and an output; pass other output_names")
        model.float()
        has_python = bool(opaque_modules(model))
        if has_python and remembers_calls(model, _in_float32(example)):
            raise refusal(model, "its result depends on earlier calls, and a file keeps no state")
        _write(clone(model), interface, outputs, [_storable(y).dtype for y in results], draft)
        if verify or has_python:  # nothing else would show that an opaque module's branch was frozen
            _verify(model, interface, draft)
    return Path(path)


def _storable(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x  # NumPy, and so most callers of a runtime, have no bfloat16


def _in_float32(call: Call) -> Call:
    return map_tensors(lambda x: x.float() if x.is_floating_point() else x, call)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter prints whole graphs when it fails, and warns of its own internals when it does not."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _write(model: Captured, interface: Interface, outputs: list[str], dtypes: list[torch.dtype], path: Path) -> None:
    lower(model, onnx_graph.QuantizeDequantize())
    with _quiet():
        program = export_flat(model, interface, dtypes)
        try:
            exported = torch.onnx.export(
                program,
                input_names=interface.names,
                output_names=outputs,
                opset_version=onnx_graph.OPSET,
                verbose=False,
            )
        except Exception as error:
            while error.__cause__:
                error = error.__cause__  # type: ignore[assignment]
            raise refusal(model, summary(error)) from error
    assert exported is not None
    onnx_graph.finish(exported.model, interface.free)
    size = sum(value.const_value.nbytes for value in exported.model.graph.initializers.values() if value.const_value)
    external_data = f"{path.name}.data" if size > _LARGEST_PROTOBUF else None
    ir.save(exported.model, path, format="protobuf", external_data=external_data)


def _verify(model: Captured, interface: Interface, path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        onnx.checker.check_model(path)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise refusal(model, f"ONNX Runtime cannot load the file: {summary(error)}") from error
    dtypes = [x.dtype for x in tensors_in(interface.example)]

    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {name: x.to(dtype).numpy() for name, x, dtype in zip(interface.names, tensors, dtypes, strict=True)}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    other_sizes = [
        {label: 1 if size > 1 else 3} if label == "batch" else {label: size * 2}
        for label, size in interface.sizes.items()
    ]
    for sizes in [{}, *other_sizes]:
        call = _in_float32(interface.resized(sizes))
        if not call.is_accepted_by(model):
            continue
        try:
            problem = mismatch(model, call, run)
        except Exception as error:
            problem = summary(error)
        if problem:
            raise refusal(
                model, f"the file differs from the student on the example{f' at {sizes}' if sizes else ''}: {problem}"
            )
