import runpy

from manual_pages import ROOT


def test_the_page_of_ops_shows_the_targets_as_they_are():
    tool = runpy.run_path(str(ROOT / "docs/tools/ops.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["fresh_page"](), "Run: python docs/tools/ops.py"
