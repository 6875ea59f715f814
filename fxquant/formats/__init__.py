"""Number formats, and fake quantization onto them."""

from fxquant.formats.fake import fake_quantize, round_through
from fxquant.formats.float8 import E4M3FN, E5M2, HIFLOAT8, Float8Format, decode_float8
from fxquant.formats.format import Format, IntFormat
from fxquant.formats.precision import Precision
from fxquant.formats.scaled_cast import quant_max, quant_max_reference

__all__ = [
    "E4M3FN",
    "E5M2",
    "HIFLOAT8",
    "Float8Format",
    "Format",
    "IntFormat",
    "Precision",
    "decode_float8",
    "fake_quantize",
    "quant_max",
    "quant_max_reference",
    "round_through",
]
