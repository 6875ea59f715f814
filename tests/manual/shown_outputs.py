"""Compares what an example printed with what its page shows."""

import re

_NUMBER = r"(?<![\w.])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"
_TIME = re.compile(r"\s*(?:ms|s|seconds|times|of float's time)\b")
_RULER = r"-{3,}"
_FACTOR = 2  # Integer kernels and sums differ between CPUs, and a small error can then double.
_ROUNDING_NOISE = 1e-3


def agrees(printed, shown, numbers_vary=False):
    """`...` stands for any text, and spacing is free. Where numbers vary, each may be off by a factor of two."""
    pattern, expected = "", []
    for piece in re.finditer(rf"\s*\.\.\.\s*|\s+|{_RULER}|(?P<number>{_NUMBER})|.", shown.strip()):
        text = piece[0]
        if text.strip() == "...":
            pattern += ".*?"
        elif text.isspace():
            pattern += r"\s+"
        elif re.fullmatch(_RULER, text):
            pattern += _RULER
        elif numbers_vary and piece["number"]:
            pattern += f"({_NUMBER})"
            is_time = _TIME.match(piece.string, piece.end())
            expected.append(None if is_time else text)
        else:
            pattern += re.escape(text)
    match = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    return bool(match) and all(map(_is_near, match.groups(), expected))


def _is_near(found, expected):
    if expected is None:
        return True
    found, expected = (float(number.replace(",", "")) for number in (found, expected))
    if abs(found - expected) <= _ROUNDING_NOISE:
        return True
    return expected != 0 and 1 / _FACTOR <= found / expected <= _FACTOR
