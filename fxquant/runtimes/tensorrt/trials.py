"""Runs of edited copies of a file in ONNX Runtime, which show whether float16 is safe for it."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from fxquant.export import ExportJob
from fxquant.export.job import Run
from fxquant.export.onnx.saving import save
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.onnxruntime.check import load_as_written
from fxquant.runtimes.tensorrt.float16 import FLOAT16, FLOAT32, Peaks, cast_of, take_over

_OVERDRIVE = 4.0  # An input this much larger than the data drives the first quantizers to the ends of their ranges.


def measure_peaks(model: ir.Model, job: ExportJob) -> Peaks:
    """`model` must have its types, and is left as it was."""
    probe = model.clone()
    graph = probe.graph
    watched = [value for node in graph for value in node.outputs if value.dtype == FLOAT32]
    names = [value.name for value in watched]
    tape = ir.tape.Tape()
    peaks = [tape.op("ReduceMax", [tape.op("Abs", [value])], {"keepdims": 0}) for value in watched]
    graph.extend(tape.nodes)
    for peak in peaks:
        peak.type, peak.shape = ir.TensorType(FLOAT32), ir.Shape(())
    graph.outputs.extend(peaks)
    run = _loaded(probe)
    found = dict.fromkeys(names, 0.0)
    for inputs in _trial_inputs(job):
        for name, peak in zip(names, run(inputs)[-len(names) :], strict=True):
            found[name] = max(found[name], math.inf if peak.isnan() else float(peak))
    return found


def _trial_inputs(job: ExportJob) -> Iterator[list[Tensor]]:
    example = job.interface.example
    yield tensors_in(example)
    drawn = [
        x.to(like.dtype) for x, like in zip(tensors_in(job.like_the_data(example)), tensors_in(example), strict=True)
    ]
    yield drawn
    if not job.has_python:  # Python may reject other values.
        yield [x * _OVERDRIVE if x.is_floating_point() else x for x in drawn]


def load_with_float16_rounding(path: Path) -> Run:
    """On a CPU, ONNX Runtime keeps float32 between float16 nodes. In this copy, each of their results is rounded."""
    model = ir.load(path, "protobuf")
    graph = model.graph
    for value in graph.initializers.values():
        if value.dtype == FLOAT16 and value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype("float32"), name=value.name)
            value.type = ir.TensorType(FLOAT32)
    for node in list(graph):
        for result in node.outputs:
            if result.dtype == FLOAT16:
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", int(FLOAT32))
                result.type = ir.TensorType(FLOAT32)
                uses = list(result.uses())
                down = cast_of(result, FLOAT16)
                up = cast_of(down.outputs[0], FLOAT32)
                graph.insert_after(node, [down, up])
                take_over(graph, result, up.outputs[0], uses)
    return _loaded(model)


def _loaded(model: ir.Model) -> Run:
    """The copy is kept as long as the function is, since a worker that has ended loads it again."""
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "copy.onnx")
    save(NameFixPass()(model).model, path)
    run = load_as_written(path)
    return lambda inputs, keeps_alive=folder: run(inputs)  # type: ignore[misc]
