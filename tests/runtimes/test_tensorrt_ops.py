import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, OnnxModel, Residual, conv, images, quantized, snr, unit
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import fxquant as fq
from fxquant.export.onnx_runtimes.tensorrt import oldest_release, violations
from fxquant.runtimes.tensorrt import float16
from fxquant.runtimes.tensorrt.decompositions import TensorRtDecompositions
from fxquant.runtimes.tensorrt.trials import load_with_float16_rounding

ROWS, COLUMNS = torch.tensor([[0], [-1], [0]]), torch.tensor([1, 1, 3])
CALLS = {
    "pool": lambda x: F.max_pool2d(x, (2, 3), (1, 2), (1, 0), dilation=(3, 2)),
    "pool that rounds up": lambda x: F.max_pool2d(x, 2, 3, 1, dilation=2, ceil_mode=True),
    "pool of one axis": lambda x: F.max_pool1d(x[0], 3, dilation=2),
    "fold": lambda x: F.fold(F.unfold(x, (2, 3), 2, (1, 2), 3), (7, 10), (2, 3), 2, (1, 2), 3),
    "fold of one sample": lambda x: F.fold(F.unfold(x[0], 2), (7, 10), 2),
    "index_add": lambda x: x.index_add(-3, COLUMNS, x[:, :3], alpha=2),
    "index_put": lambda x: x.clone().index_put_((ROWS, COLUMNS), x[0, 0], accumulate=True),
    "rfft": lambda x: torch.fft.rfft(x, 8, dim=2, norm="ortho"),
    "fft2": lambda x: torch.fft.ifft(torch.fft.fft2(x, (5, 12)), norm="forward"),
    "irfft2": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 1j, (7, 9)),
    "irfftn": lambda x: torch.fft.irfftn(torch.fft.rfftn(x, dim=(3, 1)), dim=(3, 1), norm="ortho"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_decomposition_for_tensorrt_computes_what_its_function_does(name):
    x = torch.randn(2, 4, 7, 10, generator=torch.Generator().manual_seed(0))
    with TensorRtDecompositions():
        decomposed = CALLS[name](x)
    torch.testing.assert_close(decomposed, CALLS[name](x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_file_holds_none_of_what_the_parser_rejects_and_names_its_release(tmp_path):
    def forward(self, x):
        y = F.fold(F.unfold(F.max_pool2d(self.norm(self.conv(x)), 2, 1, dilation=2), 2), (6, 6), 2)
        y = F.interpolate(torch.fft.rfft(y).abs(), (3, 3), mode="bilinear", antialias=True)
        return y.index_add(1, COLUMNS, y[:, :3] ** 2).flatten(1).topk(5, sorted=False)[0].sum(1)

    torch.manual_seed(0)
    student = quantized(Net(forward, conv=conv(), norm=nn.GroupNorm(2, 4)), target="tensorrt", min_snr_db=None)
    with pytest.warns(UserWarning, match=r"needs TensorRT 10\.9 or later, for its GroupNormalization"):
        path = fq.export_onnx(student, images(), tmp_path / "model.onnx")
    assert oldest_release(path) == "10.9"
    assert fq.read_metadata(path) == {"needs": "TensorRT 10.9"}


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("MaxPool", "x", {"kernel_shape": [2, 2], "dilations": [1, 2]}, "no dilation"),
        ("Resize", "x", {"antialias": 1}, "no antialiasing"),
        ("ScatterND", "xkx", {"reduction": "add"}, "no reduction"),
        ("TopK", "xk", {}, "at most 3,840 values, and not 4,000"),
        *((op, "xx", {}, "no such op") for op in ("Col2Im", "DFT", "BitwiseAnd")),
    ],
)
def test_the_checker_knows_the_parsers_limits(op, inputs, options, message, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    count = numpy_helper.from_array(np.array([4000]), "k")
    graph = helper.make_graph([helper.make_node(op, list(inputs), ["y"], **options)], "graph", [x], [y], [count])
    onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
    assert message in " ".join(violations(tmp_path / "model.onnx"))


@pytest.mark.parametrize(
    ("last", "message"),
    [(lambda y: y.long() & 3, "bitwise"), (lambda y: y.flatten(1).repeat(1, 16).topk(4000)[0], "more than 3,840")],
)
def test_quantize_names_what_tensorrt_cannot_run(last, message):
    with pytest.raises(fq.ConfigError, match=message):
        quantized(Net(lambda self, x: last(self.conv(x)), conv=conv()), target="tensorrt")


def result_types(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [(node.op_type, types[node.output[0]]) for node in graph.node]


@pytest.mark.parametrize("precision", ["w8a8", "fp8_e4m3"])
def test_float16_takes_all_between_the_input_and_the_output(precision, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(unit(3, 8, nn.SiLU), Residual(8), nn.Flatten(), nn.Linear(512, 32)).eval()
    model[1].a[1].bias.data += 2  # In units of the product of its layer's scales, this would overflow.
    model[1].a[0].weight.data *= 0.25
    student = quantized(model, precision=precision, target="tensorrt", min_snr_db=None)
    path = fq.export_onnx(student, images(), tmp_path / "model.onnx", float16=True)
    types = result_types(path)
    assert types[-1] == ("Cast", TensorProto.FLOAT)
    assert [op for op, dtype in types if dtype == TensorProto.FLOAT and op != "Sum"] == ["Cast"]
    x = images(16)
    assert snr(model, OnnxModel(path), x) > snr(model, student, x) - 1
    (rounded,) = load_with_float16_rounding(path)([images()])
    assert torch.equal(rounded, rounded.half().float())


@pytest.fixture(scope="module")
def with_large_values():
    torch.manual_seed(0)
    model = Net(lambda self, x: self.last((self.first(x) * 1000 * 1000).relu() / 1e6), first=conv(), last=conv(4))
    return quantized(model, target="tensorrt", min_snr_db=None)


@pytest.mark.slow
def test_what_could_overflow_stays_in_float32(with_large_values, tmp_path):
    types = result_types(fq.export_onnx(with_large_values, images(), tmp_path / "model.onnx", float16=True))
    assert ("Relu", TensorProto.FLOAT) in types
    assert [dtype for op, dtype in types if op == "Conv"] == [TensorProto.FLOAT16] * 2


@pytest.mark.slow
def test_verification_sees_an_overflow(with_large_values, tmp_path, monkeypatch):
    monkeypatch.setattr(float16, "_LARGEST_PEAK", np.inf)
    with pytest.raises(fq.ExportError, match="right in float32, but with float16=True"):
        fq.export_onnx(with_large_values, images(), tmp_path / "model.onnx", float16=True)


def test_float16_is_refused_for_a_cpu(tmp_path):
    with pytest.raises(fq.ConfigError, match="float16"):
        fq.export_onnx(quantized(unit()), images(), tmp_path / "model.onnx", float16=True)
