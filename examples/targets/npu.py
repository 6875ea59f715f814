"""A target of your own: symmetric int8, one power-of-two scale for each tensor, and no float op."""

import math

import onnx
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant import FixedRange, Kernel, Scheme
from fxquant.formats import IntFormat

INT8 = Scheme(IntFormat(8, signed=True), per="tensor", symmetric=True, power_of_two=True)
NPU = fq.Target(
    "npu",
    kernels={
        "conv": Kernel(INT8, weights=INT8),
        "linear": Kernel(INT8, weights=INT8),
        "add": Kernel(INT8),
        "mul": Kernel(INT8),
        "adaptive_avg_pool": Kernel(INT8),
        "mean": Kernel(INT8),
        "concat": Kernel(INT8, output="same"),
        "sigmoid": Kernel(INT8, output=FixedRange(scale=2**-7)),
    },
    rules=fq.targets.GATE_RULES,  # SiLU and Hardswish, in terms of the ops above
    allows_float=False,
)


def network(activation):
    body = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), activation(), nn.Conv2d(8, 8, 3, groups=8), activation()]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish])
def test_the_file_holds_what_the_table_says(activation, tmp_path):
    model, x = network(activation), 4 * torch.randn(64, 3, 10, 10)
    student = fq.quantize(model, x[:2], x, target=NPU)
    graph = onnx.load(fq.export_onnx(student, x[:2], tmp_path / "model.onnx")).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for scale, zero_point in (node.input[1:] for node in graph.node if node.op_type == "QuantizeLinear"):
        assert math.log2(stored[scale]).is_integer() and stored[zero_point] == 0 and stored[zero_point].dtype == "int8"
    assert all(math.log2(x).is_integer() for name, x in stored.items() if name.endswith("weight_scale"))
    assert not {"Min", "Max", "HardSwish"} & {node.op_type for node in graph.node}
    assert fq.report(model, student, x).output_snr_db > 25


def test_equalization_leaves_room_for_channels_that_reach_a_relu6s_bound():
    """The grid ends at 127/16 and not at 6, so the channels are stretched to fit it."""
    model, x = network(nn.ReLU6), 8 * torch.randn(64, 3, 10, 10)
    student = fq.quantize(model, x[:2], x, target=NPU)
    assert student.get_submodule("0").output_factors.max() * 127 / 16 == pytest.approx(6)
    assert fq.report(model, student, x).layers[1].clipped < 1e-3


def test_an_op_outside_the_table_is_named():
    with pytest.raises(fq.ConfigError, match="no kernel for 'gelu'"):
        fq.quantize(network(nn.GELU), x := torch.randn(8, 3, 10, 10), x, target=NPU)
