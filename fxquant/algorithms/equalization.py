"""Only `accuracy.blame` still imports this name from here."""

from fxquant.algorithms.solvers import LEFT_BY_DISTILLATION

__all__ = ["LEFT_BY_DISTILLATION"]
