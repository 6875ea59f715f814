"""Python values as JSON, and back. A value that JSON cannot hold becomes `{tag: content}`."""

import dataclasses
import enum
import functools
import inspect
import math
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxquant.export import Runtime
from fxquant.formats import Format, IntFormat
from fxquant.formats.float8 import FLOAT8_FORMATS
from fxquant.graph.redaction import RedactedTensor, holds_path
from fxquant.graph.trees import parts_of
from fxquant.saving.allowed import find_allowed, name_of
from fxquant.saving.user_code import UserCode

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_PLAIN_HOMES = ("builtins", "torch", "torch.fx.node", "torch.fx.immutable_collections")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}


class Unstorable(ValueError):
    """A file cannot hold this value, or must not."""


def built_in_format(name: str) -> Format | None:
    integer = re.fullmatch(r"(u?)int(\d\d?)(-narrow)?", name)
    if integer is None:
        return FLOAT8_FORMATS.get(name)
    unsigned, bits, narrow = integer.groups()
    return IntFormat(int(bits), not unsigned, narrow=bool(narrow))


def _is_own_module_class(item: Any) -> bool:
    return inspect.isclass(item) and issubclass(item, nn.Module) and find_allowed(name_of(item)) is None


class Writer:
    """Turns values into JSON. It gathers the `tensors` and `modules` that they refer to, and the code `named`."""

    def __init__(self, root: nn.Module) -> None:
        self._keys = {x: f"state/{name}" for name, x in (*root.named_buffers(), *root.named_parameters())}
        self.tensors: dict[str, Tensor] = {}
        self.modules: list[nn.Module] = []
        self._numbers: dict[int, int] = {}
        self.named: list[Any] = []
        self.incomplete: list[Any] = []
        """The objects with a field that a file cannot hold."""

    def name_of(self, item: Any) -> str:
        if not hasattr(item, "__name__"):
            raise Unstorable(f"a {type(item).__name__} has no name")
        self.named.append(item)
        return name_of(item)

    def plain(self, value: Any) -> Any:
        """Write literals, nodes, and the built-in containers of these."""
        return self._literal(value, self.plain)

    def setting(self, value: Any) -> Any:
        """Write a plain value that is no path, or a reference to a parameter or buffer."""
        if holds_path(value):
            raise Unstorable("it is a path")
        if isinstance(value, Tensor) and value in self._keys:
            return self.anything(value)
        return self._literal(value, self.setting)

    def anything(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            key = self._keys.setdefault(value, f"attribute/{len(self._keys)}")
            self.tensors[key] = value
            return {"parameter": [key, value.requires_grad]} if isinstance(value, nn.Parameter) else {"tensor": key}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self.anything(torch.tensor(value))}
        if isinstance(value, nn.Module):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.modules)
                self.modules.append(value)
            return {"module": self._numbers[id(value)]}
        if isinstance(value, RedactedTensor):
            return {"stand_in": self.plain(list(vars(value).values()))}
        if isinstance(value, Format) and built_in_format(value.name) == value:
            return {"format": value.name}
        if isinstance(value, Runtime):  # Its attributes may be paths or keys, so the caller brings the object itself.
            self.incomplete.append(value)
            return {"runtime": self.name_of(type(value))}
        if isinstance(value, enum.Enum):
            return {"enum": [self.name_of(type(value)), value.name]}
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return {"named": self.name_of(value)}
        if isinstance(value, functools.partial) and _is_own_module_class(value.func):  # It may make a quantizer.
            return {"partial": self.anything([value.func, value.args, value.keywords])}
        if holds_path(value) or inspect.ismethod(value):
            raise Unstorable("it is a path or a method")
        parts = parts_of(value)
        if parts is not None and type(value).__module__ not in _PLAIN_HOMES:
            return {"object": self._object(value, parts)}
        return self._literal(value, self.anything)

    def fields(self, found: Mapping[str, Any], write: Callable[[Any], Any]) -> dict[str, Any]:
        """The fields that can be stored, and the names of the other fields."""
        stored = {}
        lacking = []
        for name, value in found.items():
            before = set(self.tensors)
            try:
                stored[name] = write(value)
            except (Unstorable, RecursionError):
                lacking.append(name)
                self.tensors = {key: x for key, x in self.tensors.items() if key in before}
        return {"fields": stored, "lacks": lacking}

    def _object(self, value: Any, parts: dict[Any, Any]) -> dict[str, Any]:
        is_container = isinstance(value, (tuple, list, dict))
        fields = getattr(value, "__dict__", {} if is_container else parts)
        items = self.anything(parts if is_container else {})
        record = {"class": self.name_of(type(value)), "items": items} | self.fields(fields, self.anything)
        if record["lacks"]:
            self.incomplete.append(value)
        return record

    def _literal(self, value: Any, write: Callable[[Any], Any]) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) in (float, complex):
            return {type(value).__name__: str(value)}
        if isinstance(value, _CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": value.type}
        if isinstance(value, fx.Node):
            return {"node": value.name}
        if value is ...:
            return {"ellipsis": None}
        if isinstance(value, slice):
            return {"slice": [write(value.start), write(value.stop), write(value.step)]}
        if type(value) in (list, fx.immutable_collections.immutable_list):
            return [write(item) for item in value]
        if type(value) in (dict, fx.immutable_collections.immutable_dict):
            return {"dict": [[write(key), write(item)] for key, item in value.items()]}
        for tag, cls in _SEQUENCES.items():
            if type(value) is cls:
                items = sorted(value, key=str) if cls in (set, frozenset) else value
                return {tag: [write(item) for item in items]}
        raise Unstorable(f"a file cannot hold a {type(value).__name__}")


class Reader:
    def __init__(self, tensors: dict[str, Tensor], device: torch.device, user_code: UserCode) -> None:
        self._tensors = tensors
        self._device = device
        self.user_code = user_code
        self._made: dict[str, Tensor] = {}
        self._partials: dict[str, Any] = {}
        self.modules: list[nn.Module] = []

    def function(self, name: str) -> Any:
        return self.user_code.find(name)

    def plain(self, value: Any, known_nodes: dict[str, fx.Node]) -> Any:
        if isinstance(value, dict) and "node" in value:
            return known_nodes[value["node"]]
        return self._literal(value, lambda inner: self.plain(inner, known_nodes))

    def anything(self, value: Any) -> Any:
        match value:
            case {"tensor": key}:
                return self._made.setdefault(key, self._tensors[key].to(self._device))
            case {"parameter": [key, trains]}:
                return self._made.setdefault(key, nn.Parameter(self._tensors[key].to(self._device), trains))
            case {"array": {"tensor": key}}:
                return self._tensors[key].numpy()
            case {"module": number}:
                return self.modules[number]
            case {"stand_in": fields}:
                return RedactedTensor(*self.plain(fields, {})).values().to(self._device)
            case {"format": name}:
                return built_in_format(name)
            case {"enum": [cls, name]}:
                return self.user_code.find(cls).__members__[name]
            case {"named": name}:
                return self.user_code.find(name)
            case {"partial": parts}:
                cls, args, keywords = self.anything(parts)
                if not _is_own_module_class(cls):
                    raise ValueError("a file may hold a partial only of a module class that is passed in extensions=")
                # Two schemes are equal only if they hold the very same partial.
                return self._partials.setdefault(repr(parts), functools.partial(cls, *args, **keywords))
            case {"runtime": name}:
                return self.user_code.instance(name, "its runtime")
            case {"object": record}:
                return self._object(record)
        return self._literal(value, self.anything)

    def fields(self, record: dict[str, Any]) -> dict[str, Any]:
        if any(name.startswith("__") for name in record["fields"]):
            raise ValueError("a field has a name that belongs to Python")
        return {name: self.anything(value) for name, value in record["fields"].items()}

    def _object(self, record: dict[str, Any]) -> Any:
        """Build an object as unpickling would, but run none of the class's own code."""
        cls = self.user_code.find(record["class"])
        items = self.anything(record["items"])
        fields = self.fields(record)
        if not hasattr(cls, "__mro__") or nn.Module in cls.__mro__:
            raise ValueError(f"`{record['class']}` is not a class of plain objects")
        if cls.__module__ == "torch.return_types":
            return cls(list(items.values()))
        result = _new_instance(cls, items)
        if record["lacks"]:
            like = self.user_code.instance(record["class"], f"the fields {record['lacks']}")
            fields |= {name: getattr(like, name) for name in record["lacks"]}
        for name, field in fields.items():
            if hasattr(result, "__dict__"):
                vars(result)[name] = field
            elif dataclasses.is_dataclass(result):
                object.__setattr__(result, name, field)
        return result

    def _literal(self, value: Any, read: Callable[[Any], Any]) -> Any:
        if isinstance(value, list):
            return [read(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](read(content))
        if tag == "torch" and isinstance(vars(torch).get(content), _CONSTANTS):
            return vars(torch)[content]
        makers: dict[str, Callable[[], Any]] = {
            "float": lambda: float(content),
            "complex": lambda: complex(content),
            "device": lambda: torch.device("cpu") if content == "cpu" else self._device,
            "ellipsis": lambda: ...,
            "slice": lambda: slice(*read(content)),
            "dict": lambda: dict(read(content)),
        }
        return makers[tag]()


def _new_instance(cls: Any, items: dict[Any, Any]) -> Any:
    """An object that holds `items`, made by the methods of its built-in base class alone."""
    base: Any = next(base for base in (tuple, list, OrderedDict, dict, object) if issubclass(cls, base))
    if base is tuple:
        return tuple.__new__(cls, items.values())
    result = base.__new__(cls)
    if base is list:
        list.extend(result, items.values())
    else:
        for key, item in items.items():
            base.__setitem__(result, key, item)
    return result
