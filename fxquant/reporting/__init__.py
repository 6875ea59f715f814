"""What was quantized and how well, and what was left in float and why."""

from fxquant.reporting.measure import report
from fxquant.reporting.result import LayerRow, Report

__all__ = ["LayerRow", "Report", "report"]
