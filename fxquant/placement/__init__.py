"""Where a student's quantizers go, and what a graph that has them can tell."""

from fxquant.placement.grids import float_ops, grids_of, quantizers_of
from fxquant.placement.insertion import insert_quantizers, place_again
from fxquant.placement.planning import Placement, Planner

__all__ = ["Placement", "Planner", "float_ops", "grids_of", "insert_quantizers", "place_again", "quantizers_of"]
