import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import needs_blocks

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


RUNTIMES = {"devices.md": ("executorch", "ai_edge_litert", "tflite_micro", "onnxruntime_qnn")}


def marks_of(page):
    return [pytest.mark.runtime] * (page.name in RUNTIMES) + [needs_blocks] * (page.name == "text.md")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES if page.name != "README.md"],
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    for package in RUNTIMES.get(page.name, ()):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page))
    assert runpy.run_path(str(tmp_path / "page.py")).keys() & {"fq", "amct"}
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL))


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
    (installed / "readme.py").write_text(code_of(ROOT / "README.md") + "\nprint(fq.__file__)")
    done = subprocess.run([sys.executable, "readme.py"], cwd=installed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert str(installed) in done.stdout and list(installed.glob("*.onnx"))


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
