"""Files that take uint8 frames, and what files record of their inputs and classes."""

import json
import warnings

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fxquant as fq
from fxquant.export.checking import outputs_of
from fxquant.export.deployed import Deployed, deployed
from fxquant.runtimes import catalog

IMAGENET = fq.Preprocessing([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
UNIT = fq.Preprocessing()
CENTRED = fq.Preprocessing(0.5, 0.5)
LABELS = ["nut", 'a "bolt"', "écrou", "washer"]
FRAMES = torch.randint(256, (16, 10, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def network(**stem):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 6, 3, **stem), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 1)]
    return nn.Sequential(*layers).eval()


def student_of(model, preprocess, **options):
    x = preprocess(FRAMES)
    return fq.quantize(model, x[:1], x, preprocess=preprocess, min_snr_db=None, **options)


def error(actual, expected):
    assert actual.isfinite().all()
    return float((actual - expected).detach().norm())


def taking_frames(student):
    return deployed(Deployed(student, FRAMES[:1], None, True), catalog.built_in("onnxruntime")).student


class Skip(nn.Module):
    """It reads its input twice, and by a keyword."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, pixel_values):
        return self.conv(pixel_values).flatten(1) + pixel_values.view(len(pixel_values), -1)


class Branching(Skip):
    def forward(self, x):
        return self.conv(x) if x.abs().sum() > 0 else x


@pytest.mark.parametrize(
    ("preprocess", "stem", "options", "is_folded"),
    [
        (UNIT, {"padding": 1}, {}, True),
        (UNIT, {"padding": 1}, {"target": "litert"}, True),
        (CENTRED, {}, {}, True),
        (CENTRED, {"padding": 1, "padding_mode": "reflect", "groups": 3}, {}, True),
        (CENTRED, {}, {"target": "qnn"}, True),
        (CENTRED, {"padding": 1}, {}, False),
        (IMAGENET, {"padding": 1}, {}, False),
        (IMAGENET, {"padding": 1}, {"target": "tensorrt"}, False),
        (IMAGENET, {}, {"target": "litert", "precision": "w8a16"}, False),
        (UNIT, {}, {"target": "tensorrt"}, False),
        (UNIT, {}, {"overrides": {"0": "float"}}, False),
    ],
)
def test_frames_cost_no_accuracy_and_are_folded_only_where_that_is_exact(preprocess, stem, options, is_folded):
    model, x = network(**stem), preprocess(FRAMES)
    student = student_of(model, preprocess, **options)
    before = student(x)

    framed = taking_frames(student)

    assert any("preprocessing" in name for name in framed.state_dict()) != is_folded
    assert error(framed(FRAMES), model(x)) <= 1.05 * error(before, model(x))
    with fq.quantizers_off(framed):
        torch.testing.assert_close(framed(FRAMES), model(x), rtol=1e-4, atol=1e-4)
    assert torch.equal(student(x), before)


@pytest.mark.parametrize(("model", "name"), [(Skip, "pixel_values"), (Branching, "x")])
def test_any_model_of_one_picture_can_take_frames(model, name):
    x = UNIT(FRAMES)
    student = fq.quantize(model().eval(), {name: x[:1]}, [{name: x}], "w8a8-dynamic", preprocess=UNIT)
    framed = deployed(Deployed(student, {name: x[:1]}, None, True), catalog.built_in("onnxruntime")).student
    torch.testing.assert_close(framed(**{name: FRAMES}), student(**{name: x}), rtol=0, atol=0.02)


@pytest.mark.slow
def test_a_folded_onnx_file_does_no_arithmetic_on_its_pixels(tmp_path):
    fq.export_onnx(student_of(network(padding=1), UNIT), FRAMES[:1], tmp_path / "m.onnx")
    assert not {"Cast", "Mul", "Add"} & {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


@pytest.fixture(scope="module")
def student():
    return student_of(network(padding=1), IMAGENET, labels=LABELS)


@pytest.mark.slow
def test_dynamic_sizes_are_counted_along_the_example(student, tmp_path):
    path = tmp_path / "m.onnx"
    fq.export_onnx(student, IMAGENET(FRAMES[:1]), path, free_dims={"input": {2: "height", 3: "width"}})

    session = onnxruntime.InferenceSession(path)
    frames = FRAMES[:3, :7, :9].contiguous()
    (y,) = session.run(None, {"input": frames.numpy()})
    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
    assert error(torch.tensor(y), student(IMAGENET(frames))) < 0.02
    recorded = session.get_modelmeta().custom_metadata_map
    assert json.loads(recorded["labels"]) == LABELS and json.loads(recorded["preprocessing"])["width"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "torchscript",
        "program",
        pytest.param("litert", marks=pytest.mark.runtime),
        pytest.param("executorch", marks=pytest.mark.runtime),
    ],
)
def test_every_kind_of_file_takes_frames_and_says_so(kind, student, tmp_path):
    runtime = catalog.torch_files().get(kind) or catalog.built_in(kind)
    if not runtime.is_installed:
        pytest.skip(f"{runtime.name} is not installed")
    if kind in ("litert", "executorch"):
        student = student_of(network(padding=1), IMAGENET, labels=LABELS, target=kind)

    path = runtime.export(student, IMAGENET(FRAMES[:1]), tmp_path / f"m{runtime.suffix}")

    (y,) = outputs_of(runtime.load(path), [FRAMES[1:2]])
    x = IMAGENET(FRAMES[1:2])
    assert error(y, student(x)) < error(student(x), network(padding=1)(x))
    numbers = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "in_file": True, "resize": None}
    frame = {"dtype": "uint8", "layout": "NHWC", "colors": "RGB", "height": 10, "width": 12}
    assert fq.read_metadata(path) == {"preprocessing": numbers | frame, "labels": LABELS}
    assert str(tmp_path).encode() not in path.read_bytes()


def test_a_saved_student_keeps_its_preprocessing_and_labels(student, tmp_path):
    path = fq.save(student, tmp_path / "m.safetensors")
    loaded = fq.load(network(padding=1), IMAGENET(FRAMES[:1]), path)
    assert torch.equal(taking_frames(loaded)(FRAMES), taking_frames(student)(FRAMES))
    assert fq.read_metadata(path)["labels"] == LABELS and fq.read_metadata(path)["preprocessing"]["in_file"]


@pytest.mark.parametrize(("made_by", "is_recorded"), [(IMAGENET, True), (CENTRED, False)])
def test_a_models_own_preprocessing_is_recorded_only_if_it_explains_the_data(made_by, is_recorded, tmp_path):
    model, x = network(), made_by(FRAMES)
    model.pretrained_cfg = {"mean": IMAGENET.mean, "std": IMAGENET.std, "label_names": LABELS}

    path = fq.export_onnx(fq.quantize(model, x[:1], x), x[:1], tmp_path / "m.onnx")

    recorded = fq.read_metadata(path)
    assert recorded["labels"] == LABELS and ("preprocessing" in recorded) == is_recorded
    if is_recorded:
        assert {"in_file": False, "dtype": "float32", "layout": "NCHW"}.items() <= recorded["preprocessing"].items()


def test_a_part_forgets_what_no_longer_holds(student, tmp_path):
    part, example = fq.cut(student, IMAGENET(FRAMES[:1]), first="0", last="3")
    assert fq.read_metadata(fq.export_onnx(part, example, tmp_path / "m.onnx")) == {}


@pytest.mark.parametrize(("made_by", "claimed"), [(UNIT, IMAGENET), (IMAGENET, UNIT), (UNIT, CENTRED)])
def test_a_mean_and_std_that_are_not_the_datas_are_warned_of(made_by, claimed):
    student = student_of(network(), made_by)
    with warnings.catch_warnings(action="error"):
        taking_frames(student)
    with pytest.warns(fq.AccuracyWarning, match="Are the mean and std those of your data"):
        taking_frames(fq.passes.Describe(claimed)(student))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (UNIT(FRAMES), {"preprocess": True}, "does not say how its pictures are prepared"),
        (UNIT(FRAMES), {"preprocess": (0.5, 0.5)}, "must be a fxquant.Preprocessing"),
        (UNIT(FRAMES), {"preprocess": fq.Preprocessing([0, 0], 1)}, "have 3 channels"),
        (UNIT(FRAMES)[0], {"preprocess": UNIT}, r"takes only floats \[batch, channels"),
        (FRAMES, {"preprocess": UNIT}, "only the files take uint8 frames"),
        (UNIT(FRAMES), {"labels": ["nut"]}, "1 labels for the model's 320 classes"),
        (UNIT(FRAMES), {"labels": "nut"}, "must be a list of names"),
        (UNIT(FRAMES), {"labels": {1: "nut"}}, "numbers from 0"),
    ],
)
def test_bad_options_are_refused(x, options, message):
    with pytest.raises(fq.Error, match=message):
        fq.quantize(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()), x, [x], **options)


@pytest.mark.parametrize("arguments", [{"std": 0}, {"mean": "a"}, {"mean": float("nan")}, {"colors": "rgb"}])
def test_a_preprocessing_that_cannot_be_is_refused(arguments):
    with pytest.raises(fq.ConfigError):
        fq.Preprocessing(**arguments)
