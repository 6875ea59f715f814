import numpy as np
import onnx
import pytest
import torch
from helpers import OnnxModel, Residual, conv, images, quantized, small_resnet, snr, unit
from onnx import numpy_helper
from torch import nn

import fxquant as fq
from fxquant.export.onnx_runtimes.tensorrt import violations
from fxquant.graph.info import info_of
from fxquant.nn import ActivationQuantizer
from fxquant.runtimes.tensorrt.write import TensorRtPrimitives


def network():
    up = nn.ConvTranspose2d(8, 8, 2, 2, groups=2)
    return nn.Sequential(unit(3, 8, nn.ReLU6), up, Residual(8), nn.Flatten(), nn.Linear(2048, 4)).eval()


@pytest.fixture(scope="module", params=[("w8a8", onnx.TensorProto.INT8), ("fp8_e4m3", onnx.TensorProto.FLOAT8E4M3FN)])
def written(request, tmp_path_factory):
    torch.manual_seed(0)
    (precision, code_type), model, folder = request.param, network(), tmp_path_factory.mktemp("tensorrt")
    fq.save(quantized(model, precision=precision, target="tensorrt", min_snr_db=None), folder / "student")
    student = fq.load(model, images(), folder / "student")
    return student, fq.export_onnx(student, images(), folder / "model.onnx", free_batch=False), code_type


def test_the_file_is_symmetric_with_float_biases_and_the_students_scales(written):
    student, path, code_type = written
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    quantizers = [node for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {stored[node.input[2]].data_type for node in quantizers} == {code_type}
    assert not any(numpy_helper.to_array(stored[node.input[2]]).astype(float) for node in quantizers)
    scales = {
        each.scale_and_zero_point()[0].item() for each in student.modules() if isinstance(each, ActivationQuantizer)
    }
    assert {numpy_helper.to_array(stored[node.input[1]]).item() for node in quantizers} == scales
    layers = [node for node in graph.node if node.op_type in ("Conv", "ConvTranspose", "Gemm")]
    assert [stored[node.input[2]].data_type for node in layers] == [onnx.TensorProto.FLOAT] * 5
    assert snr(student, OnnxModel(path), images()) > 50


def test_only_the_skip_of_a_residual_add_is_quantized(written):
    nodes = onnx.load(written[1]).graph.node
    makers = {name: node for node in nodes for name in node.output}
    (add,) = [node for node in nodes if node.op_type == "Add"]
    assert [makers[name].op_type for name in add.input] == ["DequantizeLinear", "Conv"]
    assert any(node.op_type == "Conv" and node.input[0] == add.input[0] for node in nodes)


def _change(graph, op_type, index, change, last=False):
    node = [node for node in graph.node if node.op_type == op_type and len(node.input) > index][-last]
    tensor = next(tensor for tensor in graph.initializer if tensor.name == node.input[index])
    graph.initializer.append(numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(tensor))), "changed"))
    node.input[index] = "changed"


def _wrong_axis(graph):
    weights = next(node.input[1] for node in graph.node if node.op_type == "ConvTranspose")
    next(node for node in graph.node if weights in node.output).attribute[0].i = 0


def _float_input(graph):
    next(node for node in graph.node if node.op_type == "Conv").input[0] = graph.input[0].name


FAULTS = {
    "zero point is not": lambda graph: _change(graph, "QuantizeLinear", 2, np.ones_like),
    "codes are UINT8": lambda graph: _change(graph, "QuantizeLinear", 2, lambda zero: np.uint8(0)),
    "not a positive constant": lambda graph: _change(graph, "QuantizeLinear", 1, np.negative),
    "the same scale": lambda graph: _change(graph, "QuantizeLinear", 1, np.sqrt),
    "has one scale": lambda graph: _change(graph, "QuantizeLinear", 1, lambda scale: scale.repeat(3)),
    "along axis 1": _wrong_axis,
    "its input is not": _float_input,
    "no such op": lambda graph: setattr(graph.node[-1], "op_type", "QLinearConv"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_checker_finds(message, written, tmp_path):
    model = onnx.load(written[1])
    assert not violations(written[1])
    FAULTS[message](model.graph)
    onnx.save(model, tmp_path / "broken.onnx")
    assert message in " ".join(violations(tmp_path / "broken.onnx"))


def test_the_checker_runs_on_export(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorRtPrimitives, "prepare", lambda self, layer: None)
    monkeypatch.delattr(TensorRtPrimitives, "compute")
    with pytest.raises(fq.ExportError, match=r"TensorRT's rules:\n.*INT32"):
        fq.export_onnx(quantized(unit(), target="tensorrt"), images(), tmp_path / "model.onnx", free_batch=False)


def test_a_repaired_student_keeps_the_rules(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(unit(), Residual(4), conv(4)).eval()
    student = quantized(model, target="tensorrt", min_snr_db=46)
    assert info_of(student).repairs
    assert (
        snr(model, OnnxModel(fq.export_onnx(student, images(), tmp_path / "m.onnx", free_batch=False)), images()) > 43
    )


@pytest.mark.parametrize("precision", ["w4a8", "w8a16", "fp8_e5m2", "w8a8-dynamic"])
def test_quantize_refuses_other_precisions(precision):
    with pytest.raises(fq.ConfigError, match="'w8a8' and 'fp8_e4m3'"):
        quantized(small_resnet(), precision=precision, target="tensorrt")
