"""ATen ops that XNNPACK lacks, spelled with those that it has. Every size is a plain number here.

A function that returns `NotImplemented` leaves its op as it is.
"""

from fxquant.runtimes.executorch.decompositions import formulas, moves, pools  # noqa: F401
from fxquant.runtimes.executorch.decompositions.table import KEPT_WHOLE, decompositions

__all__ = ["KEPT_WHOLE", "decompositions"]
