"""Decompositions of the ATen ops that XNNPACK lacks into ops that it has.

Read `registry.py` first. A decomposition that returns `NotImplemented` leaves its op as it is. A size may be dynamic,
so a decomposition calls `require_fixed` on each size that it needs as a number.
"""

from fxquant.runtimes.executorch.decompositions import formulas, moves, pools  # noqa: F401
from fxquant.runtimes.executorch.decompositions.registry import KEPT_WHOLE, decompositions

__all__ = ["KEPT_WHOLE", "decompositions"]
