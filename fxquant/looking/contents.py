"""Reads a model's ops, modules and tensors under the names that they have in the user's model."""

import dataclasses
import enum
import numbers
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxquant.errors import ConfigError
from fxquant.graph.module import ANCHOR, Captured, Scope, join, regions
from fxquant.graph.nodes import Leaf, Wrapper
from fxquant.graph.ops import Op, ops
from fxquant.graph.redaction import without_folders
from fxquant.graph.state import own_attributes
from fxquant.internals.torch import buffer_dict, child_dict, has_hooks

_PLAIN_TYPES = (numbers.Number, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device, torch.memory_format)
_DEEPEST_SETTING = 4
"""Containers are read to this depth, since one may hold itself."""


class ModuleContents(NamedTuple):
    """What one module holds itself. `type_name` is empty for a module that only holds others."""

    type_name: str
    label: str
    settings: dict[str, str]
    tensors: dict[str, Tensor]


def require_graph(graph: Any, function: str) -> None:
    if not isinstance(graph, fx.GraphModule):
        raise ConfigError(f"{function} takes a GraphModule, not a {type(graph).__name__}; call fxquant.capture first")


def ops_by_graph(model: fx.GraphModule) -> list[list[Op]]:
    """The ops of the model's own graph, which may come from another tracer, and of each below an opaque module."""
    own = [] if isinstance(model, Captured) else [ops(model)]
    return own + [ops(graph, prefix) for prefix, graph in regions(model)]


def name_of(op: Op) -> str:
    """Like `op.name`, but a parameter or a buffer has its own name, and not that of the node which reads it."""
    return join(op.prefix, str(op.node.target)) if op.node.op == "get_attr" else op.name


def modules_by_name(module: nn.Module, name: str = "") -> dict[str, ModuleContents]:
    """A wrapper and the module that it wraps count as one, so that a conv's weight keeps its name in a student."""
    settings, tensors, children = _members(module)
    if isinstance(module, Wrapper) and module.wraps in children:
        inner_settings, inner_tensors, inner_children = _members(children.pop(module.wraps))
        settings, tensors, children = inner_settings | settings, inner_tensors | tensors, inner_children | children
    only_holds = type(module) in (Scope, nn.Module) or isinstance(module, fx.GraphModule)
    type_name = "" if only_holds else type(module).__name__
    label = f"{type_name}({module.extra_repr()})" if isinstance(module, Leaf) and module.extra_repr() else type_name
    found = {name: ModuleContents(type_name, label, settings, tensors)}
    for child_name, child in children.items():
        found |= modules_by_name(child, join(name, child_name))
    return found


def _members(module: nn.Module) -> tuple[dict[str, str], dict[str, Tensor], dict[str, nn.Module]]:
    settings = {"hooks": str(has_hooks(module))}
    tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    tensors |= {name: x for name, x in buffer_dict(module).items() if x is not None and name != ANCHOR}
    for attribute, value in own_attributes(module).items():
        name = attribute.lstrip("_")
        is_private = name != attribute and not isinstance(getattr(type(module), name, None), property)
        belongs_to_graph = isinstance(module, fx.GraphModule) and name in ("meta", "graph", "code", "generate")
        if is_private or belongs_to_graph:
            continue
        if isinstance(value, Tensor):
            tensors[name] = value
        else:
            settings[name] = text_of(value)
    children = {name: child for name, child in child_dict(module).items() if child is not None}
    return settings, tensors, children


def text_of(value: Any, depth: int = 0) -> str:
    """A setting or an argument as text that is the same for a copy of it: it holds no address and no folder."""
    if isinstance(value, fx.Node):
        return "_"
    if isinstance(value, (str, PurePath)):
        return repr(without_folders(str(value)))
    if isinstance(value, (Tensor, np.ndarray)):
        return f"{value.dtype}{list(value.shape)}"
    if depth < _DEEPEST_SETTING:
        if isinstance(value, slice):
            return f"slice{text_of((value.start, value.stop, value.step), depth)}"
        if isinstance(value, dict):
            items = (f"{text_of(key, depth + 1)}: {text_of(item, depth + 1)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        if isinstance(value, (set, frozenset)):
            return "{" + ", ".join(sorted(text_of(item, depth + 1) for item in value)) + "}"
        if isinstance(value, (tuple, list)):
            return "(" + ", ".join(text_of(item, depth + 1) for item in value) + ")"
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            if type(value).__str__ is not object.__str__:
                return str(value)
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return type(value).__name__ + text_of(fields, depth)
    if value is None or value is Ellipsis or isinstance(value, _PLAIN_TYPES):
        return str(value)
    return str(getattr(value if callable(value) else type(value), "__name__", type(value).__name__))
