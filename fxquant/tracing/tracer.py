"""One trace of one module: its inputs, the modules and hooks it calls, and its result."""

import functools
import inspect
import keyword
import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxquant.errors import summary
from fxquant.graph.analysis import remove_dead_code
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import Call
from fxquant.graph.module import OPAQUE, Captured, Scope, shallow_copy
from fxquant.graph.nodes import Assemble, Leaf, Observer
from fxquant.graph.state import frozen, isolated, preserved
from fxquant.graph.train_mode import only_switching, set_mode
from fxquant.graph.trees import LITERALS, Place, describe, leaves, leaves_by_place, map_leaves, map_places, tensors_in
from fxquant.graph.unread import Unread, WasRead
from fxquant.tracing.recorder import Recorder
from fxquant.tracing.symbols import SHADOWS, Depends, NeedsShadow, Symbol, Untraceable, plain

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def is_leaf(module: nn.Module, extra_types: tuple[type, ...] = ()) -> bool:
    """torch.nn's own childless modules are leaves. A subclass is not: it may compute anything."""
    if isinstance(module, (Leaf, torch.jit.ScriptModule, *extra_types)):
        return True
    is_stock = type(module).__module__.startswith("torch.nn.modules.") and "forward" not in vars(module)
    return is_stock and not module._modules and not isinstance(module, _CONTAINERS)


@contextmanager
def intercepted(root: nn.Module, handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of a submodule's forward to `handler(path, module, forward, args, kwargs)`."""

    def wrap(path: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)  # some models inspect the signatures of their children
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(path, module, forward, args, kwargs)

        return wrapper

    with preserved(root.modules()):
        for path, module in root.named_modules():
            if path and hasattr(module, "forward"):
                vars(module)["forward"] = wrap(path, module, module.forward)
        yield


class Stop(BaseException):
    """Ends a trace early. Not an Exception, so that the model cannot swallow it."""


@dataclass
class Tracer:
    """Traces `root`. It is told between attempts which modules to keep whole.

    With `is_model` false, `root` is the child of an opaque module and keeps its class and its hooks.
    """

    root: nn.Module
    is_model: bool
    leaf_types: tuple[type, ...] = ()
    opaque: dict[str, str] = field(default_factory=dict)
    kept_whole: set[str] = field(default_factory=set)
    active_hooks: list[Any] = field(default_factory=list)
    unequal_at: set[str] = field(default_factory=set)
    """Source lines at which equal sizes are sent the way of unequal ones."""
    awaited: Counter[str] = field(default_factory=Counter)
    """If there are any, the trace ends once these modules have returned so many times, and gives their tensors."""
    _shadows: list[NeedsShadow] = field(default_factory=list)
    _unread: list[Place] | None = None
    """The parts of the call that the graph needs no guard on."""

    def trace(self, call: Call, training: bool = False) -> Captured:
        whole = {path for path, module in self.root.named_modules() if path and is_leaf(module, self.leaf_types)}
        whole |= self.kept_whole | set(self.opaque)
        if self._unread is None:
            self._unread = unread_places(self.root, call, None if self.is_model else self.root.forward)
        unread = self._unread
        while True:
            run, known_hooks = _Run(self, whole, training), len(self.active_hooks)
            hidden = map_places(Unread, call, unread)
            try:
                run.record(hidden, self._shadows)
            except WasRead as read:  # as a target is, in train mode alone
                found = leaves_by_place(hidden)
                unread = [place for place in unread if found[place] is not read.argument]
                continue
            except NeedsShadow as shadow:
                self._shadows.append(shadow)
                continue
            if len(self.active_hooks) == known_hooks:
                return self._build(run, whole, call)

    def _build(self, run: "_Run", whole: Collection[str], call: Call) -> Captured:
        copies: dict[nn.Module, nn.Module] = {}
        paths = {module: path for path, module in self.root.named_modules()}

        def rebuild(module: nn.Module) -> nn.Module:
            if module in copies or isinstance(module, torch.jit.ScriptModule):
                return copies.get(module, module)
            path = paths[module]
            if path in whole and not isinstance(module, fx.GraphModule):
                result = shallow_copy(module, type(module))  # its hooks are in the graph now
                result._modules = module._modules  # closures over the original see captured children too
            else:
                result = shallow_copy(
                    module, Scope if path or self.is_model else type(module), hooks=not path and not self.is_model
                )
                result._modules.update(
                    {name: rebuild(child) for name, child in module._modules.items() if child is not None}
                )
            if path in self.opaque:
                vars(result)[OPAQUE] = self.opaque[path]
            return copies.setdefault(module, result)

        tree = rebuild(self.root)
        for name, extra in run.recorder.extras.items():
            if isinstance(extra, Observer):
                extra.watch = (extra.watch[0], copies.get(extra.watch[1], extra.watch[1]))
            if isinstance(extra, Tensor):
                tree.register_buffer(name, extra.detach(), persistent=False)
            else:
                tree.add_module(name, extra.eval())
        stands_for = None if self.is_model or isinstance(self.root, fx.GraphModule) else type(self.root)
        graph = Captured.around(tree, run.recorder.graph, stands_for)
        graph.set_example(call)
        remove_dead_code(graph)
        graph.recompile()
        return graph


def _while_recording(recorder: Recorder) -> Callable[[], bool]:
    """Other threads get the true answer."""
    owner, usual = threading.get_ident(), torch.compiler.is_compiling
    return lambda: not recorder.is_paused if threading.get_ident() == owner else usual()


def _contents(arguments: Any) -> tuple[str, list[int]]:
    return describe(arguments), [id(tensor) for tensor in tensors_in(arguments)]


def _python_randomness() -> Any:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key.tobytes(), position  # type: ignore[attr-defined]


class _Run:
    def __init__(self, tracer: Tracer, whole: Collection[str], training: bool) -> None:
        self.tracer, self.whole, self.training = tracer, whole, training
        self.recorder = Recorder(tracer.root, training, tracer.unequal_at)
        self._awaited, self._kept = Counter(tracer.awaited), list[Any]()
        self._randomness = None

    def record(self, call: Call, shadows: list[NeedsShadow]) -> None:
        root, recorder, call = self.tracer.root, self.recorder, call.copy()
        self._declare_inputs(call)
        before = _contents(call)
        with ExitStack() as stack:
            for context in (isolated(seed=0), torch.enable_grad(), intercepted(root, self._call_module)):
                stack.enter_context(context)
            # Libraries skip their checks of tensor values when they are told that a graph is being made.
            stack.enter_context(mock.patch.object(torch.compiler, "is_compiling", _while_recording(recorder)))
            for shadow in shadows:
                shadow.namespace[shadow.name] = SHADOWS[shadow.name]
                stack.callback(shadow.namespace.pop, shadow.name)
            stack.enter_context(frozen(root))
            self._prepare_modules()
            self._randomness = _python_randomness()
            try:
                with recorder:
                    result = self._traced(root if self.tracer.is_model else root.forward, call.args, call.kwargs)
            except Stop:
                result = self._kept
            except Exception as error:
                raise Untraceable(recorder.path, f"tracing it raised {summary(error)}") from error
        if _contents(call) != before:
            raise Untraceable("", "it changes the containers that it is given")
        recorder.node("output", "output", (self._result(result),))

    def _prepare_modules(self) -> None:
        set_mode(self.tracer.root, self.training)
        for path, module in self.tracer.root.named_modules():
            if path in self.whole:
                with only_switching(module):
                    nn.Module.train(module, False)  # a whole module follows the mode by itself
            for when, hooks in {"before": module._forward_pre_hooks, "after": module._forward_hooks}.items():
                for index, (key, hook) in enumerate(list(hooks.items())):
                    hooks[key] = functools.partial(self._call_hook, hook, (when, index))

    def _declare_inputs(self, call: Call) -> None:
        """Give the graph the signature of the model's forward, under guards on all that was not a tensor."""
        signature = inspect.signature(self.tracer.root.forward)
        try:
            given = signature.bind(*call.args, **call.kwargs).arguments
        except TypeError as error:
            raise Untraceable("", "its hooks change its arguments") from error
        empty = inspect.Parameter.empty
        declared: list[tuple[str, Any, Any]] = []
        for name, parameter in signature.parameters.items():
            default = parameter.default if isinstance(parameter.default, LITERALS) else empty
            if parameter.kind is parameter.VAR_POSITIONAL:
                declared += [(f"{name}_{index}", value, empty) for index, value in enumerate(given.get(name, ()))]
            elif parameter.kind is parameter.VAR_KEYWORD:
                declared += [(key, value, empty) for key, value in given.get(name, {}).items()]
            elif name in given or default is not empty:
                declared.append((name, given.get(name, default), default))
        placeholders, defaults = [], ()
        for name, value, default in declared:
            is_known = all(isinstance(leaf, (Tensor, Unread, type, *LITERALS)) for leaf in leaves(value))
            if not is_known or not name.isidentifier() or keyword.iskeyword(name):
                raise Untraceable("", f"its argument {name!r} is neither tensors nor plain values")
            defaults = (default,) if default is not empty else defaults and (Ellipsis,)  # type: ignore[assignment]
            placeholders.append(self.recorder.node("placeholder", name, defaults))
        for node, (name, value, _) in zip(placeholders, declared, strict=True):
            self.recorder.pair_checked(value, node, Depends.VALUES, f"argument `{name}`")

    def _is_computed(self, leaf: Any) -> bool:
        return isinstance(leaf, (Tensor, Symbol)) or self.recorder.is_given(leaf)

    def _result(self, value: Any) -> Any:
        if self.recorder.is_given(value):
            return self.recorder.source_of(value)
        if type(value) is torch.Size:
            return self.recorder.node("call_function", torch.Size, (tuple(value),))
        if type(value) in (tuple, list):
            return type(value)(self._result(item) for item in value)
        if type(value) is dict:
            return {key: self._result(item) for key, item in value.items()}
        if isinstance(value, (Tensor, Leaf, *LITERALS)):
            return value
        computed = [leaf for leaf in leaves(value) if self._is_computed(leaf)]
        sources = tuple(self.recorder.source_of(leaf) if self.recorder.is_given(leaf) else leaf for leaf in computed)
        template = map_leaves(lambda leaf: torch.empty(0) if self._is_computed(leaf) else leaf, value)
        if any(not isinstance(leaf, (Tensor, type, *LITERALS)) for leaf in leaves(template)):
            raise Untraceable("", f"it returns a {type(value).__name__}, which a graph cannot rebuild")
        return self.recorder.node("call_module", self.recorder.add_extra("assemble", Assemble(template)), sources)

    def _traced(self, forward: Any, args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if _python_randomness() != self._randomness:  # the number drawn would be frozen into the graph
            raise Untraceable(self.recorder.path, "it draws random numbers in Python or NumPy")
        return result

    def _call_module(self, path: str, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.recorder.is_paused:
            return forward(*args, **kwargs)
        result = self._result_of_module(path, forward, args, kwargs)
        if path in self._awaited:
            self._kept += tensors_in(result)
            self._awaited -= Counter([path])
            if not self._awaited:
                raise Stop
        return result

    def _result_of_module(self, path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if path not in self.whole:
            caller, recorder.path = recorder.path, path
            result = self._traced(forward, args, kwargs)
            recorder.path = caller  # not restored on failure, so that the blame stays here
            return result
        with recorder.paused():
            if not torch.is_grad_enabled():
                raise recorder.refuse("uses no_grad or a custom autograd function")
            node = recorder.node("call_module", path, *map(self._result, (args, kwargs)))
            inputs, depends = tensors_in((args, kwargs)), max(recorder.depends((args, kwargs)), Depends.VALUES)
            versions = [tensor._version for tensor in inputs]
            real_args, real_kwargs = map_leaves(plain, (args, kwargs))
            before = _contents(given := (real_args, real_kwargs))
            result = recorder.finish(node, inputs, versions, forward(*real_args, **real_kwargs), depends)
            if _contents(given) != before:  # a graph would hand it copies
                raise Untraceable(recorder.path, f"it hands `{path}` containers that this changes")
            self._randomness = _python_randomness()
            if isinstance(result, Tensor) or result is None:
                recorder.pair(result, node, depends)
            else:
                recorder.pair_checked(result, node, depends, f"the result of `{path}`")
        return result

    def _call_hook(self, hook: Any, place: tuple[str, int], module: nn.Module, *arguments: Any) -> Any:
        """A hook is taken to only watch, and becomes a node. Once it is seen to change values, it is traced."""
        if self.recorder.is_paused or hook in self.tracer.active_hooks:
            return hook(module, *arguments)
        with self.recorder.paused():
            name = self.recorder.add_extra("hook", Observer(hook, module, place))
            self.recorder.node("call_module", name, self._result(arguments))
            versions = [tensor._version for tensor in tensors_in(arguments)]
            result = hook(module, *arguments)
            if result is not None or versions != [tensor._version for tensor in tensors_in(arguments)]:
                self.tracer.active_hooks.append(hook)
        return result
