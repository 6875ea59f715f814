"""Reads the equation of an `einsum`."""

from collections.abc import Sequence

_SPARE_LETTERS = "αβγδεζηθικλμνξοπρστυφχψω"
"""They label the axes of an ellipsis, since an equation holds only Latin letters."""


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for every axis of each operand, and of the result. `ranks` counts the axes of the operands."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [
        rank - len(term.replace("...", "")) if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)
    ]
    outer = _SPARE_LETTERS[: max(spans)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    labels = [term.replace("...", outer[len(outer) - span :]) for term, span in zip(terms, spans, strict=True)]
    return labels, result.replace("...", outer)
