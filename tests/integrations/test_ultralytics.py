"""Files of YOLO models, in Ultralytics' own predictor and validator."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.describing import output_lines
from fxquant.cli.yolo import Letterbox
from fxquant.graph.info import info_of
from fxquant.graph.trees import tensors_in
from fxquant.internals.patching import patched

pytestmark = pytest.mark.slow

NAMES = {0: "nut", 1: "it's a bolt"}
HEADS = {
    "detect": "[[1], 1, Detect, [nc]]",
    "segment": "[[1], 1, Segment, [nc, 4, 8]]",
    "pose": "[[1], 1, Pose, [nc, kpt_shape]]",
    "classify": "[-1, 1, Classify, [nc]]",
}
HEIGHT, WIDTH = 32, 48
PICTURES = nn.functional.interpolate(
    torch.rand(16, 3, 4, 6, generator=torch.Generator().manual_seed(0)), (HEIGHT, WIDTH), mode="bilinear"
)


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """These settings keep it from contacting anyone. What it changes in the process is undone afterwards."""
    environment, threads = dict(os.environ), torch.get_num_threads()
    folder = str(tmp_path_factory.mktemp("settings"))
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder)
    try:
        with patched(Image, "open", Image.open), patched(torch, "save", torch.save), np.printoptions():
            library = pytest.importorskip("ultralytics")
            library.settings.update(sync=False)
            (library.utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # Even offline, the validator would fetch a font.
            yield library
    finally:
        os.environ.clear()
        os.environ.update(environment)
        torch.set_num_threads(threads)
        torch.set_printoptions(profile="default")


def yolo_for(task, ultralytics, folder):
    """Its BatchNorms have seen the pictures, so that its outputs depend on them."""
    path = folder / "tiny.yaml"
    backbone = "[[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [8, 4, 4, 0]]]"
    path.write_text(f"nc: 2\nkpt_shape: [2, 3]\nbackbone: {backbone}\nhead: [{HEADS[task]}]\n")
    torch.manual_seed(0)
    yolo = ultralytics.YOLO(path, task=task)
    yolo.model.names = NAMES
    for branch in getattr(yolo.model.model[-1], "cv3", ()):
        nn.init.zeros_(branch[-1].bias)  # A new head finds nothing.
    torch.optim.swa_utils.update_bn([PICTURES], yolo.model)
    yolo.model.eval()
    return yolo


@pytest.mark.parametrize(
    ("task", "target"),
    [
        ("segment", "onnxruntime"),
        ("classify", "onnxruntime"),
        pytest.param("segment", "litert", marks=pytest.mark.runtime),
        pytest.param("pose", "litert", marks=pytest.mark.runtime),
    ],
)
def test_the_predictor_gets_the_models_own_numbers_from_the_file(task, target, ultralytics, tmp_path):
    if target == "litert":
        pytest.importorskip("ai_edge_litert")
    yolo = yolo_for(task, ultralytics, tmp_path)
    given = yolo if target == "onnxruntime" else yolo.model
    student = fq.quantize(given, PICTURES[:1], PICTURES, target=target, min_snr_db=None)
    path = fq.export_file(student, PICTURES[:1], tmp_path / ("m.tflite" if target == "litert" else "m.onnx"))

    loaded = ultralytics.YOLO(path)
    (result,) = loaded.predict(np.zeros((20, 70, 3), np.uint8), verbose=False)
    assert loaded.task == task and result.names == NAMES and len(result)
    actual, expected = tensors_in(loaded.predictor.model(PICTURES[:2])), tensors_in(yolo.model(PICTURES[:2])[0])
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape and (got - wanted).norm() < 0.15 * wanted.norm()
    if task == "pose":
        assert result.keypoints.data.shape[1:] == (2, 3)
        assert (actual[0] - expected[0])[:, 8::3].abs().max() < 0.05  # Keypoints' confidences lie beside their pixels.
    widened = [name.split(".", 2)[2] for name, precision, _ in info_of(student).repairs if precision == "w8a16"]
    assert widened == (["dfl.conv"] if target == "litert" else [])
    assert "decoded in 8 bits" not in "".join(output_lines(student))
    assert not yolo.model.model[-1].export and str(tmp_path).encode() not in path.read_bytes()


def test_the_command_takes_a_checkpoint_and_the_validator_takes_its_file(ultralytics, tmp_path, capsys):
    yolo = yolo_for("detect", ultralytics, tmp_path)
    torch.save({"model": yolo.model.half(), "train_args": {"imgsz": 32, "data": str(tmp_path)}}, tmp_path / "best.pt")
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number, frame in enumerate(fq.Preprocessing().to_frames(PICTURES[:8])):
        Image.fromarray(frame.numpy()).save(tmp_path / f"images/{number}.png")
        (tmp_path / f"labels/{number}.txt").write_text("1 0.5 0.5 0.4 0.4")
    (tmp_path / "data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnc: 2\n")
    model, images, file = f"ultralytics:{tmp_path}/best.pt", f"--images={tmp_path}/images", str(tmp_path / "m.onnx")

    assert main(["quantize", model, images, "-o", file, "--min-snr-db", "none"]) == 0
    printed = capsys.readouterr().out
    assert "ultralytics:best.pt:" in printed and "letterbox" in printed and str(tmp_path) not in printed
    assert "4 values of a box, then 2 class scores" in printed
    assert main(["compare", model, file, images]) == 0
    assert main(["inspect", model, "--size", "30"]) == 1 and "stride, 8" in capsys.readouterr().err

    metrics = ultralytics.YOLO(file).val(data=tmp_path / "data.yaml", project=tmp_path, plots=False, workers=0)
    assert metrics.names == NAMES and metrics.nt_per_class.tolist() == [0, 8]


@pytest.mark.parametrize("size", [(100, 37), (20, 31), (48, 32)])
def test_the_letterbox_is_the_predictors(size, ultralytics):
    picture = Image.fromarray(fq.Preprocessing().to_frames(PICTURES)[0].numpy()).resize(size)
    expected = ultralytics.data.augment.LetterBox((HEIGHT, WIDTH))(image=np.asarray(picture))
    actual = fq.Preprocessing().to_frames(Letterbox(HEIGHT, WIDTH)(picture)[None])[0]
    assert (actual.int() - torch.tensor(expected)).abs().max() <= 1
