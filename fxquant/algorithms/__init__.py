"""Tensors in, tensors out: how ranges are chosen and weights are rounded. Nothing here knows of graphs or ranks."""

from fxquant.algorithms.histogram import Histogram
from fxquant.algorithms.moments import Moments
from fxquant.algorithms.ranges import Ifmr, MinMax, Mse, Percentile, RangeEstimator
from fxquant.algorithms.scales import fit_scales
from fxquant.algorithms.solvers import Annealing, Arq, Gptq, Nearest, Ridge, WeightSolver
from fxquant.formats import Rounded

__all__ = [
    "Annealing",
    "Arq",
    "Gptq",
    "Histogram",
    "Ifmr",
    "MinMax",
    "Moments",
    "Mse",
    "Nearest",
    "Percentile",
    "RangeEstimator",
    "Ridge",
    "Rounded",
    "WeightSolver",
    "fit_scales",
]
