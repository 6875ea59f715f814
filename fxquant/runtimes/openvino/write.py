"""Files for OpenVINO. They are checked in ONNX Runtime, and in OpenVINO too where that is installed."""

from pathlib import Path

import onnx
import onnx_ir as ir

from fxquant.export import Draft, Outcome, isolation
from fxquant.export.job import Run
from fxquant.export.onnx.codes import dequantizer_of, filters_of, producer_of
from fxquant.export.onnx.constants import integers
from fxquant.export.onnx.reader import OnnxReader
from fxquant.export.onnx.small_formats import holds_microscaling_types
from fxquant.export.onnx.writing import Dialect
from fxquant.runtimes.onnxruntime.check import problem_as_written
from fxquant.runtimes.openvino import run
from fxquant.runtimes.openvino.check import require_sizes_in_float32


def pad_depth_apart(graph: ir.Graph) -> None:
    """OpenVINO's integer 3-D conv is wrong if it pads a depth of one, and a group has one input channel."""
    for node in list(graph):
        filters = filters_of(node)
        if filters is None or filters.ndim != 5 or filters.shape[1] != 1:
            continue
        pads = list(node.attributes.get_ints("pads") or [0] * 6)
        groups = node.attributes.get_int("group", 1)
        is_depthwise = groups > 1 and groups == len(filters)
        quantizer = dequantizer_of(node.inputs[0]).inputs[0].producer()
        if is_depthwise or not (pads[0] or pads[3]) or quantizer.op_type != "QuantizeLinear":
            continue
        widths = integers(graph, [0, 0, pads[0], 0, 0, 0, 0, pads[3], 0, 0])
        # The Pad goes ahead of the QuantizeLinear, since OpenVINO pads codes wrongly.
        x, *grid = quantizer.inputs
        tape = ir.tape.Tape()
        codes = tape.op("QuantizeLinear", [tape.op("Pad", [x, widths]), *grid])
        node.replace_input_with(0, tape.op("DequantizeLinear", [codes, *grid]))
        node.prepend(tape.nodes)
        node.attributes["pads"] = ir.AttrInt64s("pads", [0, *pads[1:3], 0, *pads[4:]])


def shield_pointwise_weights(graph: ir.Graph) -> None:
    """OpenVINO crashes where it turns a 1x1 conv with scaled codes behind a Transpose into a matrix product."""
    for node in list(graph):
        if node.op_type != "Conv" or set(node.attributes.get_ints("kernel_shape") or ()) != {1}:
            continue
        source = producer_of(node.inputs[1])
        if source and source.op_type == "Mul":
            _shield(node, 1)


def shield_scaled_pixels(graph: ir.Graph) -> None:
    """With a dynamic batch, OpenVINO's conv is wrong on a single pixel if a quantizer with channel factors is fused.

    The first conv of a squeeze-excite block is such a conv.
    """
    for node in list(graph):
        source = producer_of(node.inputs[0]) if node.op_type == "QuantizeLinear" else None
        if source and source.op_type == "Mul" and _is_one_pixel(source.outputs[0]):
            _shield(source, 0)


def _is_one_pixel(value: ir.Value) -> bool:
    sizes = () if value.shape is None else value.shape[2:]
    return set(sizes) == {1}


def _shield(node: ir.Node, position: int) -> None:
    """The maximum of an input and itself changes no value, and hides from OpenVINO where that input comes from."""
    shield = ir.node("Max", [node.inputs[position]] * 2)
    node.prepend(shield)
    node.replace_input_with(position, shield.outputs[0])


class OpenVINO(OnnxReader):
    package = "openvino"
    extra = "openvino"
    runs_at_real_speed = True
    dialect = Dialect(
        tunings=(pad_depth_apart, shield_pointwise_weights, shield_scaled_pixels), has_microscaling_types=True
    )

    def require_package(self) -> None:
        """The file is standard ONNX, so ONNX Runtime's check can stand alone."""

    def load(self, path: Path) -> Run:
        return isolation.on_tensors(isolation.start(run.load, path))

    def load_with_threads(self, path: Path, threads: int) -> Run:
        return isolation.on_tensors(isolation.start(run.load_to_time, path, threads))

    def check(self, draft: Draft) -> str | None:
        if holds_microscaling_types(ir.load(draft.path, "protobuf").graph):
            super().require_package()  # ONNX Runtime has no kernels for FP4 on the CPU.
            onnx.checker.check_model(draft.path)
        elif (problem := problem_as_written(draft)) or not self.is_installed:
            return problem
        if problem := draft.find_problem(self.name, self.load, Outcome.beyond_arithmetic):
            return problem
        require_sizes_in_float32(draft, self.load)
        return None


RUNTIME = OpenVINO()
