"""What the runtimes share whose tensors are all signed bytes."""

from fxquant.formats import Format, IntFormat, Scheme

INT8_ACTIVATIONS = Scheme(IntFormat(8, signed=True))
INT8_WEIGHTS = Scheme(IntFormat(8, signed=True, narrow=True), "channel", symmetric=True)
LOWEST_CODE, HIGHEST_CODE = -128, 127


def fits_int8(scheme: Scheme) -> bool:
    """Whether an int8 tensor with one scale and one zero point can hold activations of this scheme."""
    return scheme.is_one_grid and scheme.format.is_uniform and scheme.format.bits <= 8


def as_int8_code(code: float, codes: Format) -> int:
    """Unsigned codes move down by 128. Their zero point moves with them, so no value changes."""
    return int(code) if codes.lowest < 0 else int(code) + LOWEST_CODE
