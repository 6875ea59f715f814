"""Number formats, schemes, and fake quantization onto them.

Read `format.py` first: a `Format` is a grid of values. A `Scheme` lays a format over one tensor, and a `Precision`
pairs the schemes of a layer's weights and input. `float8.py` and `scaled_cast.py` hold the 8-bit floats and
`quant_max`, and the two files of kernels make rounding quick where Numba or Triton is installed. `blocks.py` holds
the scales of block formats, and `floats.py` their elements.
"""

from fxquant.formats.blocks import E8M0, ExponentFormat
from fxquant.formats.codes import PairLimit, Rounded
from fxquant.formats.fake import fake_quantize, round_through
from fxquant.formats.float8 import E4M3FN, E5M2, HIFLOAT8, Float8Format, decode_float8
from fxquant.formats.floats import E2M1, FLOAT16, FLOAT32, NF4, FloatFormat, TableFormat
from fxquant.formats.format import Format, IntFormat
from fxquant.formats.precision import Precision
from fxquant.formats.scaled_cast import quant_max, quant_max_reference
from fxquant.formats.scheme import Scheme

__all__ = [
    "E2M1",
    "E4M3FN",
    "E5M2",
    "E8M0",
    "FLOAT16",
    "FLOAT32",
    "HIFLOAT8",
    "NF4",
    "ExponentFormat",
    "Float8Format",
    "FloatFormat",
    "Format",
    "IntFormat",
    "PairLimit",
    "Precision",
    "Rounded",
    "Scheme",
    "TableFormat",
    "decode_float8",
    "fake_quantize",
    "quant_max",
    "quant_max_reference",
    "round_through",
]
