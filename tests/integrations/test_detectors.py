"""Detectors export whole, and in parts."""

import functools

import pytest
import torch
from helpers import Net, conv, exported, images, norm, quantized, snr, unit
from planted_errors import spoil, two_percent_louder
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

import fxquant as fq
from fxquant.export import intermediates

SIZES = {"min_size": 58, "max_size": 128, "image_mean": [0.5] * 3, "image_std": [0.3] * 3}


def backbone():
    (result := nn.Sequential(unit(3, 8, stride=2), unit(8, 8, stride=4))).out_channels = 8
    return result


def retinanet():
    anchors = AnchorGenerator(((16,),), ((1.0, 2.0),))
    model = detection.RetinaNet(backbone(), 2, anchor_generator=anchors, score_thresh=0.5, **SIZES)
    for layer in (module for module in model.head.modules() if isinstance(module, nn.Conv2d)):
        nn.init.kaiming_normal_(layer.weight), nn.init.zeros_(layer.bias)
    return model


def faster_rcnn():
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((16,),), ((1.0, 2.0),)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2),
        "box_head": TwoMLPHead(32, 16),
        "box_predictor": FastRCNNPredictor(16, 3),
    }
    model = detection.FasterRCNN(backbone(), rpn_score_thresh=0.5, **parts, **SIZES)
    for layer in (module for module in model.rpn.modules() if isinstance(module, nn.Conv2d)):
        nn.init.kaiming_normal_(layer.weight)
    return model


def pictures(count=1, height=58, width=64):
    return (list(torch.rand(count, 3, height, width)),)


@functools.cache
def student_of(build):
    torch.manual_seed(0)
    return (model := build().eval()), fq.quantize(model, pictures(), [pictures(4), pictures(4)], min_snr_db=None)


@pytest.mark.parametrize("build", [retinanet, faster_rcnn])
def test_a_detector_gives_the_students_detections(build, tmp_path):
    _, student = student_of(build)
    file = exported(student, pictures(), tmp_path, free_dims={"images_0": {1: "height", 2: "width"}})
    inputs = pictures(1, 50, 53)  # torchvision's own traced resizing gives another size here
    (wanted,), found = student(*inputs), file(*inputs)
    found = dict(zip((output.name for output in file.session.get_outputs()), found, strict=True))
    assert found.keys() == wanted.keys() and len(wanted["boxes"]) > 10
    apart = torch.cdist(wanted["boxes"], found["boxes"]).amin(1)
    assert (apart < 0.2).float().mean() > 0.8
    assert b"fxquant_tap" not in (tmp_path / "model.onnx").read_bytes()


def test_a_fault_shows_even_where_nothing_is_detected(tmp_path, monkeypatch):
    _, student = student_of(retinanet)
    monkeypatch.setattr(student, "score_thresh", 1.0)
    assert [len(y) for y in exported(student, pictures(), tmp_path)(*pictures())] == [0, 0, 0]
    spoil(monkeypatch, "head.regression_head.bbox_reg", lambda layer: [two_percent_louder(layer) for _ in range(9)])
    with pytest.raises(fq.ExportError, match="differs from the student"):
        exported(student, pictures(), tmp_path)


def test_detections_match_in_any_order_but_not_with_one_missing():
    own = {"boxes": 99 * torch.rand(9, 4), "labels": torch.arange(9), "scores": torch.rand(9)}
    swapped, repeated = (
        {key: x[order] for key, x in own.items()} for order in ([1, 0, *range(2, 9)], [1, *range(1, 9)])
    )
    torch.testing.assert_close(intermediates._in_order_of(own, swapped), swapped)
    assert intermediates._in_order_of(own, repeated) is own


def test_a_detector_whose_head_has_a_loss_is_scripted(tmp_path):
    _, student = student_of(retinanet)
    (_, (found,)) = torch.jit.load(fq.export_torchscript(student, pictures(), tmp_path / "model.pt"))(
        *(x := pictures())
    )
    torch.testing.assert_close(found["scores"][:3], student(*x)[0]["scores"][:3], atol=0.02, rtol=0)


def test_the_part_before_the_post_processing_is_one_graph(tmp_path):
    model, student = student_of(retinanet)
    part, example = fq.cut(student, pictures(), first="backbone", last="head")
    file, x = exported(part, example, tmp_path), torch.rand(3, 3, 64, 64) * 2 - 1
    assert not fq.opaque_modules(part) and snr(Net(lambda _, x: model.head([model.backbone(x)])), file, x) > 20
    assert [output.name for output in file.session.get_outputs()] == ["head.cls_logits", "head.bbox_regression"]


def two_heads():
    def forward(self, x):
        y = self.body(x)
        return self.boxes(y).exp_(), self.scores(y).sigmoid()

    model = Net(forward, body=unit(3, 8), boxes=conv(8), scores=nn.Sequential(conv(8), norm(4)))
    model.boxes.weight.data *= torch.logspace(-3, 0, 4)[:, None, None, None]
    model.boxes.bias.data.zero_()
    model.body[1].weight.data *= torch.logspace(-2, 0, 8)
    return model


def test_a_part_gives_the_models_values_although_the_student_scales_them():
    model, x = two_heads(), images(8)
    wanted = {"boxes": model.boxes(model.body(x)), "scores": model.scores(model.body(x))}
    student = quantized(model)
    assert student.boxes.output_factors.min() < 0.5
    for whole in (model, student):
        with fq.quantizers_off(part := fq.cut(whole, x, last=["boxes", "sc*"]).graph):
            torch.testing.assert_close(part(x), wanted)
    part, example = fq.cut(model, x, first="scores", last="scores")
    assert snr(part, fq.quantize(part, example, [example]), example) > 25


def test_a_norm_that_the_model_calls_as_a_function_counts_where_it_is_called(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Sequential(conv(3)), norm(4, FrozenBatchNorm2d)), nn.Tanh()).eval()
    student, x = quantized(model), images()
    for whole in (student, fq.load(model, x, fq.save(student, tmp_path / "student"))):
        assert snr(model[0], Net(lambda _, x, whole=whole: fq.cut(whole, x, last="0").graph(x)["0"]), x) > 25
        with pytest.raises(fq.ConfigError, match="fused with what follows"):
            fq.cut(whole, x, last="0.0")


def test_an_activation_that_modules_share_counts_where_it_is_called():
    act = nn.SiLU()
    model = nn.Sequential(*(nn.Sequential(conv(inputs), act, conv(4)) for inputs in (3, 4)), nn.Tanh()).eval()
    for whole in (model, quantized(model)):
        assert snr(model[:2], Net(lambda _, x, whole=whole: fq.cut(whole, x, last="1").graph(x)["1"]), images()) > 25


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"last": "box"}, "no module 'box'.*'boxes'"),
        ({"last": "body"}, "Cut the float model there"),
        ({"last": "scores.0"}, "fused with what follows"),
    ],
)
def test_a_cut_that_cannot_be_made_says_why(names, cause):
    with pytest.raises(fq.Error, match=cause):
        fq.cut(quantized(two_heads()), images(), **names)


def test_equal_scores_are_moved_apart_even_behind_a_softmax():
    scores = intermediates._without_ties(torch.zeros(1, 200, 3, dtype=torch.float64)).softmax(2)[0, :, 1]
    assert scores.sort().values.diff().median() > 1e-6
