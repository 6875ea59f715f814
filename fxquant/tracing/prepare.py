"""The private copy of a model that capture works on, and the calls that it is checked on."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fxquant.graph.batch_axes import leading_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.state import clone, isolated, own_attributes, preserved, require_module, unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import LITERALS, describe, difference, leaves


def working_copy(model: nn.Module) -> nn.Module:
    require_module(model)
    result = clone(unwrap(model))
    for module in list(result.modules()):
        vars(module).pop("_compiled_call_impl", None)
        if not isinstance(module, torch.jit.ScriptModule):
            module._modules.update(
                {name: unwrap(child) for name, child in module._modules.items() if child is not None}
            )
    return set_mode(result, False)


def bake_weights(model: nn.Module) -> None:
    """Replace parametrized and pruned weights by their effective values."""
    for module in list(model.modules()):
        if parametrize.is_parametrized(module):
            # Not remove_parametrizations: it edits a class that the caller's model shares with this copy.
            values = {name: getattr(module, name).detach().clone() for name in module.parametrizations}  # type: ignore[union-attr]
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for name, value in values.items():
                module.register_parameter(name, nn.Parameter(value))
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
            elif isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(module, hook.name)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(module, hook.name)


def probes(model: nn.Module, example: Call, axes: BatchAxes | None, more: list[Call]) -> list[Call]:
    """Calls like the example that the model accepts: other values, at other batch sizes and at its own."""
    with isolated(seed=0):
        if axes:
            size = example.batch_size(axes)
            calls = [example.resized(axes, other).perturbed() for other in (1, 2, 3, 5) if other != size]
            calls.append(example.resized(axes, min(size, 2)).perturbed(-1.0))
            if (leading := leading_axes(example)) != axes and 0 in leading:  # time, if the batch comes second
                calls.append(example.resized(leading, example.batch_size(leading) + 1).perturbed())
            fitting = [call for call in more if describe(call) == describe(example) and call.batch_size(axes) > 4]
            more = [call.resized(axes, 4) if any(call is other for other in fitting) else call for call in more]
        else:  # a batch may also be a list of tensors
            doubled = tuple(value * 2 if isinstance(value, list) else value for value in example.args)
            calls = [Call(doubled, example.kwargs).perturbed(), example.perturbed(-1.0)]
    return [call for call in calls + more if call.is_accepted_by(model)]


def stateful_modules(root: nn.Module, call: Call) -> list[str]:
    """Modules that a second call leaves otherwise than the first did. A cache is not state in this sense."""

    def snapshot() -> dict[str, list[Any]]:
        return {
            path: [
                leaf.clone() if isinstance(leaf, Tensor) else leaf
                for leaf in leaves([own_attributes(module), dict(module.named_buffers(recurse=False))])
                if isinstance(leaf, (Tensor, *LITERALS)) and not isinstance(leaf, nn.Parameter)
            ]
            for path, module in root.named_modules()
            if not isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule))
        }

    with isolated(seed=0), preserved(root.modules()), torch.no_grad():
        other = call.perturbed()
        second = other if other.is_accepted_by(root) else call
        call.on(root)
        before = snapshot()
        try:
            second.on(root)
        except Exception:
            return [""]
        return [path for path, state in snapshot().items() if difference(before.get(path), state, 0)]
