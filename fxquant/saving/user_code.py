"""The caller's own classes, functions and objects, found through the model and the extensions. Nothing is imported."""

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from fxquant.errors import CheckpointError
from fxquant.formats import Format
from fxquant.graph.trees import parts_of
from fxquant.internals.torch import is_operator
from fxquant.saving.allowed import find_allowed, name_of


class UserCode:
    """Finds what a file names in the user's code: in `model`, or in the extensions that were `given`.

    `named_by_model` gives what the model's own graph names. It must capture the model, so it is the last resort.
    """

    def __init__(self, model: nn.Module, given: Iterable[Any], named_by_model: Callable[[], Iterable[Any]]) -> None:
        self._model = model
        self._given = list(given)
        self._named_by_model = functools.cache(named_by_model)

    @functools.cached_property
    def _from_extensions(self) -> list[Any]:
        """What was given, and what its fields and its code refer to."""
        found: dict[int, Any] = {}
        pending = self._given[::-1]
        while pending:
            item = pending.pop()
            if id(item) not in found:
                found[id(item)] = item
                pending += _referred_to(item)
        return list(found.values())

    def _from_model(self) -> Iterator[Any]:
        """The classes of the model's modules, and the dataclasses and named tuples that are defined beside them."""
        classes = dict.fromkeys(type(module) for module in self._model.modules())
        yield from classes
        for home in {cls.__module__ for cls in classes} & sys.modules.keys():
            yield from filter(_is_record, list(vars(sys.modules[home]).values()))

    def find(self, name: str) -> Any:
        """The class or function of this name, even if it has moved to another file."""
        found = find_allowed(name)
        if found is None:
            found = _find_among([*self._from_extensions, *self._from_model()], name)
        if found is None:
            found = _find_among(list(self._named_by_model()), name)
        if found is None:
            raise CheckpointError(f"the student uses `{name}`, which is not in the model; pass it in extensions=")
        return found

    def instance(self, name: str, need: str) -> Any:
        """The one object of this class, for a part that a file cannot hold."""
        for source in (self._from_extensions, self._model.modules()):
            found = [item for item in source if is_instance(item, name)]
            if len(found) == 1:
                return found[0]
        raise CheckpointError(f"the student needs {need} from the model, or from one `{name}` in extensions=")


def _find_among(items: list[Any], name: str) -> Any:
    """The first item of this name, or else the only item that has the name in another module, or else None."""
    by_name = {name_of(item): item for item in reversed(items) if _is_named(item)}
    if name in by_name:
        return by_name[name]
    moved = [item for other, item in by_name.items() if _is_same_name(other, name)]
    return moved[0] if len(moved) == 1 else None


def is_instance(item: Any, name: str) -> bool:
    return _is_same_name(name_of(type(item)), name)


def _is_same_name(left: str, right: str) -> bool:
    return left.rpartition(":")[2] == right.rpartition(":")[2]


def _is_named(item: Any) -> bool:
    return is_operator(item) or inspect.isclass(item) or inspect.isfunction(item) or inspect.isbuiltin(item)


def _is_record(item: Any) -> bool:
    return inspect.isclass(item) and (dataclasses.is_dataclass(item) or hasattr(item, "_fields"))


def _referred_to(item: Any) -> list[Any]:
    """The further objects that the user supplies by passing `item`."""
    if inspect.isfunction(item):
        return [other for other in _used_by(item) if _is_vouched_for(other, item)]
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


def _used_by(function: FunctionType) -> list[Any]:
    """What a function closes over, the globals that it names, their modules' attributes, and its defaults."""
    names = _names_in(function.__code__)
    closed_over = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [module for module in function.__globals__.values() if inspect.ismodule(module)]
    dotted = [vars(module)[name] for name in names for module in modules if name in vars(module)]
    return [*closed_over, *named, *dotted, *(function.__defaults__ or ())]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _package(item: Any) -> str:
    return (getattr(item, "__module__", None) or "").partition(".")[0]


def _is_vouched_for(item: Any, by: Callable[..., Any]) -> bool:
    """Code vouches for modules, formats and records from anywhere, but only for the functions of its own package."""
    if inspect.isclass(item):
        return issubclass(item, (nn.Module, Format, enum.Enum)) or _is_record(item)
    if inspect.isfunction(item):
        return _package(item) == _package(by) != "fxquant"
    return isinstance(item, (nn.Module, Format)) or is_operator(item)
