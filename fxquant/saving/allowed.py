"""The functions and classes that any file may name. They only compute, and reach nothing outside the model."""

import collections
import functools
import inspect
import math
import operator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fxquant.nn
from fxquant import formats
from fxquant.formats.floats import WideFloatFormat
from fxquant.graph import nodes
from fxquant.graph.calls import Call
from fxquant.graph.layers import Geometry
from fxquant.graph.module import Scope
from fxquant.graph.operator_libraries import import_library_of
from fxquant.graph.routing import Combine, Dispatch
from fxquant.graph.serialize import METHODS
from fxquant.graph.spread import Spread
from fxquant.internals.torch import NN_BUILTINS, is_operator
from fxquant.targets import FixedRange, Kernel, Target

_REACH_OUTSIDE = frozenset({"from_file", "save", "print", "_print", "warn", "call", "attrgetter", "methodcaller"})
_OP_NAMESPACES = ("aten", "torchvision", "quantized_decomposed", "fxquant")
_OWN: tuple[Any, ...] = (
    *(nodes.guard, nodes.guard_eval_mode, nodes.unpack, nodes.part_of, nodes.by_mode, nodes.when_training),
    *(nodes.Assemble, nodes.Observer, nodes.FrozenBatchNorm, Scope, Call, Geometry, Spread),
    *(Dispatch, Combine),
    *(formats.PairLimit, formats.Scheme, FixedRange, Kernel, Target),
    *(formats.ExponentFormat, formats.FloatFormat, formats.TableFormat, WideFloatFormat),
    *(formats.Precision, formats.quant_max, formats.decode_float8, formats.round_through),
    *filter(inspect.isclass, vars(fxquant.nn).values()),
)


@functools.cache
def allowed() -> dict[str, Any]:
    """Each allowed item by its public name, which outlasts a move to another file."""
    overridable = {id(function) for found in torch.overrides.get_overridable_functions().values() for function in found}

    def computes(name: str, item: Any) -> bool:
        if inspect.isbuiltin(item):
            return id(item) in overridable or hasattr(torch.ops.aten, name.removeprefix("linalg_")) or name == "tensor"
        return inspect.isfunction(item) and (id(item) in overridable or item.__module__ == F.__name__)

    table = {f"fxquant.{item.__name__}": item for item in _OWN}
    for home in (F, torch, torch.fft, torch.linalg, torch.special, NN_BUILTINS):
        table |= {f"{home.__name__}.{name}": item for name, item in vars(home).items() if computes(name, item)}
    for home in (operator, math):
        table |= {name: item for name, item in _public_items(home).items() if inspect.isbuiltin(item)}
    table |= {name: item for name, item in _public_items(torch.return_types).items() if hasattr(item, "n_fields")}
    table |= {f"torch.Tensor.{name}": item for name in METHODS if callable(item := getattr(torch.Tensor, name, None))}
    layers = (cls for home in vars(nn.modules).values() if inspect.ismodule(home) for cls in vars(home).values())
    table |= {f"torch.nn.{cls.__name__}": cls for cls in layers if is_stock_module(cls)}
    table |= {item.__name__: item for item in (getattr, len, round, abs, min, max, int, float, bool, dict)}
    table |= {"torch.Size": torch.Size, "OrderedDict": collections.OrderedDict}
    return {name: item for name, item in table.items() if name.rpartition(".")[2] not in _REACH_OUTSIDE}


def _public_items(home: ModuleType) -> dict[str, Any]:
    return {f"{home.__name__}.{name}": item for name, item in vars(home).items() if not name.startswith("_")}


def is_stock_module(cls: Any) -> bool:
    return inspect.isclass(cls) and issubclass(cls, nn.Module) and cls.__module__.startswith("torch.nn.modules.")


@functools.cache
def _names() -> dict[int, str]:
    """By id, the first name of each allowed item."""
    return {id(item): name for name, item in reversed(allowed().items())}


def name_of(item: Any) -> str:
    """The name that a file gives `item`. What is not allowed is named `module:name`, and the caller must supply it."""
    if is_operator(item):
        return f"torch.ops.{item}"
    return _names().get(id(item)) or f"{getattr(item, '__module__', '')}:{item.__name__}"


def find_allowed(name: str) -> Any:
    if not name.startswith("torch.ops."):
        return allowed().get(name)
    namespace, op, *overload = name.split(".")[2:]
    if namespace not in _OP_NAMESPACES or op in _REACH_OUTSIDE:
        return None
    import_library_of(name)
    found: Any = torch.ops
    for part in (namespace, op, *overload):
        found = getattr(found, part, None)
    return found if is_operator(found) else None
