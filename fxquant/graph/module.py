"""The GraphModule that capture returns and that passes edit."""

import copy
import functools
import itertools
import json
import keyword
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxquant.errors import Error
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.checkpointing import checkpointed_forward
from fxquant.graph.info import INFO, info_of
from fxquant.graph.pickling import add_rows, copy_nodes, rows_of
from fxquant.graph.redaction import with_made_up_values, without_folders
from fxquant.graph.retracing import TraceableForward
from fxquant.graph.shortcuts import ForwardWithShortcuts, may_take_shortcuts
from fxquant.graph.state import ONE_AT_A_TIME, own_attributes
from fxquant.graph.train_mode import only_switching, set_mode, switches_mode
from fxquant.graph.trees import map_places, map_tensors
from fxquant.graph.unread import blank
from fxquant.internals.patching import holding
from fxquant.internals.torch import (
    CODE_FIELDS,
    MEMBER_FIELDS,
    buffer_dict,
    child_dict,
    copy_hooks,
    copy_members,
    formatting_targets,
    non_persistent_names,
)

OPAQUE = "_fxquant_opaque"
"""The attribute of an opaque module that says why it is one."""
ANCHOR = "_fxquant_anchor"
"""An empty buffer that follows `.to()`. Nodes read the model's dtype and device from it."""
FALLBACK = "_fxquant_fallback"
"""The attribute of a graph that runs the model's own Python, for calls that the graph cannot serve. Few have one."""

_WITH_SHORTCUTS = "_fxquant_forward_with_shortcuts"
"""An attribute of a graph's own class. It is replaced with the code, and no copy or pickle of the graph holds it."""

_GRAPH_FIELDS = frozenset(vars(fx.GraphModule(nn.Module(), fx.Graph()))) - frozenset(vars(nn.Module()))
_POSTPONES_CODE: ContextVar[bool] = ContextVar("postpones_code", default=False)


class Scope(nn.Module):
    """What is left of a module that was traced through: its name, children, tensors and plain attributes."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Error("this module's code is part of the enclosing graph; call the whole model instead")

    def __getitem__(self, key: int | str) -> nn.Module:
        if str(key) in child_dict(self):
            return child_dict(self)[str(key)]
        return list(self)[int(key)]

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
    vars(result)["training"] = vars(module)["training"]
    copy_members(module, result)
    if hooks:
        copy_hooks(module, result)
    for name, value in _attributes_beside_graph(module).items():
        is_unwanted_code = cls is Scope and callable(value)
        if not is_unwanted_code:
            vars(result)[name] = value
    return result


def _attributes_beside_graph(module: nn.Module) -> dict[str, Any]:
    left_out = _GRAPH_FIELDS if isinstance(module, fx.GraphModule) else ()
    return {name: value for name, value in own_attributes(module).items() if name not in left_out}


def first_float(module: nn.Module) -> torch.Tensor:
    """The tensor whose dtype and device count as the module's, both when tracing and for the anchor."""
    floats = (x for x in itertools.chain(module.parameters(), module.buffers()) if x.is_floating_point())
    return next(floats, torch.empty(0))


def is_plain_name(name: str) -> bool:
    """Whether `name` can follow a dot in source, and is no attribute of a graph's own."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name not in _TAKEN_NAMES


def _source_of_path(base: str, path: str) -> str:
    """The source that fetches `path` from `base`. fx would write a keyword or a quotation mark into it unescaped."""
    source = base
    for name in path.split("."):
        quoted = json.dumps(name, ensure_ascii=False)
        if source == "self" and name in _TAKEN_NAMES:
            source = f"self.get_member({quoted})"
        elif is_plain_name(name):
            source = f"{source}.{name}"
        else:
            source = f"getattr({source}, {quoted})"
    return source


class CapturedGraph(fx.Graph):
    """A graph that takes any module name, and keeps in-place writes, which fx takes for dead code."""

    def python_code(self, *args: Any, **kwargs: Any) -> Any:
        with ONE_AT_A_TIME, formatting_targets(_source_of_path):
            return super().python_code(*args, **kwargs)

    def eliminate_dead_code(self, is_impure_node: Any = None) -> bool:
        is_impure = is_impure_node or fx.Node.is_impure
        return bool(super().eliminate_dead_code(lambda node: bool(node.meta.get("writes")) or is_impure(node)))


@contextmanager
def postponing_code() -> Iterator[None]:
    """A graph that is made inside gets its code on first use, or from `generate_postponed_code`.

    No such graph may reach the user: Dynamo cannot generate code while it traces, and a thread would wait for the lock.
    """
    with holding(_POSTPONES_CODE, True):
        yield


def generate_postponed_code(model: nn.Module) -> None:
    for module in model.modules():
        if _has_postponed_code(module):
            _generate_code(module)


class _PostponedForward:
    """Stands in a graph's class until its `forward` is first asked for. Each graph has a class of its own."""

    def __init__(self, graph: "Captured") -> None:
        self.graph = graph

    def __get__(self, graph: "Captured | None", owner: type | None = None) -> Any:
        _generate_code(self.graph)
        return type(self.graph).forward if graph is None else graph.forward


def _has_postponed_code(module: nn.Module) -> bool:
    return isinstance(vars(type(module)).get("forward"), _PostponedForward)


def _generate_code(graph: Any) -> Any:
    """Also drops fx's wrapper around calls, which prints each error, even one that is caught."""
    code = fx.GraphModule.recompile(graph)
    cls = type(graph)
    setattr(cls, _WITH_SHORTCUTS, ForwardWithShortcuts(cls.forward))
    cls.forward = TraceableForward(cls.forward, checkpointed_forward(graph.graph, cls.forward))
    if cls is not Captured and "__call__" in vars(cls):
        del cls.__call__
    return code


def _with_shortcuts(graph: "Captured", call: Any) -> Callable[..., Any] | None:
    """What can take the place of the inherited `call`, unless the class has its own `__call__` or has no code yet."""
    fields = vars(type(graph))
    if getattr(call, "__func__", None) is not nn.Module.__call__ or type(fields.get("forward")) is not TraceableForward:
        return None
    return functools.partial(fields[_WITH_SHORTCUTS], graph)


class Captured(fx.GraphModule):
    """The `torch.fx.GraphModule` that `capture` and `quantize` return.

    It keeps the model's module tree, and is copied and pickled without tracing again. It stores a small example input
    for the shapes of its nodes. A pickle holds random values in place of the example's.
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
        info = info_of(self)
        anchor = buffer_dict(self).get(ANCHOR)
        if info.traced_on is None or anchor is None:
            return info.example
        traced_device, traced_dtype = info.traced_on

        def moved(x: torch.Tensor) -> torch.Tensor:
            device = anchor.device if x.device == traced_device else x.device
            dtype = anchor.dtype if x.dtype == traced_dtype else x.dtype
            return x.to(device, dtype)

        return map_tensors(moved, info.example)

    @property
    def batch_axes(self) -> BatchAxes | None:
        """The batch axis of each input tensor. It is None if the model takes only the example's batch size."""
        return info_of(self).batch_axes

    @property
    def is_opaque(self) -> bool:
        """Whether the whole model could not be traced, so that the graph is one call of its Python."""
        return OPAQUE in vars(self)

    @property
    def python_forward(self) -> Any:
        model_class = info_of(self).stands_for
        if model_class is None:
            raise AttributeError("python_forward")
        return types.MethodType(model_class.forward, self)

    def __setattr__(self, name: str, value: Any) -> None:
        """The model may have a child that is called `graph` or `meta` too."""
        if name in _TAKEN_NAMES and not isinstance(value, (nn.Module, torch.Tensor)):
            object.__setattr__(self, name, value)
        else:
            nn.Module.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            fallback = vars(self).get(FALLBACK)
            if fallback is not None and name in fallback.SUPPLIED:
                return fallback.supply(name)
            if name in CODE_FIELDS and _has_postponed_code(self):
                _generate_code(self)
                return vars(self)[name]
            raise

    def recompile(self) -> Any:
        if not _POSTPONES_CODE.get():
            return _generate_code(self)
        type(self).forward = _PostponedForward(self)  # type: ignore[assignment]
        for name in CODE_FIELDS:
            vars(self).pop(name, None)
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        if may_take_shortcuts(self, (args, kwargs)) and (faster := _with_shortcuts(self, call)):
            call = faster
        if (fallback := vars(self).get(FALLBACK)) is not None:
            return fallback.forward(call, *args, **kwargs)
        return call(*args, **kwargs)

    def get_member(self, name: str) -> Any:
        """The child module, tensor or attribute at a dotted path, even if the graph has an attribute of that name."""
        return fetch(self, name)

    def get_submodule(self, target: str) -> nn.Module:
        if target.partition(".")[0] in _TAKEN_NAMES:
            return fetch(self, target)
        return super().get_submodule(target)

    def set_example(self, example: Call, axes: BatchAxes | None = None) -> None:
        """Store the example input. With the batch `axes`, it is cut or repeated to two samples."""
        like = first_float(self)
        # `register_buffer` may refuse, since a wrapper's __getattr__ finds the anchor of the graph that it wraps.
        buffer_dict(self)[ANCHOR] = like.new_empty(0)
        non_persistent_names(self).add(ANCHOR)
        if axes:
            pair = example.resized(axes, 2)  # Two samples are few, and lack the accidents of a batch of one.
            if example.batch_size(axes) == 2 or pair.is_accepted_by(self):
                example = pair
        info = info_of(self)
        info.example = example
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
            if path in info_of(self).stay_in_eval:  # The model's own train() leaves these in eval mode.
                module.training = False
        return self

    def eval(self) -> "Captured":
        """The class that this graph stands for may have an `eval` with another job."""
        return set_mode(self, False)

    def _state_beside_nodes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name == "meta" or name not in _GRAPH_FIELDS}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Captured":
        memo[id(self)] = result = _blank(info_of(self).stands_for, type(self).__name__)
        vars(result).update(copy.deepcopy(self._state_beside_nodes(), memo))
        graph = CapturedGraph()
        copy_nodes(self.graph, graph, memo)
        result.graph = graph
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        state, rows = self._state_beside_nodes(), rows_of(self.graph)
        for row in rows:
            row.meta.pop("stack_trace", None)
        if not self.is_opaque:  # An opaque model's code may need its paths.
            state |= {name: without_folders(value) for name, value in _attributes_beside_graph(self).items()}
        unread = unread_places(self, self.example) if self.example else []
        example = with_made_up_values(map_places(blank, info_of(self).example, unread))
        state["meta"] = self.meta | {INFO: replace(info_of(self), example=example, is_made_up=example is not None)}
        return _blank, (info_of(self).stands_for, type(self).__name__), (state, rows)

    def __setstate__(self, saved: Any) -> None:
        state, rows = saved
        vars(self).update(state)
        graph = CapturedGraph()
        add_rows(graph, rows)
        self.graph = graph


_TAKEN_NAMES = {*dir(Captured), *_GRAPH_FIELDS} - {*dir(nn.Module), "python_forward"}
"""A graph's own attributes, which hide a child of the same name."""
_NOT_INHERITED = _GRAPH_FIELDS | {"forward", "graph", "code"}


def _blank(stands_for: type[nn.Module] | None, class_name: str = "Captured") -> Captured:
    """The caller gives it its nodes."""
    with postponing_code():
        result = Captured(nn.Module(), fx.Graph(), class_name=class_name)
    if stands_for is not None:
        result.__class__ = types.new_class(stands_for.__name__, (Captured, stands_for))
        info_of(result).stands_for = stands_for
    return result


class Region(NamedTuple):
    prefix: str
    graph: Captured


def regions(root: nn.Module) -> list[Region]:
    """Every graph in a captured model, with its path: the model's own, and the graphs below opaque modules."""
    return [
        Region(path, module)
        for path, module in root.named_modules()
        if isinstance(module, Captured) and not module.is_opaque
    ]


def opaque_modules(root: nn.Module) -> dict[str, str]:
    """The submodules that capture could not trace, and that run their own Python: `{path: reason}`."""
    return {path: vars(module)[OPAQUE] for path, module in root.named_modules() if OPAQUE in vars(module)}


def outside_graphs(root: nn.Module) -> list[tuple[str, str, nn.Module]]:
    """The modules that no graph calls, as `(path of an opaque module, name below that module or "", module)`."""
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
    """What lies at a dotted path. A child or a tensor is found even if an attribute of the same name hides it."""
    if not path:
        return root
    found: Any = root
    for name in path.split("."):
        found = _member(found, name)
    return found


def _member(holder: Any, name: str) -> Any:
    fields = getattr(holder, "__dict__", {})
    for field in MEMBER_FIELDS:
        members = fields.get(field, {})
        if name in members and members[name] is not None:
            return members[name]
    return getattr(holder, name)
