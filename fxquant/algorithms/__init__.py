"""Tensors in, tensors out: how ranges are chosen and weights are rounded. Nothing here knows of graphs or ranks.

Read `ranges.py` for the range estimators, and `solvers.py` for the weight solvers, which build on `moments.py`,
`scales.py` and `rounding.py`. `learned_rounding.py` has the roundings that gradients train. `metrics.py`, `kinds.py`
and `signals.py` say how an output's error is measured.
"""

from fxquant.algorithms.histogram import Histogram
from fxquant.algorithms.learned_rounding import LayerCodes, Progressive, Rounding, SoftCodes, StraightThrough
from fxquant.algorithms.moments import Moments
from fxquant.algorithms.ranges import Ifmr, MinMax, Mse, Percentile, RangeEstimator
from fxquant.algorithms.scales import fit_scales
from fxquant.algorithms.solvers import Annealing, Arq, Gptq, Nearest, Ridge, Robust, WeightSolver
from fxquant.formats import Rounded

__all__ = [
    "Annealing",
    "Arq",
    "Gptq",
    "Histogram",
    "Ifmr",
    "LayerCodes",
    "MinMax",
    "Moments",
    "Mse",
    "Nearest",
    "Percentile",
    "Progressive",
    "RangeEstimator",
    "Ridge",
    "Robust",
    "Rounded",
    "Rounding",
    "SoftCodes",
    "StraightThrough",
    "WeightSolver",
    "fit_scales",
]
