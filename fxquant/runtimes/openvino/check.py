"""OpenVINO has no float64, in which Python works out sizes such as `int(height * 0.7)`."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.errors import ExportError
from fxquant.export import Draft
from fxquant.export.interface import Interface, Sizes
from fxquant.export.job import Run
from fxquant.export.refusals import TiedToSizes, refusal, to_fix
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.onnxruntime.check import load_as_written

_TRIED_SIZES = 200
"""The loss of float64 shows at few sizes, and a run of the size arithmetic alone is quick."""
_LEAST_RANGE = 256
"""Sizes are drawn up to twice the example's, and up to this size for a small example."""


def require_sizes_in_float32(draft: Draft, load: Callable[[Path], Run]) -> None:
    """Runs only the nodes that round a float64 to a size, in both runtimes and at many sizes."""
    interface = draft.job.interface
    if not interface.sizes.keys() - {"batch"}:
        return
    model = ir.load(draft.path, "protobuf")
    results = [node.outputs[0] for node in model.graph if _rounds_float64_to_size(node)]
    if not results:
        return
    model.graph.outputs[:] = results
    RemoveUnusedNodesPass()(model)
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sizes.onnx")
        ir.save(model, path)
        in_float64, in_float32 = load_as_written(path), load(path)
        for _ in range(_TRIED_SIZES):
            sizes = _drawn_sizes(interface, generator)
            shapes = interface.shapes(sizes | {"batch": interface.step("batch")})
            tensors = [x.new_zeros(shape) for x, shape in zip(tensors_in(interface.example), shapes, strict=True)]
            try:
                exact = [int(y) for y in in_float64(tensors)]
                found = [int(y) for y in in_float32(tensors)]
            except ExportError:  # The model need not take every size.
                continue
            if exact != found:
                problem = f"at {sizes} it works out the sizes {exact} in float64, and OpenVINO in float32 finds {found}"
                way_out = f"Write that arithmetic with integers, as in `height * 256 // width`. {to_fix(sizes)}"
                raise refusal(draft.job.model, problem, way_out=way_out, kind=TiedToSizes)


def _rounds_float64_to_size(node: ir.Node) -> bool:
    if node.op_type != "Cast" or node.inputs[0] is None:
        return False
    source, result = node.inputs[0], node.outputs[0]
    return source.dtype == ir.DataType.DOUBLE and result.dtype == ir.DataType.INT64 and result.shape == ()


def _drawn_sizes(interface: Interface, generator: random.Random) -> Sizes:
    sizes = {}
    for label, own in interface.sizes.items():
        if label != "batch":
            step = interface.step(label)
            sizes[label] = step * generator.randint(1, max(2 * own, _LEAST_RANGE) // step)
    return sizes
