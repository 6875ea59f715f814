"""The caller's own classes, functions and objects, found through the model and the extensions. Nothing is imported."""

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType
from typing import Any

import torch
from torch import nn

from fxquant.errors import CheckpointError
from fxquant.formats import Format
from fxquant.graph.trees import parts_of
from fxquant.saving.allowed import find_allowed, name_of


class Brought:
    """`named_by_model` is slow, so it is the last resort. It gives what the model's own graph names."""

    def __init__(self, model: nn.Module, given: Iterable[Any], named_by_model: Callable[[], Iterable[Any]]) -> None:
        self._model, self._given, self._named_by_model = model, list(given), functools.cache(named_by_model)

    @functools.cached_property
    def _from_extensions(self) -> list[Any]:
        """What was given, and what its fields and its code refer to."""
        found: dict[int, Any] = {}
        pending = self._given[::-1]
        while pending:
            if id(item := pending.pop()) not in found:
                found[id(item)] = item
                pending += _referred_to(item)
        return list(found.values())

    def _from_model(self) -> Iterator[Any]:
        classes = dict.fromkeys(type(module) for module in self._model.modules())
        yield from classes
        for home in {cls.__module__ for cls in classes} & sys.modules.keys():
            yield from filter(_is_record, list(vars(sys.modules[home]).values()))

    def find(self, name: str) -> Any:
        """A class or function that has moved to another file is still found."""
        if (found := find_allowed(name)) is not None:
            return found
        for source in (lambda: (*self._from_extensions, *self._from_model()), self._named_by_model):
            names = {name_of(item): item for item in reversed(list(source())) if _is_named(item)}
            alike = [item for other, item in names.items() if _is_same_name(other, name)]
            if name in names or len(alike) == 1:
                return names.get(name, alike[0])
        raise CheckpointError(f"it was made with `{name}`, which the model does not bring; pass it in extensions=")

    def instance(self, name: str, need: str) -> Any:
        """The one object of this class, for a part that a file cannot hold."""
        for source in (self._from_extensions, self._model.modules()):
            found = [item for item in source if is_instance(item, name)]
            if len(found) == 1:
                return found[0]
        raise CheckpointError(f"it needs {need} from the model, or from one `{name}` in extensions=")


def is_instance(item: Any, name: str) -> bool:
    return _is_same_name(name_of(type(item)), name)


def _is_same_name(left: str, right: str) -> bool:
    return left.rpartition(":")[2] == right.rpartition(":")[2]


def _is_named(item: Any) -> bool:
    is_operator = isinstance(item, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return is_operator or inspect.isclass(item) or inspect.isfunction(item) or inspect.isbuiltin(item)


def _is_record(item: Any) -> bool:
    return inspect.isclass(item) and (dataclasses.is_dataclass(item) or hasattr(item, "_fields"))


def _referred_to(item: Any) -> list[Any]:
    """Code vouches for modules, formats and records from anywhere, but only for the functions of its own package."""
    if inspect.isfunction(item):
        cells = (cell.cell_contents for cell in item.__closure__ or () if cell != CellType())
        named = (item.__globals__[name] for name in _names_in(item.__code__) if name in item.__globals__)
        homes = [home for home in item.__globals__.values() if inspect.ismodule(home)]
        dotted = (vars(home)[name] for name in _names_in(item.__code__) for home in homes if name in vars(home))
        seen = (*cells, *named, *dotted, *(item.__defaults__ or ()))
        return [other for other in seen if _is_vouched_for(other, item)]
    if _package(item) in ("torch", "builtins", "fxquant") and _is_named(item):
        return []
    if inspect.isclass(item):
        return [*filter(inspect.isfunction, vars(item).values()), *item.__bases__]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if inspect.ismethod(item):
        return [item.__func__, item.__self__]
    if isinstance(item, nn.Module):
        return [type(item), *item.children()]
    parts = vars(item) if callable(item) and hasattr(item, "__dict__") else parts_of(item)
    return [] if parts is None else [type(item), *parts.values()]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _package(item: Any) -> str:
    return (getattr(item, "__module__", None) or "").partition(".")[0]


def _is_vouched_for(item: Any, by: Callable[..., Any]) -> bool:
    if inspect.isclass(item):
        return issubclass(item, (nn.Module, Format, enum.Enum)) or _is_record(item)
    if inspect.isfunction(item):
        return _package(item) == _package(by) != "fxquant"
    return isinstance(item, (nn.Module, Format, torch._ops.OpOverload, torch._ops.OpOverloadPacket))
