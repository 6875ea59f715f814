"""Decompositions of the ATen ops that XNNPACK lacks into ops that it has. Every size is a plain number here.

Read `registry.py` first. A decomposition that returns `NotImplemented` leaves its op as it is.
"""

from fxquant.runtimes.executorch.decompositions import formulas, moves, pools  # noqa: F401
from fxquant.runtimes.executorch.decompositions.registry import KEPT_WHOLE, decompositions

__all__ = ["KEPT_WHOLE", "decompositions"]
