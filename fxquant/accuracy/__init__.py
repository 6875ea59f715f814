"""How good a student is, which of its roundings are to blame, and how it is repaired.

Read `judge.py` first: it runs a student beside the model, and `tally.py` adds up each output's signal and noise.
`verdict.py` says which figures are good. `repair/` widens the layers that `blame.py` finds to cause the noise.
`measure.py` fills in the `Report` of `result.py`, and `evidence.py` decides what kind each output is of.
"""

from fxquant.accuracy.measure import measure
from fxquant.accuracy.result import DecisionRow, LayerRow, OutputRow, Report

__all__ = ["DecisionRow", "LayerRow", "OutputRow", "Report", "measure"]
