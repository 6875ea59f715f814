"""The arguments of a call that are not tensors: which of them a module reads, and what of them may be stored."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.trees import LITERALS, Place, describe, leaves, map_leaves, map_places, parts_of, tensors_in
from fxquant.graph.unread import Unread, WasRead, blank, can_hide

_MAX_DEPTH = 8  # The search needs an end, since an object may refer to itself.

Field = tuple[Any, ...]
"""The keys that lead to a value, with None for an index into a list."""


class _Part(NamedTuple):
    """An argument, or something inside an argument."""

    place: Place
    field: Field
    value: Any

    def children(self) -> Iterator["_Part"]:
        for index, (key, child) in enumerate((parts_of(self.value) or {}).items()):
            step = None if isinstance(self.value, list) else key
            yield _Part((*self.place, index), (*self.field, step), child)


def unread_places(module: nn.Module, call: Call, function: Any = None) -> list[Place]:
    """The largest parts of `call` that `module`, or a `function` that uses it, does not read."""
    pending = [_Part((0, index), (index,), value) for index, value in enumerate(call.args)]
    pending += [_Part((1, index), (name,), value) for index, (name, value) in enumerate(call.kwargs.items())]
    unread: list[Place] = []
    expected = functools.cache(lambda: call.dry_run(module, function))

    def are_unread(places: list[Place]) -> bool:
        with unless_out_of_memory(), suppress(WasRead):
            result = map_places(Unread, call, places).dry_run(module, function)
            return not difference(expected(), map_leaves(_revealed, result))
        return False

    while pending:
        # A list may hold a record for each sample. One trial serves the same field of all the records.
        places_by_field: dict[Field, list[Place]] = defaultdict(list)
        for place, field, value in pending:
            if can_hide(value) and not tensors_in(value):
                places_by_field[field].append(place)
        for places in places_by_field.values():
            if are_unread(places):
                unread += places
        still_read = [part for part in pending if part.place not in unread and len(part.place) < _MAX_DEPTH]
        pending = [child for part in still_read for child in part.children()]
    return unread


def _revealed(leaf: Any) -> Any:
    return leaf.hidden if isinstance(leaf, Unread) else leaf


def without_unread(module: nn.Module, call: Call) -> Call:
    """A copy of `call` with a blank in each place that `module` does not read."""
    return map_places(blank, call, unread_places(module, call))


def settings_of(call: Call) -> tuple[Any, ...]:
    """A key that is equal for calls that differ only in the sizes and values of their tensors."""
    others = [leaf for leaf in leaves(call) if not isinstance(leaf, (Tensor, *LITERALS))]
    return describe(call), *(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf) for leaf in others)
