"""Runs a graph's code in eval mode without its module calls, which take a third of a small CNN's time for one image.

A module may offer a `Shortcut`: a plain function with its cached weights and settings bound. The graph's `forward` then
gets a mirror of the module tree as `self`, in which shortcuts take the place of those modules. One snapshot, which is
checked before each call, covers all that the shortcuts came from. After any change, the modules run as usual.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxquant.graph.nodes import Observer
from fxquant.graph.op_table import row_of
from fxquant.graph.snapshot import Slot, Snapshot
from fxquant.graph.state import ROUNDED, is_isolated
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import calls_forward_directly, child_dict, forward_hooks, forward_pre_hooks, runs_eagerly

CALLS_BEFORE_PLAN = 4
"""A plan costs what it saves in about so many calls. A loop that edits a student between calls should seldom pay."""
_STOCK_PACKAGES = ("fxquant", "torch", "builtins", "_operator", "math")


class Shortcut(NamedTuple):
    """What a module's method `shortcut(*others)` may give, for the calls `module(x, *others)` with other modules."""

    function: Callable[[Tensor], Tensor]
    """It takes a plain float32 CPU tensor, and gives exactly what the module gives."""
    snapshot: Snapshot
    """The function is right while this is fresh. It is let go once the module has dropped this snapshot."""


def may_take_shortcuts(graph: nn.Module, arguments: Any) -> bool:
    """Whether the call is plain inference. fxquant's own jobs are not, since they watch and replace modules."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or graph.training:
        return False
    if is_isolated() or ROUNDED.get() or not calls_forward_directly(graph):
        return False
    tensors = tensors_in(arguments)
    return bool(tensors) and all(runs_eagerly(x) and x.is_cpu for x in tensors)


class ForwardWithShortcuts:
    """Calls `forward`, which is the generated code of one graph."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._plan: _Plan | None = None
        self._calls_without_plan = 0

    def __call__(self, graph: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        if plan is None or not plan.holds_for(graph):
            self._plan = plan = None  # The stale weights go first, so that their memory serves the new ones.
        elif plan.has_outlasted_a_call:
            return self._forward(plan.root, *args, **kwargs)

        result = self._forward(graph, *args, **kwargs)  # This fills the caches that the shortcuts come from.
        if plan is not None:
            plan.has_outlasted_a_call = True
        else:
            self._calls_without_plan += 1
            if self._calls_without_plan % CALLS_BEFORE_PLAN == 0:
                self._plan = _Plan(graph, on_release=self._forget)
        return result

    def _forget(self, _: Any) -> None:
        self._plan = None


class _Mirror:
    """Stands for a module. Its `vars` hold the mirrors of its children, and any other attribute is the module's."""

    __slots__ = ("__dict__", "_fxquant_module", "_fxquant_shortcuts")  # No child of a model has such a name.

    def __init__(self, module: nn.Module) -> None:
        self._fxquant_module = module
        self._fxquant_shortcuts: dict[tuple[Any, ...], Callable[[Tensor], Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fxquant_module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._fxquant_shortcuts and not kwargs:
            x, shortcut = args[0], self._fxquant_shortcuts.get(args[1:])
            if shortcut is not None and type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu:
                return shortcut(x)
        return self._fxquant_module(*map(_real, args), **kwargs)


def _real(value: Any) -> Any:
    return value._fxquant_module if type(value) is _Mirror else value


class _Plan:
    """The `root` to run a graph's code on, which is the graph itself if no shortcut is safe."""

    def __init__(self, graph: fx.GraphModule, on_release: Callable[[Any], None]) -> None:
        self.has_outlasted_a_call = False
        """A graph may write to a layer's weights before it calls the layer. No plan outlasts such a call."""
        self._graph = graph
        self._root = _Mirror(graph)
        self._slots: list[Slot] = []
        fetched, called = self._mirrors_of("get_attr"), self._mirrors_of("call_module")
        modules = list(dict.fromkeys(inner for mirror in called.values() for inner in _real(mirror).modules()))
        if not any(map(_offers_shortcuts, modules)):  # A float graph has nothing to gain, and so nothing to check.
            modules, self._slots = [], []

        hooks = [holder for each in modules for holder in (forward_pre_hooks(each), forward_hooks(each))]
        is_safe = not any(hooks) and all(_suits_mirrors(node, called, fetched) for node in graph.graph.nodes)
        parts = _add_shortcuts(called, fetched) if modules and is_safe else []
        self.root: Any = self._root if parts else graph
        # Flags such as `enabled` and `training` decide whether a module has a shortcut.
        flags = [(vars(each), name) for each in modules for name, value in vars(each).items() if type(value) is bool]
        self._snapshot = Snapshot([*self._slots, *flags], [*hooks, *map(vars, modules)], parts)
        self._watched, self._classes = modules, list(map(type, modules))
        self._releases = [weakref.ref(part, on_release) for part in parts]

    def holds_for(self, graph: fx.GraphModule) -> bool:
        return graph is self._graph and list(map(type, self._watched)) == self._classes and self._snapshot.is_fresh()

    def _mirrors_of(self, op: str) -> dict[fx.Node, _Mirror]:
        found = {node: self._mirror_at(str(node.target)) for node in self._graph.graph.find_nodes(op=op)}
        return {node: mirror for node, mirror in found.items() if mirror}

    def _mirror_at(self, path: str) -> _Mirror | None:
        """The mirror of the module at `path`. It is None for a tensor or a flag, which the code reads on each call."""
        mirror = self._root
        for name in path.split("."):
            if name not in vars(mirror):
                children = child_dict(_real(mirror))
                if children.get(name) is None or getattr(_real(mirror), name) is not children[name]:
                    return None
                vars(mirror)[name] = _Mirror(children[name])
                self._slots.append((children, name))
            mirror = vars(mirror)[name]
        return mirror


def _suits_mirrors(node: fx.Node, called: dict[fx.Node, _Mirror], fetched: dict[fx.Node, _Mirror]) -> bool:
    """Whether `node` lets no mirror escape, and is no function of the user's, which could change a later layer."""
    if node in fetched:  # A mirror puts the real module back only among its own positional arguments.
        return all(user in called and node in user.args for user in node.users)
    if node.op == "call_function":
        return _package_of(node.target) in _STOCK_PACKAGES
    return node.op != "call_module" or node in called


def _add_shortcuts(called: dict[fx.Node, _Mirror], fetched: dict[fx.Node, _Mirror]) -> list[Snapshot]:
    """Give the mirrors their shortcuts, and return the snapshots of those. It is empty if the graph can use none."""
    snapshots = []
    for node, mirror in called.items():
        module, shortcut = _real(mirror), None
        others = tuple(fetched.get(each) if isinstance(each, fx.Node) else None for each in node.args[1:])
        takes_only_modules = others.count(None) == node.args[1:].count(None) and not node.kwargs
        if takes_only_modules and _offers_shortcuts(module):
            shortcut = module.shortcut(*map(_real, others))
        if shortcut:
            mirror._fxquant_shortcuts[others] = shortcut.function
            snapshots.append(shortcut.snapshot)
        elif not _is_known(module):
            return []
    return snapshots


def _package_of(item: Any) -> str:
    return str(getattr(item, "__module__", "")).partition(".")[0]


def _offers_shortcuts(module: nn.Module) -> bool:
    """A subclass of the user's may compute something else."""
    return _package_of(type(module)) == "fxquant" and hasattr(type(module), "shortcut")


def _is_known(root: nn.Module) -> bool:
    """Whether a call runs none of the user's code, which could change a later layer after the snapshot was checked."""
    for module in root.modules():
        cls = type(module)
        is_stock = _package_of(cls) in _STOCK_PACKAGES or row_of(cls.__name__).traits
        writes_weights = vars(module).get("max_norm") is not None
        if (
            not is_stock
            or writes_weights
            or isinstance(module, (Observer, fx.GraphModule))
            or "forward" in vars(module)
        ):
            return False
    return True
