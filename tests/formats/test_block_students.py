import onnx
import pytest
import torch
from helpers import Net, OnnxModel, conv, count, images, snr, unit
from torch import nn

import fxquant as fq
from fxquant import Scheme
from fxquant.algorithms.solvers import Ridge
from fxquant.formats import E8M0, FloatFormat, Format, Precision
from fxquant.nn import BlockQuantizer, BlockRotation, QuantLayer, quantizers_off

MXFP6 = Scheme(FloatFormat(2, 3), per=32, scale_format=E8M0)


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).eval()


def tokens(width=64, samples=32):
    """Some channels are outliers, and some have an offset."""
    x = torch.randn(samples, 24, width)
    x[..., ::16] *= 20
    x[..., 3::8] += 5
    return x


def student_of(model, x, data, precision, **options):
    return fq.quantize(model, x, data, overrides={"*": precision}, min_snr_db=None, **options)


def precisions(student):
    return [str(each.precision) for each in student.modules() if isinstance(each, QuantLayer)]


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_without_data_a_student_is_the_standards_rounding_and_with_data_it_is_better(name):
    model, x = mlp(), tokens()
    rounded = Precision.of(name).weight_scheme.round
    plain = student_of(model, x, None, name)
    expected = x
    for layer in model:
        is_linear = isinstance(layer, nn.Linear)
        expected = (
            nn.functional.linear(rounded(expected), rounded(layer.weight), layer.bias) if is_linear else layer(expected)
        )
    assert torch.equal(plain(x), expected)

    student, other = student_of(model, x, x, name), tokens()
    assert count(student, BlockRotation) and snr(model, student, other) > snr(model, plain, other) + 4
    with quantizers_off(student):
        assert snr(model, student, other) > 100


@pytest.mark.parametrize("name", ["wmxfp4", "wnvfp4", "wnf4"])
def test_a_solver_gains_and_keeps_to_the_format(name):
    class Checked(Ridge):
        """Only the result of a user's solver is checked against the scheme."""

    model, x = mlp(), tokens()
    solved, nearest = (student_of(model, x, x, name, solver=each) for each in (Checked(), "nearest"))
    assert snr(model, solved, x) > snr(model, nearest, x) + 3


def test_scales_that_the_format_cannot_hold_are_refused():
    class Stretching(Ridge):
        def __call__(self, *problem):
            result = super().__call__(*problem)
            return result._replace(scales=result.scales * 1.1)

    with pytest.raises(fq.PassError, match="scales that e8m0 cannot hold"):
        student_of(mlp(), x := tokens(), x, "wmxfp4", solver=Stretching())


def test_blocks_fit_convs_of_any_width_and_train_save_and_export(tmp_path):
    layers = [unit(3, 48), unit(48, 48, groups=48), unit(48, 40, kernel=2), conv(40, 8, 1)]
    model, x = nn.Sequential(*layers).eval(), images(16, 4)
    student = fq.quantize(model, x, x, "mxfp4", "openvino", overrides={"3": "mxfp4"}, min_snr_db=None)
    assert precisions(student) == ["w8", "w8", "mxfp4g24", "mxfp4"]
    student = fq.distill(model, student, x, "thorough", solver="ridge", steps=2)
    assert snr(model, student, x) > 12
    with quantizers_off(student):
        assert snr(model, student, x) > 100

    scales = student.get_submodule("3").integers(None).scales.clone()
    student.train()(x).square().mean().backward()
    assert student.get_submodule("0.0").weight.grad.abs().sum() > 0
    torch.optim.SGD(student.eval().parameters(), 0.01).step()
    assert torch.equal(student.get_submodule("3").integers(None).scales, scales)
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student"))(x), student(x))
    pytest.importorskip("openvino")
    fq.export_onnx(student, x, tmp_path / "model.onnx")


def test_layers_that_read_one_tensor_share_its_rounding():
    model = Net(lambda self, x: self.a(x) * self.b(x), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    student = student_of(model, x := tokens(), x, "nvfp4")
    assert count(student, BlockQuantizer) == 1
    assert len([op for op in student.graph.find_nodes(op="call_module") if "rotation" in op.target]) == 1


@pytest.mark.parametrize(
    ("precision", "bits", "target", "types"),
    [
        ("wmxfp4", 4.25, "onnxruntime", set()),
        ("wnf4", 4.5, "onnxruntime", set()),
        ("nvfp4", 4.5, "onnxruntime", {"FLOAT8E4M3FN"}),
        ("wmxfp8", 8.25, "onnxruntime", {"FLOAT8E4M3FN"}),
        (Precision(MXFP6, None), 6.25, "onnxruntime", set()),
        ("wmxfp4", 4.25, "openvino", {"FLOAT4E2M1", "FLOAT8E8M0"}),
        ("wnvfp4", 4.5, "openvino", {"FLOAT4E2M1", "FLOAT8E4M3FN"}),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_a_file_has_the_size_of_its_format_and_the_report_says_so(precision, bits, target, types, tmp_path):
    if target == "openvino":
        pytest.importorskip("openvino")
    model, x = nn.Sequential(nn.Linear(2048, 256)), torch.randn(4, 2048)
    student = student_of(model, x, None, precision, target=target)
    path = fq.export_onnx(student, x, tmp_path / "model.onnx")
    weights = model[0].weight.numel()
    assert 8 * path.stat().st_size / weights == pytest.approx(bits, abs=0.12)
    assert 8 * fq.report(model, student, x).size_bytes / weights == pytest.approx(bits, abs=0.02)
    assert types <= {onnx.TensorProto.DataType.Name(each.data_type) for each in onnx.load(path).graph.initializer}


def test_a_tied_embedding_reads_the_blocks_of_its_head(tmp_path):
    model = nn.Sequential(nn.Embedding(300, 32), nn.Linear(32, 300, bias=False)).eval()
    model[1].weight = model[0].weight
    ids = torch.randint(300, (4, 6))
    student = fq.quantize(model, ids, None, "wnvfp4")
    assert count(student, fq.nn.TiedEmbedding) == 1 and precisions(student) == ["wmxint8"]
    path = fq.export_onnx(student, ids, tmp_path / "model.onnx")
    matrices = [each for each in onnx.load(path).graph.initializer if each.dims == [300, 32]]
    assert [each.data_type for each in matrices] == [onnx.TensorProto.INT8]


def test_activations_of_two_bits_export_exactly(tmp_path):
    student = student_of(mlp(), x := tokens(), x, "w3a2")
    first = next(each for each in student.modules() if isinstance(each, fq.nn.ActivationQuantizer))
    assert len(first(x).unique()) == 4
    assert snr(student, OnnxModel(fq.export_onnx(student, x, tmp_path / "model.onnx")), x) > 40


def test_a_format_that_onnx_has_no_type_for_exports_at_its_width(tmp_path):
    class Thirds(Format):
        name, bits, highest, storage = "thirds", 3, 1, torch.float32

        def nearest(self, x):
            return (x * 3).round() / 3

    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(8, 256)
    student = student_of(model, x, x, Precision(Thirds(), Thirds()), solver="nearest")
    path = fq.export_onnx(student, x, tmp_path / "model.onnx")
    assert snr(student, OnnxModel(path), x) > 100 and 8 * path.stat().st_size / 256**2 < 3.6


@pytest.mark.parametrize("export", [fq.export_torchscript, fq.export_program])
def test_other_files_refuse_by_name(export, tmp_path):
    student = student_of(mlp(), x := tokens(), None, "wmxfp4")
    with pytest.raises(fq.ExportError, match="`0` is wmxfp4, and this kind of file has no block formats"):
        export(student, x, tmp_path / "model")
