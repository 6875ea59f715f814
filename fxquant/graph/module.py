"""The GraphModule that capture returns and that passes edit."""

import copy
import functools
import json
import keyword
import pkgutil
import types
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx, nn

from fxquant.errors import CheckpointError, Error
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import INFO, info_of
from fxquant.graph.stand_ins import made_up, without_folders
from fxquant.graph.state import ONE_AT_A_TIME, own_attributes
from fxquant.graph.train_mode import only_switching, set_mode, switches_mode
from fxquant.graph.trees import map_places, map_tensors
from fxquant.graph.unread import blank

OPAQUE = "_fxquant_opaque"
"""The attribute of an opaque module that says why it is one."""
ANCHOR = "_fxquant_anchor"
"""An empty buffer that follows `.to()`. Nodes read the model's dtype and device from it."""

_GRAPH_FIELDS = frozenset(vars(fx.GraphModule(nn.Module(), fx.Graph()))) - frozenset(vars(nn.Module()))


class Scope(nn.Module):
    """What is left of a module that was traced through: its name, children, tensors and plain attributes."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("this module's code is part of the enclosing graph; call the whole model instead")

    def __getitem__(self, key: int | str) -> nn.Module:
        return self._modules[str(key)] if str(key) in self._modules else list(self)[int(key)]  # type: ignore[return-value]

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Scope":
        memo[id(self)] = result = Scope()
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: without_folders(value) for name, value in own_attributes(self).items()}


def shallow_copy(module: nn.Module, cls: type[nn.Module], *, hooks: bool = False) -> nn.Module:
    """A `cls` with the children, tensors and attributes of `module`, in containers of its own."""
    result = object.__new__(cls)
    nn.Module.__init__(result)
    kept = ["training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"]
    kept += [name for name in vars(result) if hooks and name.startswith("_forward")]
    vars(result).update({name: copy.copy(vars(module)[name]) for name in kept})
    skipped = _GRAPH_FIELDS if isinstance(module, fx.GraphModule) else ()
    for name, value in own_attributes(module).items():
        if name not in skipped and not (cls is Scope and callable(value)):
            vars(result)[name] = value
    return result


def first_float(module: nn.Module) -> torch.Tensor:
    """The tensor whose dtype and device count as the module's, both when tracing and for the anchor."""
    floats = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
    return next(floats, torch.empty(0))


def is_plain_name(name: str) -> bool:
    """Whether it can follow a dot in source, and is no attribute of a graph's own."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN_NAMES


def _spelled(base: str, path: str) -> str:
    """fx would write a keyword or a quotation mark into the source as it is."""
    for place, name in enumerate(path.split(".")):
        text = json.dumps(name, ensure_ascii=False)
        if base == "self" and not place and name in _TAKEN_NAMES:
            base = f"self.get_member({text})"
        else:
            base = f"{base}.{name}" if is_plain_name(name) else f"getattr({base}, {text})"
    return base


class CapturedGraph(fx.Graph):
    """A graph that takes any module name, and keeps in-place writes, which fx takes for dead code."""

    def python_code(self, *args: Any, **kwargs: Any) -> Any:
        with ONE_AT_A_TIME, mock.patch.object(fx.graph, "_format_target", _spelled):
            return super().python_code(*args, **kwargs)

    def eliminate_dead_code(self, is_impure_node: Any = None) -> bool:
        is_impure = is_impure_node or fx.Node.is_impure
        return bool(super().eliminate_dead_code(lambda node: bool(node.meta.get("writes")) or is_impure(node)))


class Captured(fx.GraphModule):
    """A `GraphModule` that keeps the model's whole module tree, and copies and pickles without tracing again.

    `info_of(graph)` holds its state, with a small example. In a pickle the example's values are made up.
    """

    @staticmethod
    def around(tree: nn.Module, graph: fx.Graph, stands_for: type[nn.Module] | None = None) -> "Captured":
        """Give `tree` a graph as its forward. With `stands_for`, the result is still an instance of that class."""
        result = _blank(stands_for)
        vars(result).update({name: value for name, value in vars(tree).items() if name not in _NOT_INHERITED})
        result.graph = graph
        return result

    @property
    def example(self) -> Call | None:
        """The stored example, on the device and in the dtype that the module now has."""
        info, anchor = info_of(self), self._buffers.get(ANCHOR)
        if info.traced_on is None or anchor is None:
            return info.example
        device, dtype = info.traced_on
        return map_tensors(
            lambda x: x.to(
                anchor.device if x.device == device else x.device, anchor.dtype if x.dtype == dtype else None
            ),
            info.example,
        )

    @property
    def batch_axes(self) -> BatchAxes | None:
        return info_of(self).batch_axes

    @property
    def is_opaque(self) -> bool:
        return OPAQUE in vars(self)

    @property
    def python_forward(self) -> Any:
        model_class = info_of(self).stands_for
        if model_class is None:
            raise AttributeError("python_forward")
        return types.MethodType(model_class.forward, self)

    def __setattr__(self, name: str, value: Any) -> None:
        """The model may have a child that is called `graph` or `meta` too."""
        is_own = name in _TAKEN_NAMES and not isinstance(value, (nn.Module, torch.Tensor))
        (object.__setattr__ if is_own else nn.Module.__setattr__)(self, name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in ("device", "dtype") and "generate" in vars(self):  # as callers of a language model expect
                return getattr(first_float(self), name)
            raise

    def recompile(self) -> Any:
        """Without fx's wrapper around calls, which prints each error, even one that is caught."""
        code = super().recompile()
        if type(self) is not Captured and "__call__" in vars(type(self)):
            del type(self).__call__
        return code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Where it has a `Host`, that serves the calls which the graph cannot."""
        if serve := getattr(vars(self).get("generate"), "forward", None):
            return serve(super().__call__, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def get_member(self, name: str) -> Any:
        return fetch(self, name)

    def get_submodule(self, target: str) -> nn.Module:
        return fetch(self, target) if target.partition(".")[0] in _TAKEN_NAMES else super().get_submodule(target)

    def set_example(self, example: Call, axes: BatchAxes | None = None) -> None:
        like = first_float(self)
        # Not register_buffer: a wrapper's __getattr__ may find the anchor of the graph that it wraps.
        self._buffers[ANCHOR] = like.new_empty(0)
        self._non_persistent_buffers_set.add(ANCHOR)
        pair = example.resized(axes, 2) if axes else None  # small, and without the accidents of a batch of one
        info = info_of(self)
        info.example = pair if pair and pair.is_accepted_by(self) else example
        info.batch_axes = axes
        info.is_made_up = False
        info.traced_on = like.device, like.dtype

    def train(self, mode: bool = True) -> "Captured":
        inherited = super().train
        with only_switching(self):
            if switches_mode(inherited):
                inherited(mode)
            else:
                nn.Module.train(self, mode)
        for path, module in self.named_modules():
            if path in info_of(self).stay_in_eval:  # as the model's own train() left them
                module.training = False
        return self

    def eval(self) -> "Captured":
        """The class that it stands for may have an `eval` with another job."""
        return set_mode(self, False)

    def _parts(self) -> tuple[dict[str, Any], list[Any]]:
        rows = [
            (node.name, node.op, _by_name(node.target), _without_nodes((node.args, node.kwargs)), dict(node.meta))
            for node in self.graph.nodes
        ]
        return {name: value for name, value in vars(self).items() if name == "meta" or name not in _GRAPH_FIELDS}, rows

    def __deepcopy__(self, memo: dict[int, Any]) -> "Captured":
        memo[id(self)] = result = _blank(info_of(self).stands_for)
        result.__setstate__(copy.deepcopy(self._parts(), memo))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        state, rows = self._parts()
        for *_, meta in rows:
            meta.pop("stack_trace", None)
        if not self.is_opaque:  # whose code may need its paths
            state |= {name: without_folders(state[name]) for name in own_attributes(self).keys() - _GRAPH_FIELDS}
        unread = unread_places(self, self.example) if self.example else []
        example = made_up(map_places(blank, info_of(self).example, unread))
        state["meta"] = self.meta | {INFO: replace(info_of(self), example=example, is_made_up=example is not None)}
        return _blank, (info_of(self).stands_for,), (state, rows)

    def __setstate__(self, saved: Any) -> None:
        state, rows = saved
        if state["meta"].keys() & {"example", "trainable"}:
            raise CheckpointError(
                "this student was pickled by an older release of fxquant. Unpickle it there, and write it with "
                "fxquant.save, whose files open in every later release"
            )
        vars(self).update(state)
        graph = CapturedGraph()
        nodes: dict[str, fx.Node] = {}
        for name, op, target, arguments, meta in rows:
            args, kwargs = fx.node.map_aggregate(arguments, lambda a: nodes[a.name] if isinstance(a, _Ref) else a)
            target = pkgutil.resolve_name(target) if op == "call_function" and isinstance(target, str) else target
            nodes[name] = graph.create_node(op, target, args, kwargs, name)
            nodes[name].meta = dict(meta)
        self.graph = graph


_TAKEN_NAMES = {*dir(Captured), *_GRAPH_FIELDS} - {*dir(nn.Module), "python_forward"}
_NOT_INHERITED = _GRAPH_FIELDS | {"forward", "graph", "code"}


def _blank(stands_for: type[nn.Module] | None) -> Captured:
    result = Captured(nn.Module(), fx.Graph(), class_name="Captured")
    if stands_for is not None:
        result.__class__ = types.new_class(stands_for.__name__, (Captured, stands_for))
        info_of(result).stands_for = stands_for
    return result


class _Ref:
    def __init__(self, name: str) -> None:
        self.name = name


def _without_nodes(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: _Ref(node.name))  # type: ignore[arg-type,return-value]


def _by_name(target: Any) -> Any:
    """Some of torch's functions are closures or operator handles, which pickle cannot find for itself."""
    if isinstance(target, str):
        return target
    name = f"{getattr(target, '__module__', None)}.{getattr(target, '__name__', None)}".replace("._ops.", ".ops.")
    return name if _resolve(name) is target else target


@functools.cache
def _resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None


class Region(NamedTuple):
    prefix: str
    graph: Captured


def regions(root: nn.Module) -> list[Region]:
    """Every graph in a model: its own, and those of the children of opaque modules."""
    return [
        Region(path, module)
        for path, module in root.named_modules()
        if isinstance(module, Captured) and not module.is_opaque
    ]


def opaque_modules(root: nn.Module) -> dict[str, str]:
    """The modules that run their own Python, each with the reason."""
    return {path: vars(module)[OPAQUE] for path, module in root.named_modules() if OPAQUE in vars(module)}


def outside_graphs(root: nn.Module) -> list[tuple[str, str, nn.Module]]:
    """The modules that no graph calls, each after an opaque module's path and its own name below that, or ""."""
    in_graphs = {inner for path, graph in regions(root) if path for inner in graph.modules()}
    return [
        (path, name, module)
        for path in opaque_modules(root)
        for name, module in fetch(root, path).named_modules()
        if module not in in_graphs
    ]


def join(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def fetch(root: nn.Module, path: str) -> Any:
    found: Any = root
    for name in path.split(".") if path else ():
        fields = getattr(found, "__dict__", {})
        held = (fields[kind][name] for kind in ("_modules", "_parameters", "_buffers") if name in fields.get(kind, ()))
        found = getattr(found, name) if (child := next(held, None)) is None else child
    return found
