"""Other spellings of torch's functions, for those that an exporter refuses, gets wrong, or ties to one size.

A form takes the function's own arguments. It returns `NotImplemented` for a call that is better left as it is.
"""

from fxquant.export.decompositions import attention, padding, resizing, scatter, sizes, spectra
from fxquant.export.decompositions.mode import ONNX_FORMS, Forms

__all__ = ["ONNX_FORMS", "Forms", "attention", "padding", "resizing", "scatter", "sizes", "spectra"]
