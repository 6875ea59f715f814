"""The three files of a distilled student."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding
from torch import nn

from fxquant.amct.arguments import FlowError, as_runtime_errors, file_path, make_room, require
from fxquant.amct.flow import FileName, require_inputs
from fxquant.export.job import ExportJob
from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.saving import save, staged_model
from fxquant.graph.state import isolated, unwrap
from fxquant.nn import QuantLayer
from fxquant.runtimes.ascend import amct_graphs
from fxquant.runtimes.catalog import onnx_reader_for
from fxquant.targets import target_of
from fxquant.workflow import require_student

_DEFAULT_RECORD = "amct_log/scale_offset_record.txt"


def save_distill_model(
    model: nn.Module,
    save_path: FileName,
    input_data: Any,
    record_file: FileName | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
) -> None:
    """Write the simulation graph, the deploy graph and the record of scales: all three files or none.

    Args:
        model: the student, after `distill`.
        save_path: the prefix of `<save_path>_fake_quant_model.onnx` and `<save_path>_deploy_model.onnx`.
        input_data: example inputs, on which the simulation graph is checked against the student.
        record_file: where the scales and offsets go. By default, `amct_log/scale_offset_record.txt`.
        input_names: the names of the graphs' inputs.
        output_names: the names of the graphs' outputs.
        dynamic_axes: the dynamic axes of each input by name, as for `torch.onnx.export`. Other axes are fixed.
    """
    require("model", model, nn.Module, "a torch.nn.Module")
    require("save_path", save_path, (str, os.PathLike), "a path")
    require("input_names", input_names, list | tuple | None, "a list of names")
    require("output_names", output_names, list | tuple | None, "a list of names")
    require("dynamic_axes", dynamic_axes, Mapping | None, "a dict")
    require_inputs(input_data)
    prefix = os.path.expanduser(save_path) + ("_" if os.path.basename(save_path) else "")
    record = file_path("record_file", _DEFAULT_RECORD if record_file is None else record_file)
    paths = [Path(f"{prefix}fake_quant_model.onnx"), Path(f"{prefix}deploy_model.onnx"), record]
    with as_runtime_errors(), isolated(seed=0), ExitStack() as stack:
        student = require_student(unwrap(model))
        if not any(isinstance(layer, QuantLayer) and layer.weight_quantizer.enabled for layer in student.modules()):
            raise FlowError("the student has not been calibrated; call distill before saving it")
        free_dims = _free_dims(dynamic_axes or {}, output_names or ())
        reader = onnx_reader_for(target_of(student))
        job = ExportJob(
            student,
            input_data,
            input_names=input_names,
            output_names=output_names,
            free_dims=free_dims,
            free_batch=False,
            as_stored=reader.as_stored,
        )
        simulation, deployment, record = (stack.enter_context(staged_model(make_room(path))) for path in paths)
        if target_of(student).layers_own_quantizers:
            amct_graphs.write_pair(job, simulation, deployment)
        else:  # A standard Q/DQ file both simulates and deploys.
            save(reader.produce(job, deployment, verify=True), simulation)
        layers = [layer for layer in job.lowered().modules() if isinstance(layer, IntegerLayer)]
        record.write_text("".join(_record(layer) for layer in layers if layer.is_from_model))
        for draft in (simulation, deployment):
            draft.chmod(0o640)


def _free_dims(dynamic_axes: Mapping[str, Any], output_names: Sequence[str]) -> dict[str, dict[int, str]]:
    """The dynamic axes of the inputs. The outputs' axes follow from them."""
    result = {}
    for name, axes in dynamic_axes.items():
        is_collection = isinstance(axes, (Mapping, list, tuple))
        if not is_collection or not all(isinstance(axis, int) and axis >= 0 for axis in axes):
            raise FlowError(
                f"dynamic_axes must give {name!r} axes that are not negative, as a list or a dict, not {axes!r}"
            )
        if axes and name not in output_names:
            labels = {axis: f"{name}_{axis}" if axis else "batch" for axis in axes}
            result[name] = dict(axes) if isinstance(axes, Mapping) else labels
    return result


def _record(layer: IntegerLayer) -> str:
    grid: Any = layer.input_grid
    steps = amct_graphs.distinct_scales(layer.row_scales())
    lines = [f"scale_d: {grid.scale_value:.9g}", f"offset_d: {amct_graphs.signed_offset(grid)}"]
    lines += [f"scale_w: {step:.9g}" for step in steps]
    lines += ["offset_w: 0" for _ in steps]
    input_bits, weight_bits = grid.grid.bits, layer.precision.weights.bits
    if (input_bits, weight_bits) != (8, 8):
        lines += [f'act_type: "INT{input_bits}"', f'wts_type: "INT{weight_bits}"']
    key = text_encoding.CEscape(layer.name.encode(), False)
    fields = "".join(f"    {line}\n" for line in lines)
    return f'record {{\n  key: "{key}"\n  value {{\n{fields}  }}\n}}\n'
