"""The `fxquant` command.

Read `commands.py` first, and then the file of one command: `inspecting.py`, `quantizing.py`, `choosing.py` or
`comparing.py`. `subjects.py` turns the options into a model and its samples, and `files.py` knows each kind of file
by its suffix. The other files read pictures, text and weights as people keep them.
"""

from fxquant.cli.commands import main

__all__ = ["main"]
