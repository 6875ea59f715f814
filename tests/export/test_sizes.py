"""Batch axes, dynamic shapes and the names in a file."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, Pair, conv, exported, images, quantized, snr
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException
from torch import nn

import fxquant as fq
from fxquant.export.interface import output_names_of


def recurrent(**options):
    return Pair(lambda self, x, y: self.rnn(self.embed(x), y), embed=nn.Linear(4, 4), rnn=nn.GRU(4, 4, 2, **options))


@pytest.mark.parametrize(
    ("model", "shapes", "axes"),
    [
        (recurrent(), [(2, 2, 4), (2, 2, 4)], (1, 1)),
        (recurrent(), [(5, 1, 4), (2, 1, 4)], (1, 1)),
        (recurrent(batch_first=True), [(2, 2, 4), (2, 2, 4)], (0, 1)),
        (recurrent(batch_first=True), [(2, 5, 4), (2, 2, 4)], (0, 1)),
        (nn.TransformerEncoderLayer(4, 2, 4), [(5, 2, 4)], (1,)),
        (Net(lambda _, x: x.cumsum(0)), [(5, 2, 4)], (1,)),
        (Net(lambda _, x: x - x.mean()), [(5, 2, 4)], (0,)),
    ],
)
def test_the_batch_axis_is_found(model, shapes, axes):
    assert fq.capture(model, tuple(map(torch.randn, shapes))).batch_axes == axes


def test_an_axis_that_only_the_data_shows_is_saved_and_free(tmp_path):
    model, example = nn.Sequential(nn.Linear(4, 4)), torch.randn(5, 2, 4)
    student = fq.load(model, example, fq.save(fq.quantize(model, example, [torch.randn(5, 32, 4)]), tmp_path / "s"))
    assert exported(student, example, tmp_path).session.get_inputs()[0].shape == ["rows", "batch", 4]


def test_a_batch_is_never_fixed_in_silence(tmp_path):
    model = Pair(lambda self, x, y: self.head(self.bag(x, y)), bag=nn.EmbeddingBag(9, 4), head=nn.Linear(4, 4))
    example, other = (torch.arange(5), torch.tensor([0, 2])), (torch.arange(9), torch.tensor([0, 0, 3, 4]))
    assert snr(model, exported(fq.capture(model, example), example, tmp_path), other) > 100
    with pytest.warns(UserWarning, match="only the example's sizes"):
        exported(fq.capture(Net(lambda _, x: x.view(2 * 3 * 8 * 8)), images()), images(), tmp_path)


def test_a_cache_may_be_empty_in_the_example(tmp_path):
    model = Pair(lambda self, x, y: torch.cat([y, self.key(x)], 1).softmax(1), key=nn.Linear(4, 4))
    first, later = ((torch.randn(3, 1, 4), torch.randn(3, past, 4)) for past in (0, 5))
    file = exported(fq.capture(model, first), first, tmp_path, free_dims={"y": {1: "past"}})
    assert min(snr(model, file, first), snr(model, file, later)) > 100
    assert file.session.get_outputs()[0].shape == ["batch", "past + 1", 4]


def resizing(x, like):
    return F.interpolate(x, like.shape[2:]) if x.shape != like.shape else x


def padding(x, like):
    rows, columns = like.size(2) - x.size(2), like.size(3) - x.size(3)
    return F.pad(x, (0, columns, 0, rows)) if rows > 0 or columns > 0 else x


def cropping(x, like):
    return F.pad(x, (0, 1, 0, 1)) if like.size(2) % 2 else x


def unet(fit):
    def forward(self, x):
        skips = [self.down(x).relu()]
        skips += [F.max_pool2d(skips[0], 2)]
        y = F.max_pool2d(skips[1], 2)
        for skip in reversed(skips):
            y = self.up(fit(F.interpolate(y, scale_factor=2), skip) + skip)
        return y

    return Net(forward, down=conv(), up=conv(4))


@pytest.mark.parametrize(("fit", "stays_one_graph"), [(resizing, True), (padding, True), (cropping, False)])
def test_a_student_takes_every_size_that_its_data_had(fit, stays_one_graph, tmp_path):
    student = fq.quantize(model := unet(fit), images(), (images(8, size) for size in (8, 8, 9, 10)))
    assert min(snr(model, student, images(3, size)) for size in (8, 11, 14)) > 25
    assert bool(fq.opaque_modules(student)) != stays_one_graph
    if fit is padding:
        file = exported(student, images(), tmp_path, free_dims={"x": {2: "height", 3: "width"}})
        assert snr(model, file, torch.randn(1, 3, 12, 15)) > 25


def test_a_dimension_can_be_a_multiple(tmp_path):
    student = quantized(model := unet(resizing))
    with pytest.raises(fq.ExportError, match=r"FreeDim\('height', multiple_of=4\)"):
        exported(student, images(), tmp_path, free_dims={"x": {2: "height"}})
    with pytest.raises(fq.ConfigError, match="8 in the example, which is no multiple of 3"):
        exported(student, images(), tmp_path, free_dims={"x": {2: fq.FreeDim("height", 3)}})
    file = exported(student, images(), tmp_path, free_dims={"x": {2: fq.FreeDim("height", multiple_of=4)}})
    assert snr(model, file, torch.randn(3, 3, 20, 8)) > 25
    assert file.session.get_outputs()[0].shape == ["batch", 4, "height", 8]
    with pytest.raises((Fail, InvalidArgument, RuntimeException), match="guard_against_unsupported_size"):
        file(torch.randn(1, 3, 9, 8))


def test_the_models_own_check_of_a_size_is_repeated_in_the_file(tmp_path):
    def forward(self, x):
        if x.size(2) < 5:
            raise ValueError("too small")
        return self.conv(x) if x.size(2) > 3 else x

    file = exported(quantized(model := Net(forward, conv=conv())), images(), tmp_path, free_dims={"x": {2: "height"}})
    assert snr(model, file, images()[:, :, :5]) > 25
    with pytest.raises((Fail, InvalidArgument, RuntimeException), match="guard_against_unsupported_size"):
        file(images()[:, :, :3])


def by_key(self, y):
    if self.key != y.shape:
        self.key, self.grid = y.shape, torch.arange(y.size(3)).float()
    return y + self.grid


def by_shape(self, y):
    if self.grids[0].shape[-1:] != y.shape[-1:]:
        self.grids[0] = torch.arange(y.size(3)).float()
    return y + self.grids[0]


@pytest.mark.parametrize("function", [by_key, by_shape])
def test_a_cache_that_the_float_model_has_filled_ties_nothing(function):
    model = nn.Sequential(conv(), Net(function, key=None, grids=[torch.zeros(1)])).eval()
    with torch.inference_mode():
        model(images())
    graph = fq.capture(model, images())
    assert not fq.opaque_modules(graph) and snr(model, graph, images(3, 11)) > 100


def test_outputs_are_named_as_the_model_names_them():
    x, point = torch.ones(1), namedtuple("Point", ["x", "y"])
    assert output_names_of(x, ["x"]) == ["output"] and output_names_of((x, x), []) == ["output_0", "output_1"]
    assert output_names_of([{"boxes": x}, {"boxes": x}], []) == ["boxes_0", "boxes_1"]
    assert output_names_of({"head.0": x, "head.1": [x, x]}, []) == ["head.0", "head.1_0", "head.1_1"]
    assert output_names_of({"at": point(x, x), "x": x}, ["x"]) == ["at.x", "at.y", "x_out"]
