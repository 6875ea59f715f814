"""The arguments of a call that are not tensors: which of them a module reads, and what of them may be stored."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import Call
from fxquant.graph.trees import (
    LITERALS,
    Place,
    describe,
    difference,
    leaves,
    map_leaves,
    map_places,
    parts_of,
    tensors_in,
)
from fxquant.graph.unread import Unread, WasRead, blank, can_hide

_DEEPEST = 8  # an object may refer to itself

Field = tuple[Any, ...]
"""The keys that lead to a value, with None for an index into a list."""


def unread_places(module: nn.Module, call: Call, function: Any = None) -> list[Place]:
    """The largest parts of `call` that `module`, or a `function` that uses it, does not read."""
    pending: list[tuple[Place, Field, Any]] = [((0, index), (index,), value) for index, value in enumerate(call.args)]
    pending += [((1, index), (name,), value) for index, (name, value) in enumerate(call.kwargs.items())]
    unread: list[Place] = []
    expected: list[Any] = []

    def are_unread(places: list[Place]) -> bool:
        with unless_out_of_memory(), suppress(WasRead):
            result = map_places(Unread, call, places).dry_run(module, function)
            if not expected:
                expected.append(call.dry_run(module, function))
            return not difference(expected[0], map_leaves(_revealed, result))
        return False

    while pending:
        # A list may hold a record for each sample. One trial serves the same field of them all.
        fields: dict[Field, list[Place]] = defaultdict(list)
        for place, field, value in pending:
            if can_hide(value) and not tensors_in(value):
                fields[field].append(place)
        unread += [place for places in fields.values() if are_unread(places) for place in places]
        pending = [
            ((*place, index), (*field, None if isinstance(value, list) else key), part)
            for place, field, value in pending
            if place not in unread and len(place) < _DEEPEST
            for index, (key, part) in enumerate((parts_of(value) or {}).items())
        ]
    return unread


def _revealed(leaf: Any) -> Any:
    return leaf.hidden if isinstance(leaf, Unread) else leaf


def without_unread(module: nn.Module, call: Call) -> Call:
    """With blanks where the module takes any value."""
    return map_places(blank, call, unread_places(module, call))


def settings_of(call: Call) -> tuple[Any, ...]:
    """Equal for calls that differ only in the sizes and values of their tensors."""
    others = [leaf for leaf in leaves(call) if not isinstance(leaf, (Tensor, *LITERALS))]
    return describe(call), *(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf) for leaf in others)
