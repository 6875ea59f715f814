"""How good a student is, and which of its roundings are to blame."""

from fxquant.accuracy.measure import measure
from fxquant.accuracy.result import DecisionRow, LayerRow, OutputRow, Report

__all__ = ["DecisionRow", "LayerRow", "OutputRow", "Report", "measure"]
