"""Undoes work that did not make the student better."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from fxquant.running.cache import Cache


class Snapshot:
    """The tensors of some modules, to go back to."""

    def __init__(self, modules: Iterable[nn.Module], cache: Cache) -> None:
        self._cache = cache
        self._tensors = list(dict.fromkeys(x for module in modules for x in (*module.parameters(), *module.buffers())))
        self._values = [cache.put(x.detach()) for x in self._tensors]

    def finish(self, keep: bool) -> None:
        """Keep what the modules hold now, or go back."""
        for tensor, value in zip(self._tensors, self._values, strict=True):
            if not keep:
                tensor.copy_(self._cache.get(value))
            self._cache.release(value)


class Attempts:
    """Pieces of work on one student, each of which is undone if it raises `error`.

    The error is measured once between two attempts, so nothing else may change the student between them.
    """

    def __init__(self, error: Callable[[], float], cache: Cache) -> None:
        self._error, self._cache = error, cache
        self._present_error: float | None = None

    @contextmanager
    def undone_if_worse(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        start = Snapshot(modules, self._cache)
        before = self._error() if self._present_error is None else self._present_error
        yield
        after = self._error()
        start.finish(keep=after <= before)
        self._present_error = after if after <= before else before
