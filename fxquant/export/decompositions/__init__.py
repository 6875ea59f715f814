"""Decompositions of torch's functions that an exporter refuses, gets wrong, or ties to one size.

Read `mode.py` first. It holds the tables, and the mode that applies them. The other files register the decompositions,
by topic. A decomposition takes the function's own arguments, and returns `NotImplemented` to leave a call as it is.
"""

from fxquant.export.decompositions import attention, idle, padding, pools, resizing, scatter, spectra, splits
from fxquant.export.decompositions.mode import ONNX_DECOMPOSITIONS, Decompositions

__all__ = [
    "ONNX_DECOMPOSITIONS",
    "Decompositions",
    "attention",
    "idle",
    "padding",
    "pools",
    "resizing",
    "scatter",
    "spectra",
    "splits",
]
