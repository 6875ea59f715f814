"""Opens a file of format 1, which holds tensors and a list of passes. The graph is built by running those again.

Read `loading.py` first. `steps.py` builds the passes that a file names, `planner.py` places the quantizers as format 1
did, and `names.py` pairs the file's tensors with the new graph's. Where a pass comes to decide otherwise, its old
decision moves here.
"""

from fxquant.saving.format1.loading import read, rebuild

__all__ = ["read", "rebuild"]
