"""What OpenVINO needs written otherwise, and checks in it where it is installed."""

import importlib.util
import random
import tempfile
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.errors import ExportError
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run
from fxquant.export.onnx.codes import dequantizer_of, filters_of, integers
from fxquant.export.refusals import TiedToSizes, refusal, to_fix
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.onnxruntime import write as onnxruntime

_TRIED_SIZES = 200
_LEAST_RANGE = 256


def pad_depth_apart(graph: ir.Graph) -> None:
    """On a depth of one, its integer 3-D conv is wrong if it pads that depth and a group has one input channel."""
    for node in list(graph):
        filters = filters_of(node)
        if filters is None or filters.ndim != 5 or filters.shape[1] != 1:
            continue
        pads, groups = list(node.attributes.get_ints("pads") or [0] * 6), node.attributes.get_int("group", 1)
        is_depthwise = groups > 1 and groups == len(filters)
        quantizer = dequantizer_of(node.inputs[0]).inputs[0].producer()
        if is_depthwise or not (pads[0] or pads[3]) or quantizer.op_type != "QuantizeLinear":
            continue
        widths = integers(graph, [0, 0, pads[0], 0, 0, 0, 0, pads[3], 0, 0])
        # Ahead of the QuantizeLinear, since OpenVINO pads codes wrongly.
        x, *grid = quantizer.inputs
        tape = ir.tape.Tape()
        codes = tape.op("QuantizeLinear", [tape.op("Pad", [x, widths]), *grid])
        node.replace_input_with(0, tape.op("DequantizeLinear", [codes, *grid]))
        node.prepend(tape.nodes)
        node.attributes["pads"] = ir.AttrInt64s("pads", [0, *pads[1:3], 0, *pads[4:]])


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
