"""Where a student's quantizers go, and what a graph that has them can tell.

Read `planning.py` first: it turns a target's table into a `Placement` (`plan.py`), and edits nothing. `insertion.py`
carries the placement out. `grids.py` tells which tensors of a graph lie on a grid, and which ops compute in float.
"""

from fxquant.placement.grids import float_ops, grids_of, quantizers_of
from fxquant.placement.insertion import insert_quantizers, place_again
from fxquant.placement.plan import Placement
from fxquant.placement.planning import Planner

__all__ = ["Placement", "Planner", "float_ops", "grids_of", "insert_quantizers", "place_again", "quantizers_of"]
