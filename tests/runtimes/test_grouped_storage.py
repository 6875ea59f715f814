import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fxquant as fq


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 7, 8])
def test_groups_take_their_own_width_and_half_scales_and_keep_the_integer_kernel(bits, tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 256)).eval(), torch.randn(2, 256)
    student = fq.quantize(model, x, None, overrides={"0": f"w{bits}g32"})
    path = fq.export_onnx(student, x, tmp_path / "model.onnx")
    stored = sum(len(each.raw_data) for each in onnx.load(path).graph.initializer)
    bits_per_group = 32 * bits + 16 + bits
    assert stored < 256 * 8 * bits_per_group / 8 + 256 * 4 + 300

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    session = onnxruntime.InferenceSession(path, options)
    assert [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node] == ["MatMulNBits"]
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), student(x), rtol=0, atol=0.02)
    # Some providers take no bias in the product.
    assert all(len(node.input) <= 4 for node in onnx.load(path).graph.node if node.op_type == "MatMulNBits")
