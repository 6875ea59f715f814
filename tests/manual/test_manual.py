import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import manual_pages
import pytest
from helpers import needs_blocks
from manual_pages import PAGES, ROOT, blocks_of
from shown_outputs import agrees

from fxquant.cli.options import parse

DEVICE_RUNTIMES = {"executorch", "ai_edge_litert", "tflite_micro", "onnxruntime_qnn"}


def with_marks(page):
    marks = []
    if manual_pages.is_slow(page):
        marks.append(pytest.mark.slow)
    if DEVICE_RUNTIMES & set(manual_pages.needs_of(page)):
        marks.append(pytest.mark.runtime)
    if "transformers" in manual_pages.needs_of(page):
        marks.append(needs_blocks)
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if manual_pages.has_examples(page)])
def test_the_examples_of_a_page_print_what_it_shows(page, tmp_path, monkeypatch):
    for package in manual_pages.needs_of(page):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    for output in manual_pages.run(page):
        is_right = agrees(output.printed, output.shown, output.numbers_vary)
        assert is_right, f"The page shows:\n{output.shown}\nThe example printed:\n{output.printed}"


def test_the_command_takes_each_line_that_the_manual_shows():
    scripts = [block["body"].replace("\\\n", " ") for page in PAGES for block in blocks_of(page, "sh")]
    lines = re.findall(r"^(?:fxquant|torchrun .* -m fxquant) (.*)", "".join(scripts), re.MULTILINE)
    assert lines
    for line in lines:
        assert parse(shlex.split(line, comments=True)).command


@pytest.mark.parametrize(
    ("printed", "shown", "numbers_vary", "expected"),
    [
        ("KL  0.01\n", "KL 0.01", False, True),
        ("KL 0.011", "KL 0.01", False, False),
        ("KL 0.015", "KL 0.01", True, True),
        ("KL 0.03", "KL 0.01", True, False),
        ("KL -0.01", "KL 0.01", True, False),
        ("KL nan", "KL 0.01", True, False),
        ("SNR 0.01", "KL 0.01", True, False),
        ("layer2 9 dB", "layer1 9 dB", True, False),
        ("layer1 8 dB", "layer1 9 dB", True, True),
        ("took 90 ms", "took 3 ms", True, True),
        ("first\nsecond\nlast", "first\n...\nlast", False, True),
        ("first\nsecond", "first", False, False),
    ],
)
def test_an_output_must_agree_with_its_page(printed, shown, numbers_vary, expected):
    assert agrees(printed, shown, numbers_vary) == expected


@pytest.mark.slow
def test_the_readme_runs_on_the_built_wheel_outside_the_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "fxquant", source / "fxquant")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(installed)
    assert (installed / "fxquant/py.typed").exists()
    assert "fxquant = fxquant.cli:main" in next(installed.glob("*/entry_points.txt")).read_text()
    code = "\n".join(block["body"] for block in blocks_of(ROOT / "README.md", "python"))
    (installed / "readme.py").write_text(code + "\nprint(fq.__file__)")
    done = subprocess.run([sys.executable, "readme.py"], cwd=installed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert str(installed) in done.stdout and list(installed.glob("*.onnx"))


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#\s]+\.\w+)[)#]", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
