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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxquant.errors import summary
from fxquant.graph.arguments import unread_places
from fxquant.graph.calls import Call
from fxquant.graph.dataflow import remove_dead_code
from fxquant.graph.module import OPAQUE, Captured, Scope, postponing_code, shallow_copy
from fxquant.graph.nodes import Assemble, Leaf, Observer
from fxquant.graph.state import frozen, isolated, preserved
from fxquant.graph.train_mode import only_switching, set_mode
from fxquant.graph.trees import LITERALS, Place, describe, leaves, leaves_by_place, map_leaves, map_places, tensors_in
from fxquant.graph.unread import Unread, WasRead
from fxquant.internals.patching import patched
from fxquant.internals.torch import child_dict, forward_hooks, forward_pre_hooks, is_scripted, set_member_dicts
from fxquant.tracing.checkpoints import marking_checkpoints
from fxquant.tracing.recorder import Recorder, versions_of
from fxquant.tracing.shadows import SHADOWS
from fxquant.tracing.symbols import Depends, NeedsShadow, Symbol, Untraceable, plain

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_NO_DEFAULT = inspect.Parameter.empty


def is_leaf(module: nn.Module, extra_types: tuple[type, ...] = ()) -> bool:
    """torch.nn's own childless modules are leaves. A subclass is not: it may compute anything."""
    if isinstance(module, (Leaf, *extra_types)) or is_scripted(module):
        return True
    is_stock = type(module).__module__.startswith("torch.nn.modules.") and "forward" not in vars(module)
    return is_stock and not child_dict(module) and not isinstance(module, _CONTAINERS)


@contextmanager
def intercepted(root: nn.Module, handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of a submodule's forward to `handler(path, module, forward, args, kwargs)`."""

    def wrap(path: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)  # Some models inspect the signatures of their children.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(path, module, forward, args, kwargs)

        return wrapper

    with preserved(root.modules()):
        for path, module in root.named_modules():
            if path and hasattr(module, "forward"):
                vars(module)["forward"] = wrap(path, module, module.forward)
        yield


class Stop(BaseException):
    """Ends a trace early. This is no `Exception`, so that the model cannot swallow it."""


@dataclass
class Tracer:
    """Traces `root`. It is told between attempts which modules to keep whole.

    With `is_model` false, `root` is the child of an opaque module and keeps its class and its hooks.
    """

    root: nn.Module
    is_model: bool
    leaf_types: tuple[type, ...] = ()
    opaque: dict[str, str] = field(default_factory=dict)
    """By path, why a module keeps its Python."""
    kept_whole: set[str] = field(default_factory=set)
    """The paths of further modules to record as one node."""
    active_hooks: list[Any] = field(default_factory=list)
    """The hooks that were seen to change values, and so are traced through."""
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
            run = _Run(self, whole, training)
            known_hooks = len(self.active_hooks)
            hidden = map_places(Unread, call, unread)
            try:
                run.record(hidden, self._shadows)
            except WasRead as read:  # A model may read its targets in train mode alone.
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
            if module in copies or is_scripted(module):
                return copies.get(module, module)
            path = paths[module]
            if path in whole and not isinstance(module, fx.GraphModule):
                result = shallow_copy(module, type(module))  # Its hooks are in the graph now.
                # The children are shared, so that a closure over the original sees them once they are captured.
                set_member_dicts(result, children=child_dict(module))
            else:
                is_called_by_python = not path and not self.is_model
                cls = type(module) if is_called_by_python else Scope
                result = shallow_copy(module, cls, hooks=is_called_by_python)
                for name, child in child_dict(module).items():
                    if child is not None:
                        child_dict(result)[name] = rebuild(child)
            if path in self.opaque:
                vars(result)[OPAQUE] = self.opaque[path]
            return copies.setdefault(module, result)

        tree = rebuild(self.root)
        for name, extra in run.recorder.extras.items():
            if isinstance(extra, Observer):
                hook, watched = extra.watch
                extra.watch = (hook, copies.get(watched, watched))
            if isinstance(extra, Tensor):
                tree.register_buffer(name, extra.detach(), persistent=False)
            else:
                tree.add_module(name, extra.eval())
        stands_for = None if self.is_model or isinstance(self.root, fx.GraphModule) else type(self.root)
        with postponing_code():  # Of the traces in the two modes, only one is ever run.
            graph = Captured.around(tree, run.recorder.graph, stands_for)
            graph.set_example(call)
            remove_dead_code(graph)
        return graph


def _is_compiling_while(recorder: Recorder) -> Callable[[], bool]:
    """A `torch.compiler.is_compiling` that says yes while `recorder` records. Other threads get the true answer."""
    tracing_thread = threading.get_ident()
    usual = torch.compiler.is_compiling

    def is_compiling() -> bool:
        if threading.get_ident() != tracing_thread:
            return usual()
        return not recorder.is_paused

    return is_compiling


def _contents(arguments: Any) -> tuple[str, list[int]]:
    """A value that changes when code edits one of the containers in `arguments`."""
    return describe(arguments), [id(tensor) for tensor in tensors_in(arguments)]


def _python_randomness() -> Any:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), key.tobytes(), position  # type: ignore[attr-defined]


class _Input(NamedTuple):
    name: str
    value: Any
    default: Any = _NO_DEFAULT


def _inputs_of(forward: Callable[..., Any], call: Call) -> list[_Input]:
    """The parameters of `forward` with their values in `call`. Each item of `*args` and `**kwargs` is a parameter."""
    signature = inspect.signature(forward)
    try:
        given = signature.bind(*call.args, **call.kwargs).arguments
    except TypeError as error:
        raise Untraceable("", "its hooks change its arguments") from error
    inputs = []
    for name, parameter in signature.parameters.items():
        default = parameter.default if isinstance(parameter.default, LITERALS) else _NO_DEFAULT
        if parameter.kind is parameter.VAR_POSITIONAL:
            inputs += [_Input(f"{name}_{index}", value) for index, value in enumerate(given.get(name, ()))]
        elif parameter.kind is parameter.VAR_KEYWORD:
            inputs += [_Input(key, value) for key, value in given.get(name, {}).items()]
        elif name in given or default is not _NO_DEFAULT:
            inputs.append(_Input(name, given.get(name, default), default))
    return inputs


class _Run:
    """One attempt at a trace. The modules at the paths `whole` become one node each."""

    def __init__(self, tracer: Tracer, whole: Collection[str], training: bool) -> None:
        self.tracer, self.whole, self.training = tracer, whole, training
        self.recorder = Recorder(tracer.root, training, tracer.unequal_at)
        self._awaited = Counter(tracer.awaited)
        self._awaited_results: list[Tensor] = []
        self._randomness = None

    def record(self, call: Call, shadows: list[NeedsShadow]) -> None:
        root, recorder = self.tracer.root, self.recorder
        call = call.copy()
        self._declare_inputs(call)
        before = _contents(call)
        with isolated(seed=0), torch.enable_grad(), intercepted(root, self._call_module), ExitStack() as stack:
            # Libraries skip their checks of tensor values when they are told that a graph is being made.
            stack.enter_context(patched(torch.compiler, "is_compiling", _is_compiling_while(recorder)))
            for shadow in shadows:
                shadow.namespace[shadow.name] = SHADOWS[shadow.name]
                stack.callback(shadow.namespace.pop, shadow.name)
            stack.enter_context(frozen(root))
            stack.enter_context(marking_checkpoints(recorder.graph))
            self._prepare_modules()
            self._randomness = _python_randomness()
            try:
                with recorder:
                    result = self._traced(root if self.tracer.is_model else root.forward, call.args, call.kwargs)
            except Stop:
                result = self._awaited_results
            except Exception as error:
                raise Untraceable(recorder.path, f"tracing it raised {summary(error)}") from error
        if _contents(call) != before:
            raise Untraceable("", "it changes the containers that it is given")
        recorder.node("output", "output", (self._as_argument(result),))

    def _prepare_modules(self) -> None:
        set_mode(self.tracer.root, self.training)
        for path, module in self.tracer.root.named_modules():
            if path in self.whole:
                with only_switching(module):
                    nn.Module.train(module, False)  # A whole module follows the mode by itself.
            for when, hooks in {"before": forward_pre_hooks(module), "after": forward_hooks(module)}.items():
                for index, (key, hook) in enumerate(list(hooks.items())):
                    hooks[key] = functools.partial(self._call_hook, hook, (when, index))

    def _declare_inputs(self, call: Call) -> None:
        """Give the graph the signature of the model's forward, under guards on all that was not a tensor."""
        inputs = _inputs_of(self.tracer.root.forward, call)
        placeholders = []
        defaults: tuple[Any, ...] = ()
        for name, value, default in inputs:
            is_known = all(isinstance(leaf, (Tensor, Unread, type, *LITERALS)) for leaf in leaves(value))
            if not is_known or not name.isidentifier() or keyword.iskeyword(name):
                raise Untraceable("", f"its argument {name!r} is neither tensors nor plain values")
            if default is not _NO_DEFAULT:
                defaults = (default,)
            elif defaults:  # In Python, a parameter needs a default if an earlier one has a default.
                defaults = (Ellipsis,)
            placeholders.append(self.recorder.node("placeholder", name, defaults))
        for node, (name, value, _) in zip(placeholders, inputs, strict=True):
            self.recorder.pair_checked(value, node, Depends.VALUES, f"argument `{name}`")

    def _is_computed(self, leaf: Any) -> bool:
        return isinstance(leaf, (Tensor, Symbol)) or self.recorder.is_given(leaf)

    def _as_argument(self, value: Any) -> Any:
        """A nested value as a node can take it. An object of the model's own class is rebuilt by an `Assemble`."""
        if self.recorder.is_given(value):
            return self.recorder.source_of(value)
        if type(value) is torch.Size:
            return self.recorder.node("call_function", torch.Size, (tuple(value),))
        if type(value) in (tuple, list):
            return type(value)(self._as_argument(item) for item in value)
        if type(value) is dict:
            return {key: self._as_argument(item) for key, item in value.items()}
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
        if _python_randomness() != self._randomness:  # The number drawn would be frozen into the graph.
            raise Untraceable(self.recorder.path, "it draws random numbers in Python or NumPy")
        return result

    def _call_module(self, path: str, _: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.recorder.is_paused:
            return forward(*args, **kwargs)
        result = self._result_of_module(path, forward, args, kwargs)
        if path in self._awaited:
            self._awaited_results += tensors_in(result)
            self._awaited -= Counter([path])
            if not self._awaited:
                raise Stop
        return result

    def _result_of_module(self, path: str, forward: Any, args: Any, kwargs: Any) -> Any:
        recorder = self.recorder
        if path not in self.whole:
            caller = recorder.path
            recorder.path = path
            result = self._traced(forward, args, kwargs)
            recorder.path = caller  # A failure skips this line, so that the blame stays with the module.
            return result
        with recorder.paused():
            if not torch.is_grad_enabled():
                raise recorder.refuse("uses no_grad or a custom autograd function")
            node = recorder.node("call_module", path, self._as_argument(args), self._as_argument(kwargs))
            inputs = tensors_in((args, kwargs))
            versions = versions_of(inputs)
            depends = max(recorder.depends((args, kwargs)), Depends.VALUES)
            real_args, real_kwargs = map_leaves(plain, (args, kwargs))
            has_only_tensors = all(isinstance(x, Tensor) for x in (*real_args, *real_kwargs.values()))
            before = None if has_only_tensors else _contents((real_args, real_kwargs))
            result = recorder.finish(node, inputs, versions, forward(*real_args, **real_kwargs), depends)
            if before and _contents((real_args, real_kwargs)) != before:  # A graph would hand the module copies.
                raise Untraceable(recorder.path, f"it hands `{path}` containers, which `{path}` changes")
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
            self.recorder.node("call_module", name, self._as_argument(arguments))
            versions = versions_of(tensors_in(arguments))
            result = hook(module, *arguments)
            if result is not None or versions != versions_of(tensors_in(arguments)):
                self.tracer.active_hooks.append(hook)
        return result
