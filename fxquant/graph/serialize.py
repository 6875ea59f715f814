"""A graph as rows for JSON, and back. fx turns a graph into Python source, so each part of a row is checked."""

import keyword
import re
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, fx, nn

from fxquant.graph import nodes
from fxquant.graph.module import CapturedGraph
from fxquant.graph.state import own_attributes
from fxquant.internals.torch import child_dict, member_dicts

_KEPT_META = (
    "owner",
    "source",
    "group",
    "declined",
    "is_static",
    "matters_at_one",
    "only_checks",
    "runs_on_integers",
    "runs_in_float",
    "is_widened",
    "checkpoint",
)
_PUBLIC_METHODS = frozenset(name for name in dir(Tensor) if not name.startswith("_"))
_DUNDER_METHODS = frozenset({"__len__", "__reversed__", "__contains__"})  # The rest are traced as `operator` functions.
_BEYOND_VALUES = re.compile("hook|storage|^(apply_|map_|map2_|numpy|set_|share_memory_|backward|module_load)$")
METHODS = frozenset(name for name in _PUBLIC_METHODS if not _BEYOND_VALUES.search(name)) | _DUNDER_METHODS
"""The methods and properties of a tensor that a file may name. They only compute."""


class Writer(Protocol):
    def plain(self, value: Any) -> Any: ...
    def name_of(self, function: Any) -> str: ...


class Reader(Protocol):
    def plain(self, value: Any, known_nodes: dict[str, fx.Node]) -> Any: ...
    def function(self, name: str) -> Callable[..., Any]: ...


def graph_to_rows(graph: fx.GraphModule, writer: Writer) -> list[Any]:
    rows = []
    for node in graph.graph.nodes:
        _check(graph, node.op, node.target, node.args, node.kwargs)
        target = writer.name_of(node.target) if node.op == "call_function" else node.target
        meta = {key: node.meta[key] for key in _KEPT_META if node.meta.get(key)}
        kwargs = {key: writer.plain(value) for key, value in node.kwargs.items()}
        rows.append([node.name, node.op, target, writer.plain(list(node.args)), kwargs, meta])
    return rows


def rows_to_graph(rows: list[Any], root: nn.Module, reader: Reader) -> fx.Graph:
    graph = CapturedGraph()
    made: dict[str, fx.Node] = {}
    for name, op, target, args, kwargs, meta in rows:
        if op == "call_function":
            target = reader.function(target)
        args = tuple(reader.plain(args, made))
        kwargs = {key: reader.plain(value, made) for key, value in kwargs.items()}
        _check(root, op, target, args, kwargs)
        if not _is_name(name):
            raise ValueError(f"{name!r:.60} is no name for a node")
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta = {key: meta[key] for key in _KEPT_META if key in meta}
    return graph


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _is_held(root: nn.Module, path: str) -> bool:
    """Whether the path leads through submodules to something that the last one holds."""
    *outer, name = path.split(".")
    holder = root
    for part in outer:
        child = child_dict(holder).get(part)
        if child is None:
            return False
        holder = child
    is_member = name == "training" or any(name in members for members in member_dicts(holder))
    is_plain_attribute = isinstance(own_attributes(holder).get(name), (Tensor, int, float))
    return (is_member or is_plain_attribute) and path.isprintable()


def _check(root: nn.Module, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if op == "placeholder":
        is_allowed = _is_name(re.sub(r"^\*\*?", "", target))
    elif op in ("get_attr", "call_module"):
        is_allowed = _is_held(root, target)
    elif op == "call_method":
        is_allowed = target in METHODS
    elif target is getattr or target is nodes.when_training:  # These two take a name as an argument.
        is_allowed = not kwargs and isinstance(args[1], str) and args[1] in METHODS
    else:
        is_allowed = op == "call_function" or (op, target) == ("output", "output")
    if not is_allowed or not all(map(_is_name, kwargs)):
        raise ValueError(f"a file may not hold the {op} {target!r:.60} with these arguments")
