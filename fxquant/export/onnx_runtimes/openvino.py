"""Checks in OpenVINO, where that is installed."""

import importlib.util
import random
import tempfile
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.errors import ExportError
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run
from fxquant.export.onnx_runtimes import onnxruntime
from fxquant.export.refusals import TiedToSizes, refusal, to_fix
from fxquant.graph.trees import tensors_in

_TRIED_SIZES = 200
_LEAST_RANGE = 256


def verify(job: ExportJob, path: Path) -> None:
    if importlib.util.find_spec("openvino"):
        job.verify(lambda: load(path), "OpenVINO", closely=False)
        _verify_float64_sizes(job, path)


def _verify_float64_sizes(job: ExportJob, path: Path) -> None:
    """OpenVINO has no float64, which shows at few sizes. So the nodes that round one to a size run alone, at many."""
    model, interface = ir.load(path, "protobuf"), job.interface
    casts = (node for node in model.graph if node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.INT64)
    results = [node.outputs[0] for node in casts if node.inputs[0] and node.inputs[0].dtype == ir.DataType.DOUBLE]
    results = [value for value in results if value.shape == ()]
    sides = {label: size for label, size in interface.sizes.items() if label != "batch"}
    if not results or not sides:
        return
    model.graph.outputs[:] = results
    RemoveUnusedNodesPass()(model)
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, alone := Path(folder, "sizes.onnx"))
        runs, generator = (onnxruntime.load(alone, fuses=False), load(alone)), random.Random(0)
        for _ in range(_TRIED_SIZES):
            sizes = {
                label: interface.step(label) * generator.randint(1, max(2 * own, _LEAST_RANGE) // interface.step(label))
                for label, own in sides.items()
            }
            shapes = interface.shapes(sizes | {"batch": interface.step("batch")})
            tensors = [x.new_zeros(shape) for x, shape in zip(tensors_in(interface.example), shapes, strict=True)]
            try:
                exact, found = ([int(y) for y in run(tensors)] for run in runs)
            except ExportError:  # the model need not take every size
                continue
            if exact != found:
                problem = f"at {sizes} it works out the sizes {exact} in float64, and OpenVINO in float32 finds {found}"
                way_out = f"Write that arithmetic with integers, as in `height * 256 // width`. {to_fix(sizes)}"
                raise refusal(job.model, problem, way_out=way_out, kind=TiedToSizes)


def load(path: Path) -> Run:
    return Session(worker.load_in_openvino, path).on_tensors
