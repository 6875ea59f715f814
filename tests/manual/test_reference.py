"""The reference pages are made from the code, and must keep up with it."""

import re
import runpy

import pytest
from manual_pages import ROOT

import fxquant as fq

PACKAGES = ("algorithms", "amct", "formats", "nn", "passes", "patterns", "testing")


def names_on_the_api_pages():
    text = "".join(page.read_text() for page in ROOT.glob("docs/reference/api*.md"))
    return re.findall(r"^::: fxquant\.(\S+)", text, re.MULTILINE)


def test_each_public_name_is_on_an_api_page():
    assert set(fq.__all__) <= {name.split(".")[0] for name in names_on_the_api_pages()}


def test_each_public_name_has_a_docstring():
    griffe = pytest.importorskip("griffe")  # It also reads the docstrings of constants, which Python drops.
    package = griffe.load("fxquant", search_paths=[ROOT], resolve_aliases=True)
    names = names_on_the_api_pages() + [f"{name}.{member}" for name in PACKAGES for member in package[name].exports]
    assert [name for name in names if not package[name].has_docstring] == []


def test_the_page_of_the_command_has_its_options():
    tool = runpy.run_path(str(ROOT / "docs/tools/command.py"))
    assert tool["PAGE"].read_text() == tool["refreshed_page"](), "run docs/tools/command.py"
