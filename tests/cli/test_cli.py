import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import fxquant as fq
from fxquant.cli import main
from fxquant.cli.files import kind_of
from fxquant.cli.images import ImageReader, find_images, read_batches
from fxquant.cli.models import load_model
from fxquant.cli.pixels import read_image
from fxquant.files import keep, keeping, staged

pytestmark = pytest.mark.slow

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

def from_files():
    import safetensors.torch
    model = bare()
    model.load_state_dict(torch.load("state.pt"))
    safetensors.torch.load_file("state.safetensors"), torch.jit.load("scripted.pt")
    return model, build()[1]

def build():
    return bare(), transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
"""

FLAT_MODEL = """
from torch import nn
from torchvision import transforms

class Flat(nn.PReLU):
    def forward(self, x):
        y = super().forward(x).flatten(1)
        return y, y[:, 1:].argmax(1)

def build():
    return Flat(), transforms.ToTensor()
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
    assert re.search(r"m.onnx takes [\d.]+ ms in ONNX Runtime .* of float's [\d.]+ ms in ONNX Runtime", printed.out)
    assert re.search(r"m.pt takes [\d.]+ ms in TorchScript .* of float's [\d.]+ ms in PyTorch", printed.out)
    for name in files:
        assert main(["compare", "my_net.py:build", name, "--images", "images"]) == 0
        assert 15 < float(capsys.readouterr().out.splitlines()[0].split()[-1]) < 60


def test_choose_writes_a_file_for_each_target_that_takes_the_model(home, capsys):
    words = ["choose", "my_net:build", "--images", "images", "-o", "files", "--targets", "onnxruntime,tensorrt"]
    assert main([*words, "--threads", "2"]) == 0
    printed = capsys.readouterr().out
    assert [path.name for path in (home / "files").iterdir()] == ["onnxruntime.onnx"]
    assert "with 2 threads" in printed and "tensorrt is left out" in printed and "prepared by" in printed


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
        ("quantize my_net:build --images images -o m.onnx -o ./m.onnx", "are one file"),
        ("inspect my_net:build --mean 0 0 0 --std 1 1 1", "need --size"),
        ("inspect my_net:build --weights random", "makes its own weights"),
    ],
)
def test_an_error_is_one_line(words, cause, home, capsys):
    torch.save({"weight": torch.ones(1)}, "other.pt")
    assert main(words.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


class DimImagesFail(torch.nn.Module):
    """Stands for a file that is exact, but for pictures whose first pixel is dark."""

    def forward(self, x):
        y = x.flatten(1)
        return y + 0.3 * (y[:, :1] < 0.5), y[:, 1:].argmax(1)


def test_compare_reads_a_file_as_the_verdict_reads_a_student(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    pixels = np.random.default_rng(0).integers(128, 256, (200, 2, 2, 3), dtype=np.uint8)
    pixels[::12, 0, 0, 0] = 127
    for number, values in enumerate(pixels):
        Image.fromarray(values).save(f"{number:03}.png")
    (tmp_path / "flat_net.py").write_text(FLAT_MODEL)
    torch.jit.save(torch.jit.trace(DimImagesFail(), torch.rand(2, 3, 2, 2)), "m.pt")

    assert main(["compare", "flat_net:build", "m.pt", "--images", "."]) == 0

    whole, tenth, *_ = lines = capsys.readouterr().out.splitlines()
    assert "worst tenth" in tenth and float(tenth.split()[-1]) < float(whole.split()[-1]) - 8
    assert any(line.startswith("answers changed in `output.1`") and line.endswith(" 0.0%") for line in lines)
    assert lines[-1].startswith("verdict: ruined") and "on the worst tenth of 200 samples" in lines[-1]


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
    return load_model(Namespace(model=name, weights=weights and str(weights), size=size, mean=None, std=None))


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


@pytest.mark.parametrize(
    "words",
    [
        "--count 9",
        "--checkpoint run",
        "--report r.json",
        "--images images --length 9",
        "--images images --samples pairs",
        "--text notes.txt --white 255",
        "--images images --images other",
        "--override 0=float --override 0=w4a8",
    ],
)
def test_an_option_that_would_be_dropped_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "my_net:build", "-o", "m.onnx", *words.split()])
    assert words.split()[-2] in capsys.readouterr().err


def test_the_command_starts_without_being_installed(monkeypatch, capsys):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert "not installed" in capsys.readouterr().out


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("read", ["state.pt", "state.safetensors", "scripted.pt", "my_net.py", "images/j.png"])
def test_no_output_replaces_a_file_that_the_run_read(read, link, home, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "my_net", raising=False)
    state = loaded("my_net:build", None)[0].state_dict()
    torch.save(state, "state.pt")
    safetensors.torch.save_file(state, "state.safetensors")
    torch.jit.script(torch.nn.ReLU()).save("scripted.pt")
    before = (home / read).read_bytes()
    link(home / read, "out.pt")
    assert main(["quantize", "my_net:from_files", "--images", "images", "-o", "out.pt"]) == 1
    assert "would be overwritten" in capsys.readouterr().err and (home / read).read_bytes() == before


def test_a_side_file_replaces_no_input_either(tmp_path):
    (weights := tmp_path / "m.onnx.data").write_text("float weights")
    with keeping(), pytest.raises(fq.ExportError, match="would be overwritten"), staged(tmp_path / "m.onnx") as draft:
        keep(weights)
        for name in ("m.onnx", "m.onnx.data"):
            draft.with_name(name).write_text("new")
    assert list(tmp_path.iterdir()) == [weights] and weights.read_text() == "float weights"


RAMP = np.linspace(0, 1, 48 * 64).reshape(48, 64)


def greys(paths, white=None):
    """Each picture that is not left out, from 0 to 1."""
    read = ImageReader(paths, lambda image: torch.tensor(np.asarray(image)[..., 0] / 255), white)
    return torch.cat(list(read_batches(paths, read)))


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        (".tif", np.float32, 1),
        (".tif", np.float32, 255),
        (".tif", np.int32, 16_383),
        (".png", np.uint16, 4095),
        (".png", np.uint16, 65_535),
    ],
)
def test_deep_pictures_share_one_scale(suffix, dtype, white, tmp_path):
    paths = [tmp_path / f"{name}{suffix}" for name in ("bright", "dim")]
    for path, gain in zip(paths, (1, 0.2), strict=True):
        Image.fromarray((RAMP * gain * white).astype(dtype)).save(path)
    assert torch.allclose(greys(paths), torch.tensor(np.stack([RAMP, 0.2 * RAMP])), atol=0.01)
    assert torch.allclose(greys(paths, 2 * white)[0], torch.tensor(RAMP / 2), atol=0.01)


def test_a_picture_that_would_be_misread_is_named_and_left_out(tmp_path, capsys):
    Image.fromarray((RAMP * 65_535).astype(np.uint16)).save(tmp_path / "good.png")
    Image.fromarray((RAMP * 4000).astype(np.uint16)).save(tmp_path / "other_scale.png")
    Image.fromarray((RAMP - 0.5).astype(np.float32)).save(tmp_path / "signed.tif")
    for suffix in ("png", "jpg", "webp"):
        Image.effect_noise((64, 48), 60).save(path := tmp_path / f"whole.{suffix}")
        start = (content := path.read_bytes())[: len(content) // 2]
        (tmp_path / f"short.{suffix}").write_bytes(start)
        path.unlink()
        if suffix != "webp":  # which has no way to tell
            (tmp_path / f"zeros.{suffix}").write_bytes(start.ljust(len(content), b"\0"))
    paths = sorted(tmp_path.iterdir())
    assert len(greys(paths)) == 1
    printed = capsys.readouterr().err
    assert [path.name for path in paths if path.name not in printed] == ["good.png"]


def test_colours_that_fill_only_12_of_16_bits_are_not_read_as_black(tmp_path, capsys):
    path, tifffile = tmp_path / "scan.tif", pytest.importorskip("tifffile")
    tifffile.imwrite(path, np.dstack([RAMP * 65_535] * 3).astype(np.uint16), photometric="rgb")
    assert torch.allclose(greys([path])[0], torch.tensor(RAMP), atol=0.01)
    tifffile.imwrite(path, np.dstack([RAMP * 4095] * 3).astype(np.uint16), photometric="rgb")
    with pytest.raises(fq.DataError):
        greys([path])
    assert "scan.tif" in capsys.readouterr().err


@pytest.mark.parametrize(("ink", "expected"), [(0, 1 - RAMP), (255, RAMP)])
def test_a_drawing_in_the_alpha_channel_shows(ink, expected, tmp_path):
    pixels = np.dstack([np.full_like(RAMP, ink)] * 3 + [RAMP * 255]).astype(np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "drawing.png")
    assert torch.allclose(greys([path])[0], torch.tensor(expected), atol=0.01)
