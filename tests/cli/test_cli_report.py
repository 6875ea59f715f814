"""The report that the command prints and saves, and what the command finds out for its files to record."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import models, transforms

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.commands import _with_options
from fxquant.cli.describing import public_name
from fxquant.cli.preparation import preprocessing_of

MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(192, 3))
"""


@pytest.mark.slow
def test_a_report_can_be_passed_on_and_compare_follows_what_the_file_records(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 6, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    (tmp_path / "framed_net.py").write_text(MODEL)
    (tmp_path / "names.txt").write_text("\ufeffnut\r\nbolt\r\nwasher\r\n\r\n")
    model, images, file = f"{tmp_path}/framed_net.py:build", f"--images={tmp_path}", tmp_path / "<m>.onnx"
    words = (
        f"--size 6 8 --mean 0.1 0.2 0.3 --std 1 2 3 --preprocess --labels {tmp_path}/names.txt --output-kind classes"
    )
    reports = [f"--report={tmp_path}/r.{suffix}" for suffix in ("html", "json")]

    assert main(["quantize", model, images, "-o", str(file), "--count", "8", *words.split(), *reports]) == 0

    printed, html, text = capsys.readouterr().out, *((tmp_path / f"r.{each}").read_text() for each in ("html", "json"))
    order = [
        "Verdict: good",
        "framed_net.py:build: ",
        ".onnx is ",
        ".onnx takes ",
        "top-1 agreement",
        "uint8 [6, 8, 3]",
    ]
    for report, parts in ((printed, order), (html, [*order, "gain if widened"])):
        places = [report.index(part) for part in parts]
        assert places == sorted(places)
    assert "Scored on 32 images" in printed and "quantized on 8 images" in printed and "rough" not in printed
    assert printed.startswith("Verdict") and "gain if widened" not in printed and "<m>" not in html
    fields = json.loads(text)
    assert next(iter(fields)) == "verdict" and list(fields)[-1] == "layers"
    assert fields["files"][0]["size_bytes"] == file.stat().st_size and fields["files"][0]["time"]["milliseconds"] > 0
    assert not any(tmp_path.name in each for each in (printed, html, text, file.read_text("latin-1")))
    assert fq.read_metadata(file)["labels"] == ["nut", "bolt", "washer"]

    assert main(["compare", model, str(file), images]) == 0
    assert "verdict: good" in capsys.readouterr().out
    assert main(["choose", model, images, "-o", f"{tmp_path}/files", "--targets", "onnxruntime", *words.split()]) == 0
    printed = capsys.readouterr().out
    assert "[1, 6, 8, 3]" in printed and "the fastest good file" in printed


def test_a_folder_cannot_take_frames(tmp_path, capsys):
    assert main(["quantize", "hf:any", "--preprocess", "-o", f"{tmp_path}/folder/"]) == 1
    assert "--preprocess is not for a folder" in capsys.readouterr().err


def test_names_cannot_steer_a_terminal_or_a_browser():
    name = "<i>\x1b[2J\n"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 4))
    x = torch.randn(16, 4)
    report = replace(fq.report(model, fq.quantize(model, x, x), x, metrics={name: nn.functional.l1_loss}), model=name)
    assert "\x1b" not in str(report) and str(report).count(r"<i>\x1b[2J\n") == 4 and "<i>" not in report.to_html()


def test_a_ruined_student_is_called_so_first():
    model, x = nn.Linear(8, 8), torch.randn(32, 8)
    report = fq.report(model, fq.quantize(model, x / 100, x / 100), x)
    assert report.verdict == "ruined" and str(report).startswith("Verdict: ruined, since `output` is")


def test_a_report_on_few_samples_says_so():
    model, x = nn.Linear(8, 8), torch.randn(32, 8)
    summary = str(fq.report(model, fq.quantize(model, x, x), x[:4])).partition("\n\n")[0]
    assert "figures are rough" in summary and "worst tenth" not in summary


def test_advice_names_the_commands_options():
    advice = "Pass min_snr_db=NUMBER, or try effort='thorough'. min_snr_db=22.5 is out of reach."
    assert (
        _with_options(advice)
        == "Pass --min-snr-db NUMBER, or try --effort thorough. --min-snr-db 22.5 is out of reach."
    )


def caffe(picture):
    return transforms.functional.pil_to_tensor(picture).flip(0) - torch.tensor([104.0, 117, 123])[:, None, None]


def standardized(picture):
    x = transforms.functional.to_tensor(picture)
    return (x - x.mean()) / x.std()


def test_any_function_that_scales_and_shifts_is_recognized():
    found = preprocessing_of(models.ResNet18_Weights.DEFAULT.transforms())
    assert (found.mean, found.std, found.colors) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "RGB")
    assert found.resize == "resize the shorter side to 256 (bilinear), then crop the centre to 224 x 224"
    found = preprocessing_of(caffe)
    assert (found.colors, found.resize) == ("BGR", None) and found.mean[0] == pytest.approx(104 / 255, abs=1e-6)
    assert preprocessing_of(transforms.Compose([transforms.Grayscale(), transforms.ToTensor()])).colors == "gray"


@pytest.mark.parametrize(
    "prepare", [standardized, lambda x: caffe(x).abs().sqrt(), lambda x: caffe(ImageOps.invert(x))]
)
def test_no_other_function_is_taken_for_one(prepare):
    assert preprocessing_of(prepare) is None


def test_a_models_name_loses_its_folders(tmp_path):
    for name in ("hf:org/model", "timm:hf-hub:org/model", "resnet18", "package.module:build"):
        assert public_name(name) == name
    assert public_name(f"hf:{tmp_path}/") == f"hf:{tmp_path.name}" and public_name("/home/me/m.pt2") == "m.pt2"
    assert public_name(f"timm:local-dir:{tmp_path}") == f"timm:local-dir:{tmp_path.name}"
