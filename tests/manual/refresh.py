"""Run pages of the manual, and write their real outputs and pictures into it: `refresh.py docs/PAGE.md ...`.

An output with `...` in it is kept for as long as it agrees, since a person shortened it.
"""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

import manual_pages
from shown_outputs import agrees


def refresh(page):
    text = page.read_text()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outputs = list(manual_pages.run(page))
        for link in re.findall(r"!\[[^]]*]\(([^)]+)\)", text):
            if Path(Path(link).name).exists():
                shutil.copy(Path(link).name, page.parent / link)
    for output in reversed(outputs):
        is_shortened = "..." in output.shown and output.shown.strip() != "..."
        if not (is_shortened and agrees(output.printed, output.shown, output.numbers_vary)):
            lines = [line.rstrip() + "\n" for line in output.printed.strip("\n").splitlines()]
            text = text[: output.start] + "".join(lines) + text[output.end :]
    page.write_text(text)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh(Path(name).absolute())
