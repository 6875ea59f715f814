"""What the decompositions ask of an op before they take it."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from fxquant.graph.fixed import is_fixed
from fxquant.graph.ops import Op
from fxquant.patterns.core import OpPattern

ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def varying(*kinds: str, where: Callable[[Op], Any] = lambda found: True) -> OpPattern:
    """An op of one of these kinds that a file must compute, in a graph that knows its shapes."""

    def accepts(found: Op) -> bool:
        is_annotated = "bases" in found.node.meta
        return found.kind in kinds and is_annotated and not is_fixed(found) and bool(where(found))

    return OpPattern(accepts, " or ".join(f"`{kind}`" for kind in kinds))


def arguments_of(found: Op, *names: str, **defaults: Any) -> list[Any]:
    """The arguments of a call, in torch's order: first the required `names`, and then those with `defaults`."""
    every = [*names, *defaults]
    given = defaults | dict(zip(every, found.node.args, strict=False)) | dict(found.node.kwargs)
    if found.module is not None:
        given |= {name: getattr(found.module, name) for name in every[1:] if hasattr(found.module, name)}
    if "axis" in given:  # torch also takes NumPy's name.
        given["dim"] = given["axis"]
    return [given.get(name) for name in every]


def shape_of(argument: Any) -> tuple[int, ...] | None:
    """The shape of an argument on the example, or None if it is no tensor."""
    return argument.meta.get("shape") if isinstance(argument, fx.Node) else None


def rank_of(argument: Any) -> int:
    return len(shape_of(argument) or ())


def is_number(argument: Any) -> bool:
    return isinstance(argument, (int, float))
