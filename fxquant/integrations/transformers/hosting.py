"""Runs the model's own Python around a graph's layers, for the calls that no one trace can serve."""

import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import GuardError, ModelError, summary
from fxquant.graph.analysis import constant_value, readers
from fxquant.graph.calls import Call
from fxquant.graph.editing import swap_modules
from fxquant.graph.module import Captured, fetch, first_float, join, outside_graphs, shallow_copy
from fxquant.graph.nodes import Assemble, Observer, Wrapper
from fxquant.graph.ops import Op, all_ops
from fxquant.graph.state import ORIGIN, clone, rounding_once
from fxquant.graph.trees import difference, without_caches

_SETTINGS = {"config", "generation_config"}


class Host:
    """The `generate` of a graph whose model has one. It keeps the model's modules for their code alone."""

    def __init__(self, model: nn.Module) -> None:
        """`model` is a working copy that has not been captured."""
        self._code, self._checked = _copy_of_tree(model, {}), ""

    def serve(self, graph: Captured) -> None:
        self.graph = graph
        vars(graph)["generate"] = self
        for path, module in self._code.named_modules():  # the graph's weights are the ones that count
            for name, x in module._parameters.items():
                if x is not None and _held(graph, join(path, name)) is not None:
                    module._parameters[name] = nn.Parameter(x.to("meta"), x.requires_grad)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model()
        with rounding_once(model):
            return model.generate(*args, **kwargs)

    def forward(self, run_graph: Any, *args: Any, **kwargs: Any) -> Any:
        """By the graph, unless it was traced for other arguments."""
        if kwargs.keys() <= inspect.signature(type(self.graph).forward).parameters.keys() or self.graph.is_opaque:
            with suppress(GuardError):
                return run_graph(*args, **kwargs)
        return self.model()(*args, **kwargs)

    def model(self) -> nn.Module:
        """One of the model's own class, which shares the graph's layers and tensors."""
        structure = "".join(f"{op} {op.node.args}" for op in all_ops(self.graph))
        if structure != self._checked and (example := self.graph.example):
            # On a copy, since a trial puts its modules back afterwards, and other threads may be using these.
            if problem := vars(clone(self.graph))["generate"]._difference(example):
                raise ModelError(
                    "this student has no `generate` and no cache, since the model uses some layer's weights without "
                    "calling that layer, as mixtures of experts and state-space models do. It still runs and exports "
                    f"with the example's arguments. Around its layers, the model's own Python gives {problem}"
                )
            self._checked = structure
        return self._assembled()

    def _difference(self, example: Call) -> str | None:
        try:
            sides = self.graph.eval(), self._assembled()
            return difference(*(without_caches(example.dry_run(side)) for side in sides))
        except Exception as error:
            return summary(error)

    def _assembled(self) -> nn.Module:
        result, like = _copy_of_tree(self._code, {}), first_float(self.graph)
        vars(result).update({name: vars(self.graph)[name] for name in _SETTINGS & vars(self.graph).keys()})
        originals = dict(result.named_modules())
        for path, module in originals.items():
            module.training = self.graph.training
            for tensors in (module._parameters, module._buffers):
                for name, x in ((name, x) for name, x in tensors.items() if x is not None):
                    held = _held(self.graph, join(path, name))
                    tensors[name] = held if held is not None else x if x.is_meta else x.to(like.device)
        places = {op.node: (op, _place_of(op, originals)) for op in reversed(all_ops(self.graph)) if _is_made(op)}
        replacing = {node: op for node, (op, path) in places.items() if path}
        before = {node: _steps_before(op, replacing) for node, op in replacing.items()}
        taken = {*replacing, *(step.node for steps in before.values() for step in steps)}
        chains: dict[Any, nn.Module] = {
            places[node][1]: _Chain(before[node], op, _steps_after(op, taken)) for node, op in replacing.items()
        }
        outside = {join(path, name): module for path, name, module in outside_graphs(self.graph)}
        chains |= {path: each for path, each in outside.items() if path in originals and ORIGIN not in vars(each)}
        swap_modules(result, {originals[path]: _in_place_of(originals[path], each) for path, each in chains.items()})
        return result


def host_of(graph: nn.Module) -> Host | None:
    return found if isinstance(found := vars(graph).get("generate"), Host) else None


def has_generate(model: nn.Module) -> bool:
    return callable(getattr(type(model), "generate", None)) and not isinstance(model, Captured)


def _copy_of_tree(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if module not in copies:
        result = copies[module] = shallow_copy(module, type(module), hooks=True)
        children = ((name, child) for name, child in module._modules.items() if child is not None)
        result._modules.update({name: _copy_of_tree(child, copies) for name, child in children})
    return copies[module]


def _held(graph: Captured, path: str) -> Any:
    """None for a tensor that the trace did not read, which the graph has dropped."""
    with suppress(AttributeError):
        return fetch(graph, path)
    return None


def _is_made(op: Op) -> bool:
    """Whether a pass put it in."""
    return op.module is not None and ORIGIN not in vars(op.module) and not isinstance(op.module, (Assemble, Observer))


def _place_of(op: Op, originals: dict[str, nn.Module]) -> str | None:
    """The model's module that it stands for, if any. The table of an embedding's subclass lies below that."""
    outer = op.name.rpartition(".")[0]
    is_table = isinstance(originals.get(outer), nn.Embedding) and hasattr(op.module, "padding_idx")
    return op.name if op.name in originals else outer if is_table else None


def _steps_before(op: Op, layers: dict[fx.Node, Op]) -> list[Op]:
    source = op.at(op.operands[0]) if op.node.args and isinstance(op.operands[0], fx.Node) else None
    return [*_steps_before(source, layers), source] if source and _is_made(source) and source.node not in layers else []


def _steps_after(op: Op, taken: set[fx.Node]) -> list[Op]:
    following = [op.at(node) for node in readers(op.node)]
    is_own = len(following) == 1 and _is_made(following[0]) and following[0].node not in taken
    return [*following, *_steps_after(following[0], taken)] if is_own else []


def _in_place_of(original: nn.Module, replacement: nn.Module) -> nn.Module:
    """A subclass of `nn.Embedding` keeps its own code, which scales the rows or shifts the indices."""
    if type(original) is nn.Embedding or not isinstance(original, nn.Embedding):
        return replacement
    result = shallow_copy(original, type(type(original).__name__, (type(original), _Redirected), {}), hooks=True)
    result.replacement, result.weight = replacement, replacement.weight
    return result


class _Redirected(nn.Embedding):
    replacement: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        return self.replacement(input)


class _Chain(Wrapper):
    """A layer with the steps that passes put around it, in place of the model's module."""

    wraps = "main"

    def __init__(self, before: list[Op], layer: Op, after: list[Op]) -> None:
        super().__init__()
        self.before, self.after = (nn.Sequential(*(op.module for op in steps)) for steps in (before, after))
        self.main = layer.module
        given = [x for x in layer.node.args[1:] if isinstance(x, fx.Node) and x.op == "get_attr"]
        self.told = nn.ModuleList(x for x in constant_value(layer.graph, given) if isinstance(x, nn.Module))

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return self.after(self.main(self.before(x), *self.told, *args, **kwargs))
