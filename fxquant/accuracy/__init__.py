"""How good a student is, and which of its roundings are to blame."""

from fxquant.accuracy.measure import measure
from fxquant.accuracy.result import LayerRow, OutputRow, Report

__all__ = ["LayerRow", "OutputRow", "Report", "measure"]
