"""A runtime of your own: a table, a writer, a checker, and an interpreter that computes on integers in NumPy.

The file is an .npz archive that holds a chain of steps. Between its input and its output there is no float.
"""

import json

import numpy as np
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.export import FixedGrid, IntegerLayer
from fxquant.formats import IntFormat

SHIFT = 31
"""A ratio of two scales is stored as an integer with this many bits after the point."""
ACCUMULATOR_BITS = 24


def run_file(path, x):
    """The whole runtime. It needs neither torch nor fxquant."""
    with np.load(path) as file:
        header = json.loads(file["header"].item())
        scale, zero_point = header["input"]
        codes = (np.rint(x / np.float32(scale)) + zero_point).clip(0, 255).astype(np.int64)
        for index, step in enumerate(header["steps"]):
            if step["kind"] == "reshape":
                codes = codes.reshape(step["shape"])
                continue
            weight, bias, ratio = (file[f"{index}.{name}"] for name in ("weight", "bias", "ratio"))
            if step["kind"] == "conv":
                sums = convolve(codes - zero_point, weight, step["stride"], step["padding"])
            else:
                sums = (codes - zero_point) @ weight.T
            scale, zero_point = step["output"]
            steps = ((sums + bias) * ratio + (1 << SHIFT - 1)) >> SHIFT
            codes = (steps + zero_point).clip(0, 255)
            if step["kind"] == "conv":
                codes = codes.transpose(0, 3, 1, 2)
    return ((codes - zero_point) * scale).astype(np.float32)


def convolve(x, weight, stride, padding):
    """The result has its channels last, as a Linear's has."""
    x = np.pad(x, [(0, 0), (0, 0), *((width, width) for width in padding)])
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], axis=(2, 3))
    return np.einsum("nchwij,ocij->nhwo", windows[:, :, :: stride[0], :: stride[1]], weight)


class TinyIntegers(fq.Runtime):
    suffix = ".npz"

    def write(self, job, path):
        first, *body, last = job.ops()  # Each quantizer is now a FixedGrid, and each layer an IntegerLayer.
        source, header, arrays = first.node, {"steps": []}, {}
        for op in body:
            if op.node.all_input_nodes != [source]:
                raise job.refusal(f"the file holds one chain of ops, and `{op.name}` is off it")
            source = op.node
            if isinstance(op.module, FixedGrid):  # Each later grid is the output grid of the layer before it.
                header.setdefault("input", numbers_of(op.module))
            elif isinstance(op.module, IntegerLayer):
                for name, array in arrays_of(op.module).items():
                    arrays[f"{len(header['steps'])}.{name}"] = array
                header["steps"].append(step_of(op.module))
            elif op.kind == "reshape":
                header["steps"].append({"kind": "reshape", "shape": [-1, *op.shape[1:]]})
            else:
                raise job.refusal(f"the file has no step for `{op.name}` ({op.kind})")
        if last.node.args[0] != (source,):
            raise job.refusal("the file has one output, at the end of its chain")
        with path.open("wb") as file:  # Given a name, NumPy would add a suffix.
            np.savez(file, header=json.dumps(header), **arrays)

    def load(self, path):
        return lambda tensors: [torch.from_numpy(run_file(path, tensors[0].numpy()))]

    def check(self, draft):
        """NumPy has 64 bits, so no run would show what overflows on the device."""
        with np.load(draft.path) as file:
            for name in (name for name in file if name.endswith(".weight")):
                rows = np.abs(file[name].astype(np.int64)).reshape(len(file[name]), -1)
                if 255 * rows.sum(1).max() >= 1 << ACCUMULATOR_BITS - 1:
                    return f"the sums of step {name.split('.')[0]} may overflow {ACCUMULATOR_BITS} bits"
        return super().check(draft)  # This runs the file beside the student.


def numbers_of(grid):
    return [grid.scale_value, grid.zero_point_value]


def step_of(layer):
    stride, padding, _, _ = layer.geometry.conv_options
    kind = "conv" if layer.geometry.kernel else "linear"
    return {"kind": kind, "stride": stride, "padding": padding, "output": numbers_of(layer.output_grid)}


def arrays_of(layer):
    ratios = layer.row_scales().double() * layer.input_grid.scale_value / layer.output_grid.scale_value
    return {
        "weight": layer.weight.numpy(),
        "bias": layer.bias.numpy(),
        "ratio": (ratios * 2**SHIFT).round().long().numpy(),
    }


def why_not(op):
    if not isinstance(op.module, fq.nn.QuantLayer) or not op.module.geometry.kernel:
        return None
    geometry = op.module.geometry
    if geometry.groups > 1 or geometry.dilation != (1, 1) or geometry.pads_first:
        return "a conv is 2-D, with one group, no dilation and even padding with zeros"
    return None


LAYER = fq.Kernel(
    inputs=fq.Scheme(IntFormat(8, signed=False)),
    weights=fq.Scheme(IntFormat(8, signed=True), per="channel", symmetric=True),
    fuses={"relu"},
)
TINY = fq.Target(
    "tiny", runtime=TinyIntegers(), kernels={"conv": LAYER, "linear": LAYER}, allows_float=False, why_not=why_not
)


def network():
    convs = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2), nn.ReLU()]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(72, 10)).eval()


def test_the_file_runs_in_numpy_and_gives_what_the_student_does(tmp_path):
    model, x = network(), torch.randn(64, 3, 8, 8)
    student = fq.quantize(model, x[:2], x, target=TINY)
    path = fq.export_file(student, x[:2], tmp_path / "model.npz")
    found = torch.from_numpy(run_file(path, x.numpy()))
    assert (found - student(x)).norm() < 0.1 * (student(x) - model(x)).norm()
    assert np.load(path)["0.weight"].dtype == np.int8


def test_the_checker_keeps_a_file_that_may_overflow_from_being_written(tmp_path):
    model, x = nn.Sequential(nn.Linear(2048, 4)).eval(), torch.randn(64, 2048)
    student = fq.quantize(model, x[:2], x, target=TINY, solver="nearest")
    with pytest.raises(fq.ExportError, match="step 0 may overflow"):
        fq.export_file(student, x[:2], tmp_path / "model.npz")
    assert not list(tmp_path.iterdir())


def test_a_saved_student_keeps_its_runtime(tmp_path):
    model, x = network(), torch.randn(64, 3, 8, 8)
    saved = fq.save(fq.quantize(model, x[:2], x, target=TINY), tmp_path / "student.safetensors")
    student = fq.load(model, x[:2], saved, extensions=[TINY])
    assert "header" in np.load(fq.export_file(student, x[:2], tmp_path / "model.npz"))
