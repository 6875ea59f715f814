"""Inputs, outputs and masks that are no floats, in LiteRT."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Net, conv, images
from litert_files import contents, outputs_of, student_of, types_in
from torch import nn

import fxquant as fq
from fxquant.graph.trees import tensors_in
from fxquant.runtimes.catalog import built_in

pytestmark = pytest.mark.runtime


def frames(*shape):
    return torch.randint(256, (16, *shape), dtype=torch.uint8)


def tokens():
    return torch.randint(1, 300, (16, 6)) * (torch.arange(6) < torch.randint(2, 7, (16, 1)))


def masked_mean(self, ids):
    mask = (ids != 0).unsqueeze(-1)
    positions = mask.squeeze(-1).long().cumsum(1) - 1
    y = self.a(self.words(ids) + self.places(positions))
    return [(y * mask).sum(1) / mask.sum(1), y.masked_fill(~mask & (ids[..., None] < 0.5), -1.0), mask.any(1)]


def choices(self, x):
    y = self.a(x)
    return [
        torch.where(y > 0.1, y, -y), y.where(y[:, :1] <= y, 0.5), (y >= 0).float() * y, y[:, [3, 0, -2]],
        y[..., 1:, self.places], y.index_select(2, self.places), F.mish(y), y.sin(), (y * y + 1).sqrt(),
        (y.abs() + 1).log(), y / (y.sigmoid() + 1), 2 / (y.abs() + 1),
    ]  # fmt: skip


def with_places(model):
    model.register_buffer("places", torch.tensor([4, 4, 1]))
    return model


# fmt: off
CASES = {
    "bytes": lambda: (Net(lambda self, x: self.a(x.float() / 127.5 - 1), a=conv()), frames(3, 8, 8)),
    "sound": lambda: (
        Net(lambda self, x: self.a(x[:, None] / 32768), a=nn.Conv1d(1, 4, 5)), (torch.randn(16, 40) * 6000).short()
    ),
    "tokens": lambda: (
        Net(masked_mean, words=nn.Embedding(300, 16), places=nn.Embedding(6, 16), a=nn.Linear(16, 8)), tokens()
    ),
    "choices": lambda: (with_places(Net(choices, a=conv())), images(16)),
}
# fmt: on


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
@pytest.mark.parametrize("name", CASES)
def test_integers_and_masks_need_no_float_op(name, precision, tmp_path):
    model, x = CASES[name]()
    path = fq.export_litert(student_of(model, x, precision), x[:2], tmp_path / "a.tflite", io_dtype=torch.int16)
    assert "FLOAT32" not in types_in(path)
    for want, got in zip(tensors_in(model(x[:2])), outputs_of(path, x[:2]), strict=True):
        assert want.dtype == got.dtype and want.shape == got.shape
        assert (want.float() - got.float()).norm() <= 0.1 * want.float().norm()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_frames_keep_their_layout_and_bytes_are_not_rounded(dtype, tmp_path):
    model, x = Net(lambda self, x: self.a(x.permute(0, 3, 1, 2) / 255), a=conv()), frames(8, 6, 3).to(dtype)
    student = student_of(model, x)
    path = fq.export_litert(student, x[:1], tmp_path / "a.tflite")
    assert "TRANSPOSE" not in contents(path)[1]
    assert list(built_in("litert").input_shapes(path).values()) == [[1, 8, 6, 3]]
    assert torch.allclose(outputs_of(path, x[:1])[0], student(x[:1]), atol=0.02)
    if dtype == torch.uint8:
        seen = []
        student.a.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        student(x)
        assert torch.allclose(seen[0], x.permute(0, 3, 1, 2) / 255, atol=1e-6)


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_class_maps_are_the_students(precision, tmp_path):
    def classes(self, x):
        y = self.a(x)
        return y.argmax(1), y.argmin(-2, keepdim=True), y.flatten(1).argmax(-1).to(torch.uint8)

    student = student_of(Net(classes, a=conv()), x := images(16), precision)
    path = fq.export_litert(student, x[:2], tmp_path / "a.tflite")
    for want, got in zip(student(x[:2]), outputs_of(path, x[:2]), strict=True):
        assert want.dtype == got.dtype and (want == got).float().mean() > 0.98


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_an_embedding_takes_a_byte_for_each_weight(precision, tmp_path):
    model = nn.Sequential(nn.Embedding(300, 64), nn.Linear(64, 4))
    path = fq.export_litert(student_of(model, x := tokens(), precision), x[:1], tmp_path / "a.tflite")
    assert path.stat().st_size < 1.2 * 300 * 64
    with pytest.raises(fq.ExportError, match="out of bounds"):
        outputs_of(path, torch.as_tensor(np.full((1, 6), 300)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: (y * 255).to(torch.uint8), "turn floats into integers"),
        (lambda y: y.argmax(1) % 2, "no `remainder`"),
        (lambda y: y[:, [0, 1], [1, 2]], "only one axis can be indexed"),
    ],
)
def test_integer_ops_that_litert_lacks_are_named(function, message):
    with pytest.raises(fq.ConfigError, match=message):
        student_of(Net(lambda self, x: function(self.a(x)), a=conv()), images(8))
