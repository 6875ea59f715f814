"""Tells whether the attributes and tensors that a cached result came from are still as they were."""

from collections.abc import Iterable, Sequence, Sized
from operator import getitem, is_
from typing import Any

from torch import Tensor

from fxquant.internals.torch import WriteWatch

Slot = tuple[dict[str, Any], str]
"""A dict of a module's, and a key in that dict."""


class Snapshot:
    """The object in each of `slots`, the values of those that are tensors, and the sizes of `containers`.

    It also covers all that the snapshots in `parts` cover, which must be fresh. What they share is checked once.
    """

    def __init__(self, slots: Iterable[Slot], containers: Iterable[Sized], parts: Sequence["Snapshot"] = ()) -> None:
        all_slots, all_containers = list(slots), list(containers)
        for part in parts:
            all_slots += zip(part._holders, part._names, strict=True)
            all_containers += part._containers
        distinct = {(id(holder), name): (holder, name) for holder, name in all_slots}.values()
        self._holders: list[dict[str, Any]] = [holder for holder, _ in distinct]
        self._names: list[str] = [name for _, name in distinct]
        self._values = [holder[name] for holder, name in distinct]
        self._containers: list[Sized] = list({id(each): each for each in all_containers}.values())
        self._sizes = list(map(len, self._containers))
        tensors = (x for x in self._values if isinstance(x, Tensor))
        self._watch: WriteWatch = WriteWatch(tensors, [part._watch for part in parts])

    @property
    def nbytes(self) -> int:
        """The memory of the copies that it keeps."""
        return self._watch.nbytes

    def is_fresh(self) -> bool:
        """It runs on every call, so its loops are all in C."""
        try:
            is_same = all(map(is_, map(getitem, self._holders, self._names), self._values))
        except KeyError:
            return False
        return is_same and list(map(len, self._containers)) == self._sizes and self._watch.is_unchanged()
