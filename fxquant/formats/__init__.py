"""Number formats, and fake quantization onto them."""

from fxquant.formats.integer import IntFormat, fake_quantize, round_through
from fxquant.formats.precision import Precision

__all__ = ["IntFormat", "Precision", "fake_quantize", "round_through"]
