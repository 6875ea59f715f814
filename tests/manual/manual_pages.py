"""Reads a page of the manual and runs its examples. docs/contributing.md lists the kinds of block."""

import contextlib
import io
import os
import re
import subprocess
import sys
import types
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^(?P<fails><!-- fails -->\n+)?```(?P<info>[^\n]+)\n(?P<body>.*?)^```$", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^\$ (?P<line>(?:[^\n]*\\\n)*[^\n]*)\n(?P<shown>(?:(?!\$ )[^\n]*\n)*)", re.MULTILINE)


@dataclass
class Output:
    """What an example printed, beside what the page shows between two offsets of its text."""

    printed: str
    shown: str
    start: int
    end: int
    numbers_vary: bool


def blocks_of(page, language):
    return [block for block in _FENCE.finditer(page.read_text()) if _language(block) == language]


def has_examples(page):
    return bool(blocks_of(page, "python") or blocks_of(page, "console"))


def is_slow(page):
    return "<!-- slow -->" in page.read_text()


def needs_of(page):
    """The modules without which the page's examples cannot run."""
    return " ".join(re.findall(r"<!-- needs: (.*?) -->", page.read_text())).split()


def run(page):
    """Run the page's examples in order, in the current folder, and yield each output that the page shows."""
    script = Path("example.py").absolute()
    script.write_text("")
    module = sys.modules["example"] = types.ModuleType("example")
    torch.manual_seed(0)
    printed = None
    for block in _FENCE.finditer(page.read_text()):
        file_name = re.search(r'title="([\w/-]+\.\w+)"', block["info"])
        if file_name:
            Path(file_name[1]).write_text(block["body"])
        elif _language(block) == "python":
            printed = _run_python(block["body"], script, module)
            continue
        elif _language(block) == "console":
            yield from _run_commands(block)
        elif _language(block) == "text":
            assert printed is not None, f"This output follows no Python example:\n{block['body']}"
            yield Output(printed, block["body"], *block.span("body"), _numbers_vary(block))
        printed = None


def _language(block):
    return block["info"].split()[0]


def _numbers_vary(block):
    return "numbers vary" in block["info"]


def _run_python(code, script, module):
    # Hypothesis and fxquant's messages read source lines, so each block also goes to the end of one real file.
    earlier = script.read_text()
    script.write_text(earlier + code)
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.ExitStack() as stack:
        sys.path.insert(0, str(script.parent))
        stack.callback(sys.path.remove, str(script.parent))
        exec(compile("\n" * earlier.count("\n") + code, script, "exec"), vars(module))
    return printed.getvalue()


def _run_commands(block):
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    for command in _COMMAND.finditer(block["body"]):
        done = subprocess.run(command["line"], shell=True, env=environment, capture_output=True, text=True)
        assert bool(done.returncode) == bool(block["fails"]), f"$ {command['line']}\n{done.stdout}{done.stderr}"
        # Progress goes to stderr, and so does the reason for a failure.
        printed = done.stdout + (done.stderr if done.returncode else "")
        start, end = (block.start("body") + offset for offset in command.span("shown"))
        if command["shown"]:
            yield Output(printed, command["shown"], start, end, _numbers_vary(block))
