"""Rules that only LiteRT's tables need."""

import operator
from typing import Any

from fxquant.graph.op_table import Trait, kinds_with
from fxquant.graph.ops import Op
from fxquant.patterns.building import Builder, decomposition
from fxquant.targets.matching import shape_of, varying


def _makes_floats_of_integers(found: Op) -> bool:
    tensors = [found.at(each) for each in found.main_operands if shape_of(each) is not None]
    return found.is_float and not found.node.kwargs and not any(each.is_float for each in tensors)


@decomposition(varying(*kinds_with(Trait.ARITHMETIC), where=_makes_floats_of_integers))
def cast_integers(build: Builder) -> Any:
    """`frames / 255` hides a cast, whose result lies on a grid."""
    found = build.op
    left, right = (
        build.read(each) if shape_of(each) is None else build.read(each).to(found.dtype) for each in found.main_operands
    )
    return getattr(operator, "truediv" if found.kind == "div" else found.kind)(left, right)
