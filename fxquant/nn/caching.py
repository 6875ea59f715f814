"""Keeps what a module computes from its own tensors, such as rounded weights, for as long as none of them changes.

Rounding a layer's weights takes longer than running the layer on one sample. The cache needs no help to stay right:
each call checks every attribute and tensor that the result came from.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxquant.graph.layers import WEIGHTED
from fxquant.graph.nodes import FrozenBatchNorm, Leaf
from fxquant.graph.shortcuts import Shortcut
from fxquant.graph.snapshot import Slot, Snapshot
from fxquant.graph.state import CACHE, own_attributes
from fxquant.internals.torch import member_dicts, runs_eagerly

MOST_CACHED_BYTES = 1 << 30
"""The bound on all the caches of a process. It holds the rounded weights of 250 million parameters."""

_ONLY_READ = (*WEIGHTED, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, FrozenBatchNorm)
"""A layer reads the tensors of these modules and never calls them, so a subclass of the user's is no risk."""
_READ_NAMES = ("weight", "bias", "running_mean", "running_var", "eps")

_Result = TypeVar("_Result")


class _Entry:
    """A result, and the state of the modules that it came from."""

    def __init__(self, result: Any, modules: list[nn.Module]) -> None:
        self.result = result
        slots = [slot for module in modules for slot in _slots_in(module)]
        may_grow = [holder for module in modules if _is_ours(module) for holder in _holders_in(module)]
        self.snapshot = Snapshot(slots, may_grow)
        BUDGET.charge(self, self.snapshot.nbytes + _bytes_of(result))


def _holders_in(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module), *member_dicts(module)


def _slots_in(module: nn.Module) -> list[Slot]:
    """Each dict and key under which the module holds something that a result may depend on."""
    if not _is_ours(module):
        return [(holder, name) for holder in _holders_in(module) for name in _READ_NAMES if name in holder]
    attributes = [(vars(module), name) for name in own_attributes(module)]
    return attributes + [(holder, name) for holder in member_dicts(module) for name in holder]


def _is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith(f"{__package__}.")


def _bytes_of(result: Any) -> int:
    return sum(x.nbytes for x in result) if isinstance(result, tuple) else 0


class _Budget:
    """Counts the bytes of the entries that are alive."""

    def __init__(self) -> None:
        self.spent = 0
        self._lock = threading.RLock()  # The collector may free an entry while this thread is adding another.

    def has_room_for(self, nbytes: int) -> bool:
        return not nbytes or self.spent + nbytes <= MOST_CACHED_BYTES

    def charge(self, entry: _Entry, nbytes: int) -> None:
        if nbytes:
            self._add(nbytes)
            weakref.finalize(entry, self._add, -nbytes)

    def _add(self, nbytes: int) -> None:
        with self._lock:
            self.spent += nbytes


BUDGET = _Budget()


def may_cache(x: Tensor) -> bool:
    """Whether a call on `x` may use cached tensors, which have no gradient and which no tracer may record.

    On a GPU it may not, since the replay of a CUDA graph writes to weights and leaves no sign of that.
    """
    return runs_eagerly(x) and x.is_cpu and not torch.is_grad_enabled()


def _with_parts(module: nn.Module) -> list[nn.Module]:
    """The module, and the descendants that its result may depend on."""
    if isinstance(module, _ONLY_READ):  # A norm may hold the activation after it, which the graph calls by itself.
        return [module]
    return [module, *chain.from_iterable(map(_with_parts, module.children()))]


def _is_predictable(module: nn.Module) -> bool:
    """Whether the module runs none of the user's code, such as a parametrization, and holds only plain CPU tensors."""
    if not _is_ours(module):
        has_property = any(hasattr(type(module), name) for name in _READ_NAMES)
        if has_property or not isinstance(module, _ONLY_READ):
            return False
    values = [holder[name] for holder, name in _slots_in(module)]
    has_patched_method = any(callable(x) and not isinstance(x, nn.Module) for x in values)
    return not has_patched_method and all(_is_plain(x) for x in values if isinstance(x, Tensor))


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided


class _Cache:
    """A module's entries. It names the module's `vars`, because a shallow copy of the module must not use them."""

    def __init__(self, owner: dict[str, Any]) -> None:
        self.owner = owner
        self.entries: dict[Hashable, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A class of torch's making, as for a parametrization, may copy `vars` past `__getstate__`."""
        return _Cache, ({},)


class Caching(Leaf):
    """A module with a cache, which copies, pickles and saved students leave out."""

    def cached(self, compute: Callable[..., _Result], *others: nn.Module | None) -> _Result:
        """`compute(*others)`, which may depend on this module and on `others`. Ask `may_cache` first."""
        cache = self._cache()
        entry = cache.entries.get(others)
        if entry is not None and entry.snapshot.is_fresh():
            return entry.result

        del entry  # Stale entries go first, so that their memory serves the new result.
        cache.entries = {key: each for key, each in list(cache.entries.items()) if each.snapshot.is_fresh()}
        with torch.autocast("cpu", enabled=False):  # Later calls may not be under the same autocast.
            result = compute(*others)
        modules = [module for root in (self, *others) if root is not None for module in _with_parts(root)]
        if BUDGET.has_room_for(_bytes_of(result)) and all(map(_is_predictable, modules)):
            for module in modules:
                if isinstance(module, Caching):  # An attribute that it gained later would count as a change.
                    module._cache()
            cache.entries[others] = _Entry(result, modules)
        return result

    def _shortcut(
        self, bind: Callable[[Any], Callable[[Tensor], Tensor]], *others: nn.Module | None
    ) -> Shortcut | None:
        """The function that `bind` makes of the cached result for `others`. None if there is no fresh result."""
        entry = self._cache().entries.get(others)
        if entry is None or not entry.snapshot.is_fresh():
            return None
        return Shortcut(bind(entry.result), entry.snapshot)

    def _cache(self) -> _Cache:
        attributes = vars(self)
        cache = attributes.get(CACHE)
        if cache is None or cache.owner is not attributes:
            cache = attributes[CACHE] = _Cache(attributes)
        return cache

    def clear_cache(self) -> None:
        if CACHE in vars(self):
            self._cache().entries.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != CACHE}

    def train(self, mode: bool = True) -> Any:
        if mode:  # Training needs the memory, and makes the cache stale at its first step.
            self.clear_cache()
        return super().train(mode)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.clear_cache()  # An entry would keep the tensors alive that `to` is about to replace.
        return super()._apply(function, recurse)
