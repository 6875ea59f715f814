"""Shows a graph to a person: as a picture, or as what changed in it. Nothing here edits a graph.

`difference.py` compares two graphs, from what `contents.py` reads of each. For pictures read `drawing.py` first:
`boxes.py` chooses what is shown, `folding.py` folds repeated blocks, `layout.py` places them, and `svg.py` writes them.
"""

from fxquant.looking.difference import Change, Diff, diff
from fxquant.looking.drawing import Drawing, draw

__all__ = ["Change", "Diff", "Drawing", "diff", "draw"]
