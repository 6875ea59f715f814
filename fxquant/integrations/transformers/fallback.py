"""Runs the model's own Python around a graph's layers, for the calls that no one trace can serve."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import GuardError, ModelError, summary
from fxquant.graph.analysis import constant_value
from fxquant.graph.calls import Call
from fxquant.graph.comparing import difference
from fxquant.graph.copying import clone
from fxquant.graph.dataflow import readers
from fxquant.graph.editing import swap_modules
from fxquant.graph.layers import WEIGHTED
from fxquant.graph.module import FALLBACK, Captured, fetch, first_float, join, outside_graphs, shallow_copy
from fxquant.graph.nodes import Assemble, Observer, Wrapper, guard
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import ORIGIN, rounding_once
from fxquant.graph.trees import without_caches
from fxquant.integrations.transformers.preparing import is_of_transformers
from fxquant.internals.torch import buffer_dict, child_dict, is_scripted, parameter_dict

_SETTINGS = {"config", "generation_config"}
"""The user may replace these attributes of the student, and the model's Python must then see the new values."""
_DESCRIPTIONS = ("can_generate", "main_input_name", "base_model_prefix", "input_modalities", "output_modalities")
"""`transformers.pipeline` reads these from the model's class."""


class PythonFallback:
    """Lets a graph be used as its model is: with other arguments, in a pipeline, and for `generate`.

    It keeps the model's modules for their code alone.
    """

    SUPPLIED = frozenset({"device", "dtype", *_DESCRIPTIONS})
    """The attributes that the graph gets from `supply`."""

    def __init__(self, model: nn.Module) -> None:
        """`model` is a working copy that has not been captured."""
        self._code = _copy_of_tree(model, {})
        self._checked_structure = ""

    def attach(self, graph: Captured) -> None:
        """Serve `graph`, and become its `generate` if the model has one."""
        self.graph = graph
        vars(graph)[FALLBACK] = self
        if has_generate(self._code):
            vars(graph)["generate"] = self
        if is_of_transformers(self._code):  # A pipeline tells what a model does by the name of its class.
            type(graph).__name__ = type(self._code).__name__
        for path, module in self._code.named_modules():  # Only the graph's weights count, so these can be freed.
            parameters = parameter_dict(module)
            for name, x in parameters.items():
                if x is not None and _held(graph, join(path, name)) is not None:
                    parameters[name] = nn.Parameter(x.to("meta"), x.requires_grad)

    def supply(self, name: str) -> Any:
        return getattr(self._code if name in _DESCRIPTIONS else first_float(self.graph), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model()
        with rounding_once(model):
            return model.generate(*args, **kwargs)

    def forward(self, run_graph: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the graph, or the model's Python if the graph was traced for other arguments."""
        generates = has_generate(self._code)
        if not generates and torch.compiler.is_compiling():  # An export must hold the graph, or say why it cannot.
            return run_graph(*args, **kwargs)
        unknown = set() if self.graph.is_opaque else kwargs.keys() - _parameter_names(type(self.graph).forward)
        try:
            guard(not unknown, f"the graph was captured without the arguments {sorted(unknown)}; capture it again")
            return run_graph(*args, **kwargs)
        except GuardError as error:
            refusal = error
        try:
            model = self.model()
        except ModelError:
            if generates:
                raise
            raise refusal from None
        return model(*args, **kwargs)

    def model(self) -> nn.Module:
        """A module of the model's own class, which shares the graph's layers and tensors.

        Each call builds a new one. So it follows every change to the student, and threads never share its state.
        """
        structure = "".join(f"{op} {op.node.args}" for op in all_ops(self.graph))
        if structure != self._checked_structure and (example := self.graph.example):
            # A trial puts its modules back afterwards. It runs on a copy, since other threads may be using these.
            copy: PythonFallback = vars(clone(self.graph))[FALLBACK]
            problem = copy._difference(example)
            if problem:
                raise ModelError(
                    "this student has no `generate` and no cache, since the model uses some layer's weights without "
                    "calling that layer, as state-space models do, or a pass merged layers, "
                    "dropped a block or replaced a function. It still runs and exports with the example's arguments. "
                    f"Around its layers, the model's own Python gives {problem}"
                )
            self._checked_structure = structure
        return self._assembled()

    def _difference(self, example: Call) -> str | None:
        try:
            self.graph.eval()
            assembled = self._assembled()
            with rounding_once(self.graph):
                expected = without_caches(example.dry_run(self.graph))
                return difference(expected, without_caches(example.dry_run(assembled)))
        except Exception as error:
            return summary(error)

    def _assembled(self) -> nn.Module:
        result = self.model_with_own_layers()
        originals = dict(result.named_modules())
        replacements = self._replacements(originals)
        swap_modules(result, {originals[path]: _in_place_of(originals[path], x) for path, x in replacements.items()})
        return result

    def model_with_own_layers(self) -> nn.Module:
        """The model's modules as they were before any pass, around the graph's tensors."""
        result = _copy_of_tree(self._code, {})
        vars(result).update({name: vars(self.graph)[name] for name in _SETTINGS & vars(self.graph).keys()})
        self._share_tensors(dict(result.named_modules()))
        return result

    def _share_tensors(self, originals: dict[str, nn.Module]) -> None:
        """Give the model's modules the graph's mode, tensors and device."""
        device = first_float(self.graph).device
        for path, module in originals.items():
            module.training = self.graph.training
            for tensors in (parameter_dict(module), buffer_dict(module)):
                for name, x in tensors.items():
                    if x is None:
                        continue
                    held = _held(self.graph, join(path, name))
                    if held is not None:
                        tensors[name] = held
                    elif x.is_meta:  # No output needs it, as with T5's `shared`, but `model.device` may ask it.
                        stand_in = x.new_zeros((), device=device).expand(x.shape)
                        tensors[name] = nn.Parameter(stand_in, requires_grad=False)
                    else:
                        tensors[name] = x.to(device)

    def _replacements(self, originals: dict[str, nn.Module]) -> dict[str, nn.Module]:
        """By the path of each module of the model's that a pass replaced, what the student runs there."""
        added = [op for op in reversed(all_ops(self.graph)) if _is_added_by_pass(op)]
        paths = {op.node: _replaced_path(op, originals) for op in added}
        layers = {op.node: op for op in added if paths[op.node]}
        before = {node: _steps_before(op, layers) for node, op in layers.items()}
        taken = {*layers, *(step.node for steps in before.values() for step in steps)}
        found: dict[str, nn.Module] = {
            paths[node]: _Chain(before[node], op, _steps_after(op, taken)) for node, op in layers.items()
        }
        for opaque_path, name, module in outside_graphs(self.graph):
            path = join(opaque_path, name)
            if path in originals and ORIGIN not in vars(module):
                found[path] = module
        return found


def python_of(graph: nn.Module) -> PythonFallback | None:
    return vars(graph).get(FALLBACK)


def fallback_of(graph: nn.Module) -> PythonFallback | None:
    """As `python_of`, but only for a model that generates."""
    return python_of(graph) if "generate" in vars(graph) else None


def hand_over_generate(old: Captured, new: Captured) -> None:
    """Give `new`, which a pass has built in place of `old`, the `generate` and the settings that fx left behind."""
    fallback = python_of(old)
    if fallback is None or python_of(new) is not None:
        return
    for name in _SETTINGS & vars(old).keys():
        vars(new).setdefault(name, vars(old)[name])
    PythonFallback(fallback.model_with_own_layers()).attach(new)


def needs_fallback(model: nn.Module) -> bool:
    return has_generate(model) or (is_of_transformers(model) and not isinstance(model, Captured))


def has_generate(model: nn.Module) -> bool:
    return callable(getattr(type(model), "generate", None)) and not isinstance(model, Captured)


@functools.lru_cache(16)  # The cache is bounded, since each recompilation of a graph makes a new function.
def _parameter_names(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _copy_of_tree(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """New modules that share the tensors of the old."""
    if is_scripted(module):
        return module
    if module not in copies:
        copies[module] = shallow_copy(module, type(module), hooks=True)
        for name, child in child_dict(module).items():
            if child is not None:
                child_dict(copies[module])[name] = _copy_of_tree(child, copies)
    return copies[module]


def _held(graph: Captured, path: str) -> Any:
    """The graph's tensor at `path`, or None if the trace did not read the tensor and so the graph has dropped it."""
    with suppress(AttributeError):
        return fetch(graph, path)
    return None


def _is_added_by_pass(op: Op) -> bool:
    return op.module is not None and ORIGIN not in vars(op.module) and not isinstance(op.module, (Assemble, Observer))


def _replaced_path(op: Op, originals: dict[str, nn.Module]) -> str:
    """The path of the model's module that `op` replaces, or "" if it replaces none."""
    if op.name in originals:
        return op.name
    # A subclass of nn.Embedding is traced through, so its quantized embedding lies one level below it.
    outer = op.name.rpartition(".")[0]
    is_embedding = isinstance(originals.get(outer), nn.Embedding) and hasattr(op.module, "padding_idx")
    # A layer that a pass has split lies in parts below its path. The last part takes its place, behind the others.
    is_part = isinstance(originals.get(outer), WEIGHTED) and _is_layer(op)
    return outer if is_embedding or (is_part and not _leads_to_part_of(op, outer)) else ""


def _is_layer(op: Op) -> bool:
    return op.is_layer or op.kind == "quant_layer"


def _leads_to_part_of(op: Op, path: str) -> bool:
    """Whether the result of `op` goes to a layer below `path`, by way of modules that passes added."""
    added = filter(_is_added_by_pass, op.readers)
    return any(each.name.startswith(f"{path}.") if _is_layer(each) else _leads_to_part_of(each, path) for each in added)


def _steps_before(op: Op, layers: dict[fx.Node, Op]) -> list[Op]:
    """The modules that passes put on the input of `op`, in the order in which they run."""
    if not op.node.args or not isinstance(op.operands[0], fx.Node):
        return []
    source = op.at(op.operands[0])
    if not _is_added_by_pass(source) or source.node in layers:
        return []
    return [*_steps_before(source, layers), source]


def _steps_after(op: Op, taken: set[fx.Node]) -> list[Op]:
    """The modules that passes put on the output of `op`, unless a later layer has `taken` them."""
    following = [op.at(node) for node in readers(op.node)]
    if len(following) != 1 or not _is_added_by_pass(following[0]) or following[0].node in taken:
        return []
    return [following[0], *_steps_after(following[0], taken)]


def _in_place_of(original: nn.Module, replacement: nn.Module) -> nn.Module:
    """A subclass of `nn.Embedding` keeps its own code, which scales the rows or shifts the indices."""
    if type(original) is nn.Embedding or not isinstance(original, nn.Embedding):
        return replacement
    cls = type(type(original).__name__, (type(original), _Redirected), {})
    result = shallow_copy(original, cls, hooks=True)
    result.replacement = replacement
    result.weight = replacement.weight
    return result


class _Redirected(nn.Embedding):
    """As a further base class, this receives the subclass's call of `super().forward`."""

    replacement: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.replacement(input)


class _Chain(Wrapper):
    """A layer with the steps that passes put around it, in place of the model's module."""

    wraps = "main"

    def __init__(self, before: list[Op], layer: Op, after: list[Op]) -> None:
        super().__init__()
        self.before = nn.Sequential(*(_Chain([], op, []) if _is_layer(op) else op.module for op in before))
        self.after = nn.Sequential(*(op.module for op in after))
        self.main = layer.module
        given = [x for x in layer.node.args[1:] if isinstance(x, fx.Node) and x.op == "get_attr"]
        self.module_arguments = nn.ModuleList(x for x in constant_value(layer.graph, given) if isinstance(x, nn.Module))

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.after(self.main(self.before(x), *self.module_arguments, *args, **kwargs))
