import onnx
import pytest
import torch
from helpers import Net, OnnxModel, conv, images, snr, unit
from onnx.numpy_helper import to_array
from torch import nn

import fxquant as fq


def written(model, x, path, target="onnxruntime", **options):
    student = fq.quantize(model, x, x, target=target, solver="nearest", min_snr_db=None)
    graph = onnx.load(fq.export_onnx(student, x, path, verify=False, **options)).graph
    stored = {t.name: to_array(t) for t in graph.initializer}
    made = {n.output[0]: n for n in graph.node}
    filters = [torch.tensor(stored[made[n.input[1]].input[0]]) for n in graph.node if n.op_type == "Conv"]
    return student, OnnxModel(path), filters


def excited(channels, after):
    def forward(self, x):
        y = self.depthwise(self.stem(x))
        return after(self.out(y * self.gate(y)), y)

    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(channels, 4, 1), conv(4, channels, 1), nn.Hardsigmoid())
    depthwise = unit(channels, channels, nn.SiLU, groups=channels)
    return Net(forward, stem=unit(3, channels), depthwise=depthwise, gate=gate, out=conv(channels))


@pytest.mark.parametrize(
    ("stem", "shape"),
    [
        (lambda: nn.Conv2d(3, 8, (5, 3), (2, 3), (3, 1), (2, 1)), (8, 20, 1, 3)),
        (lambda: nn.Conv2d(1, 8, 3, padding=1), (8, 8, 1, 3)),
    ],
)
def test_a_stem_reads_its_rows_as_channels_at_any_size_and_cannot_saturate(stem, shape, tmp_path):
    layer = stem()
    model = nn.Sequential(layer).eval()
    layer.weight.data.abs_()
    x = images(8, 12, layer.in_channels)
    options = {"input_names": ["x"], "free_dims": {"x": {2: "h", 3: "w"}}}
    student, file, (filters,) = written(model, x, tmp_path / "model.onnx", **options)
    assert filters.shape == shape and filters.movedim(1, -1).reshape(-1, 2).sum(1).abs().max() <= 128
    for size in (13, 16):
        assert snr(student, file, images(3, size, layer.in_channels)[..., 1:]) > 100


def test_channels_grow_to_sixteens_and_a_gate_to_a_row_and_no_value_changes(tmp_path):
    x = images(8, 14)
    student, file, filters = written(excited(14, lambda out, _: out), x, tmp_path / "model.onnx")
    assert {size for each in filters for size in each.shape[:2]} == {1, 3, 4, 16} and snr(student, file, x) > 60
    kernels = file.kernels()
    assert kernels["Tile"] == 1 and kernels["QLinearMul"] == 2 and kernels["QLinearConv"] == len(filters)


@pytest.mark.parametrize("after", [lambda out, y: (out, y), lambda out, y: out * y.mean(1, keepdim=True)])
def test_channels_that_anything_else_reads_keep_their_number(after, tmp_path):
    x = images(8)
    student, file, filters = written(excited(14, after), x, tmp_path / "model.onnx")
    assert len(filters[0]) == 14 and snr(student, file, x) > 60


def test_a_file_for_another_runtime_keeps_its_layers(tmp_path):
    filters = written(excited(14, lambda out, _: out), images(8, 32), tmp_path / "model.onnx", "openvino")[2]
    assert filters[0].shape == (14, 3, 3, 3)


def test_a_gain_reads_neighbouring_pixels_as_channels(tmp_path):
    model = nn.Sequential(conv(3, 6, 1), nn.SiLU(), nn.Conv2d(6, 6, 3, 2), nn.Hardswish(), conv(6, 4, 1)).eval()
    x = images(8, 32)[..., :28]
    student, file, filters = written(model, x, tmp_path / "model.onnx")
    assert [len(each) for each in filters] == [6, 96, 6, 6, 4] and snr(student, file, x[:3]) > 60
    kernels = file.kernels()
    assert kernels["Transpose"] == 2 and kernels["QLinearConv"] == len(filters)


def test_a_depthwise_conv_before_a_norm_is_padded_alone(tmp_path):
    depthwise = nn.Conv2d(20, 20, 3, padding=1, groups=20)
    model = nn.Sequential(conv(3, 20, 1), depthwise, nn.GroupNorm(1, 20), conv(20, 4, 1)).eval()
    x = images(8, 30)
    student, file, filters = written(model, x, tmp_path / "model.onnx")
    assert [len(each) for each in filters] == [20, 32, 4] and snr(student, file, x) > 50
    assert file.kernels()["QLinearConv"] == len(filters)


def test_upsampling_gathers_whole_pixels_and_a_concat_only_copies(tmp_path):
    def forward(self, x):
        fine = self.fine(x)
        return self.out(torch.cat([nn.functional.interpolate(self.coarse(fine), scale_factor=(2, 3)), fine], 1))

    model = Net(forward, fine=conv(3, 8, 1), coarse=nn.Conv2d(8, 8, 1, (2, 3)), out=conv(16, 4, 1))
    x = images(8, 24)
    student, file, _ = written(model, x, tmp_path / "model.onnx")
    kernels = file.kernels()
    assert (kernels["Resize"], kernels["Gather"], kernels["Transpose"], kernels["QLinearConcat"]) == (0, 2, 2, 1)
    assert kernels["QLinearAdd"] >= 1 and snr(student, file, x) > 60
