"""Which runtime runs a model fastest on this machine.

Read `comparing.py` first. It takes its targets from `candidates.py` and its file names from `folder.py`. `scoring.py`
runs each file on held-out samples, `baselines.py` times the files beside the float model, and `result.py` is the table.
"""

from fxquant.choosing.comparing import compare_targets
from fxquant.choosing.result import TargetComparison, TargetRow

__all__ = ["TargetComparison", "TargetRow", "compare_targets"]
