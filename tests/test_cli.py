import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from fxquant.cli import main
from fxquant.cli.files import kind_of
from fxquant.cli.images import find_images, read_image
from fxquant.cli.models import load_model

MODEL = """
import torch
from torch import nn
from torchvision import transforms

def bare():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(288, 10)]
    return nn.Sequential(*layers)

def plain():
    return bare()[:3]

def build():
    return bare(), transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 20, 24, 3), dtype=np.uint8)
    names = ["a.JPG", "b/c.png", "b/d e/é.jpeg", "f.webp", "g.BMP", "h.gif", "i.tiff", "j.png", "k.jpg", "l.png"]
    for name, mode, values in zip(
        names, ["RGB", "L", "CMYK", "RGB", "RGB", "P", "RGB", "RGBA", "L", "LA"], pixels, strict=False
    ):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).convert(mode).save(path)
    for name in ("notes.txt", "._a.JPG", "Thumbs.db", "broken.jpg"):
        (tmp_path / "images" / name).write_text("no image")
    (tmp_path / "images/b/loop").symlink_to(tmp_path / "images")
    (tmp_path / "my_net.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_quantize_writes_every_kind_of_file_and_compare_reads_them(home, capsys):
    files = ["m.onnx", "m.pt", "m.pt2", "m.safetensors"]
    outputs = [word for name in files for word in ("-o", name)]
    assert (
        main(["quantize", "my_net:build", "--images", "images", *outputs, "--report", "r.json", "--override", "5=w4a8"])
        == 0
    )
    printed = capsys.readouterr()
    assert (
        "quantized on 9 images" in printed.out
        and "not quantized on" in printed.out
        and printed.err.count("skipped") == printed.err.count("broken.jpg") - 1 == 1
    )
    assert [row["precision"] for row in json.loads((home / "r.json").read_text())["layers"]] == ["w8a8", "w4a8"]
    for name in files:
        assert main(["compare", "my_net.py:build", name, "--images", "images"]) == 0
        assert 15 < float(capsys.readouterr().out.splitlines()[0].split()[-1]) < 60


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (["my_net:bare", "--size", "8"], "GroupNorm has no quantized form"),
        (["timm:test_resnet", "--weights", "random", "--size", "32"], "conv1.0, conv1.1, conv1.2"),
        (["torchvision:squeezenet1_1", "--weights", "random", "--size", "32"], "features.0, features.1"),
    ],
)
def test_inspect(model, expected, home, capsys):
    assert main(["inspect", *model]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect my_net:bare", "brings no preprocessing"),
        ("inspect my_net:absent", "has no attribute"),
        ("inspect no_such_model", "Unknown model"),
        ("inspect my_net:build --override conv=float", "matches no conv"),
        ("inspect my_net:build --weights other.pt", "Missing key"),
        ("quantize my_net:build --images absent -o m.onnx", "not a folder"),
        ("quantize my_net:build --images images -o absent/m.onnx", "cannot write"),
        ("quantize my_net:build --images images --weights other.pt -o other.pt", "would be overwritten"),
        ("quantize my_net:build -o m.onnx --images images/b/d~e", "not a folder"),
    ],
)
def test_an_error_is_one_line(words, cause, home, capsys):
    torch.save({"weight": torch.ones(1)}, "other.pt")
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_file_of_another_size_is_compared_at_that_size(home, capsys):
    outputs = ["m.onnx", "m.pt2", "m.safetensors"]
    (home / "images/phone.HEIC").touch()
    words = ["my_net:bare", "--images", "images", *(word for name in outputs for word in ("-o", name))]
    assert main(["quantize", "--size", "6", "11", *words]) == 0
    assert "left out 1 in a format that cannot be read (1 .heic)" in capsys.readouterr().err
    assert [kind_of(home / name).picture_size(home / name) for name in outputs] == [(6, 11)] * 3
    assert main(["compare", "my_net:build", "m.onnx", "--images", "images"]) == 0
    assert 15 < float(capsys.readouterr().out.splitlines()[0].split()[-1]) < 60


@pytest.mark.runtime
@pytest.mark.parametrize(("name", "package"), [("m.pte", "executorch"), ("m.tflite", "ai_edge_litert")])
def test_the_suffix_picks_the_target(name, package, home, capsys):
    pytest.importorskip(package)
    assert main(["quantize", "my_net:plain", "--size", "6x11", "--images", "images", "-o", name]) == 0
    capsys.readouterr()
    assert main(["compare", "my_net:plain", name, "--images", "images"]) == 0
    assert 15 < float(capsys.readouterr().out.splitlines()[0].split()[-1]) < 60


def loaded(name, weights, size=None):
    return load_model(Namespace(model=name, weights=str(weights), size=size, mean=None, std=None))


def test_a_timm_training_checkpoint_brings_its_classes_and_its_preprocessing(home):
    trained = timm.create_model("test_resnet", num_classes=3).eval()
    arguments = Namespace(img_size=48, mean=[0.0] * 3, std=[1.0] * 3)
    state = {f"module.{key}": x for key, x in trained.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state, "args": arguments, "optimizer": {}}, "last.pth.tar")
    for size, shape in {None: (3, 48, 48), (20, 30): (3, 20, 30)}.items():
        model, prepare = loaded("timm:test_resnet", "last.pth.tar", size)
        x = prepare(Image.new("RGB", (60, 60), "white"))
        assert torch.equal(x, torch.ones(shape)) and torch.equal(model(x[None]), trained(x[None]))


def test_torchvisions_models_are_built_as_for_their_weights_and_download_nothing(home, monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("it downloads"))
    trained = torchvision.models.googlenet(num_classes=4, transform_input=True, init_weights=False).eval()
    torch.save(trained.state_dict(), "tuned.pt")
    x = torch.randn(1, 3, 32, 32)
    assert torch.equal(loaded("torchvision:googlenet", "tuned.pt")[0](x), trained(x))
    assert loaded("torchvision:lraspp_mobilenet_v3_large", "random")[0](x)["out"].shape == (1, 21, 32, 32)


def test_a_usage_error_is_one_line_too(home):
    command = [sys.executable, "-m", "fxquant", "quantize", "my_net:build", "--images", "images", "-o", "m.bin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and len(done.stderr.splitlines()) == 1 and ".onnx" in done.stderr


def test_images_are_read_upright_and_at_their_true_brightness(home):
    Image.fromarray(np.full((4, 6), 128 * 257, np.uint16)).save("deep.png")
    assert read_image(home / "deep.png").getpixel((0, 0)) == (128, 128, 128)
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (6, 4)).save("turned.jpg", exif=exif)
    assert read_image(home / "turned.jpg").size == (4, 6)
    assert len({path.parent for path in find_images(home / "images", 11)}) == 3


def test_quantize_says_how_to_feed_its_file_and_how_large_that_is(home, capsys):
    command = ["quantize", "my_net:plain", "--images", "images", "--size", "8", "6", "-o", "m.onnx"]
    assert main([*command, "--mean", "0.5", "0.25", "0", "--std", "1", "1", "2"]) == 0
    printed = capsys.readouterr().out
    assert f"m.onnx ({(home / 'm.onnx').stat().st_size / 1e6:.2f} MB)" in printed and "float32 [3, 8, 6]" in printed
    assert "Crop(height=8, width=6)" in printed and "mean=[0.5, 0.25, 0.0], std=[1.0, 1.0, 2.0]" in printed


@pytest.mark.runtime
def test_a_target_that_does_not_suit_a_file_is_named_before_the_work(home, capsys):
    pytest.importorskip("ai_edge_litert")
    files = ["-o", "m.tflite", "-o", "n.tflite"]
    assert main(["quantize", "my_net:missing", "--images", "images", *files, "--target", "qnn"]) == 1
    printed = capsys.readouterr().err
    assert all(f"`{name}` is meant for --target litert" in printed for name in files[1::2])
