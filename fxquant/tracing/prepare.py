"""The private copy of a model that capture works on, and the calls that it is checked on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle

from fxquant.errors import unless_out_of_memory
from fxquant.graph.batch_axes import leading_axes
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.copying import clone
from fxquant.graph.state import isolated, own_attributes, preserved, require_module, unwrap
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import LITERALS, describe, leaves
from fxquant.integrations.peft.merging import with_adapters_merged
from fxquant.integrations.transformers.expert_loops import unroll_expert_loops
from fxquant.integrations.transformers.experts import separate_experts
from fxquant.integrations.transformers.preparing import drop_unused_cache
from fxquant.internals.patching import holding
from fxquant.internals.torch import child_dict, forward_pre_hooks, is_scripted, pruned_tensor_name, undo_compile
from fxquant.tracing.programs import as_module

_PROBED_BATCH_SIZES = (1, 2, 3, 5)
"""Small batches run quickly, and with several it is unlikely that a wrong reshape happens to fit them all."""
_MAX_BATCH_SIZE = 4
"""A further input is there for its other sizes or its values, so its batch is cut to save time."""
_KEEPS_MODULES: ContextVar[bool] = ContextVar("keeps_modules", default=False)


class Case(NamedTuple):
    """A call, and what the module's own Python gives for it."""

    call: Call
    result: Any


def working_copy(model: nn.Module) -> nn.Module:
    """A `plain_copy` with its adapters merged, its experts as ordinary layers, and no cache unless it generates."""
    result = plain_copy(model)
    if _KEEPS_MODULES.get():
        return result
    result = with_adapters_merged(result)
    separate_experts(result)
    unroll_expert_loops(result)
    drop_unused_cache(result)
    return result


@contextmanager
def keeping_modules() -> Iterator[None]:
    """Inside, a `working_copy` is a `plain_copy`. Students up to format 7 were made from such a copy."""
    with holding(_KEEPS_MODULES, True):
        yield


def plain_copy(model: nn.Module) -> nn.Module:
    """A copy in eval mode, without the wrappers of DDP and `torch.compile` and with no ATen program, at any depth."""
    require_module(model)
    result = clone(as_module(unwrap(model)))
    for module in list(result.modules()):
        undo_compile(module)
        _keep_handles_copyable(module)
        if not is_scripted(module):
            children = child_dict(module)
            children.update({name: as_module(unwrap(child)) for name, child in children.items() if child is not None})
    return set_mode(result, False)


def _keep_handles_copyable(module: nn.Module) -> None:
    """torch cannot copy a hook's handle once the module is gone that it was for, and capture replaces such modules."""
    for value in own_attributes(module).values():
        for item in value if isinstance(value, (list, tuple)) else [value]:
            if isinstance(item, RemovableHandle):
                item.extra_dict_ref = ()


def bake_weights(model: nn.Module) -> None:
    """Replace parametrized and pruned weights by their effective values."""
    for module in list(model.modules()):
        if parametrize.is_parametrized(module):
            # `remove_parametrizations` would edit a class that the caller's model shares with this copy.
            values = {name: getattr(module, name).detach().clone() for name in module.parametrizations}  # type: ignore[union-attr]
            trains = {name: any(x.requires_grad for x in module.parametrizations[name].parameters()) for name in values}  # type: ignore[index, union-attr]
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for name, value in values.items():
                module.register_parameter(name, nn.Parameter(value, trains[name]))
        for hook in list(forward_pre_hooks(module).values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, pruned_tensor_name(hook))
            elif isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(module, hook.name)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(module, hook.name)


def probes(model: nn.Module, example: Call, axes: BatchAxes | None, more: list[Call]) -> list[Case]:
    """Calls like the example that the model accepts: other values, at other batch sizes and at its own."""
    with isolated(seed=0):
        if axes:
            calls = _at_other_batch_sizes(example, axes)
            calls += [_with_small_batch(call, example, axes) for call in more]
        else:  # A batch may also be a list of tensors.
            doubled = tuple(value * 2 if isinstance(value, list) else value for value in example.args)
            calls = [Call(doubled, example.kwargs).perturbed(), example.perturbed(-1.0), *more]
    cases = []
    for call in calls:
        with unless_out_of_memory():
            cases.append(Case(call, call.dry_run(model)))
    return cases


def _at_other_batch_sizes(example: Call, axes: BatchAxes) -> list[Call]:
    own_size = example.batch_size(axes)
    calls = [example.resized(axes, size).perturbed() for size in _PROBED_BATCH_SIZES if size != own_size]
    calls.append(example.resized(axes, min(own_size, 2)).perturbed(-1.0))
    leading = leading_axes(example)
    if leading != axes and 0 in leading:  # The batch comes second, so the first axis is time.
        calls.append(example.resized(leading, example.batch_size(leading) + 1).perturbed())
    return calls


def _with_small_batch(call: Call, example: Call, axes: BatchAxes) -> Call:
    """The example's batch axes hold only for a call of the same structure."""
    if describe(call) == describe(example) and call.batch_size(axes) > _MAX_BATCH_SIZE:
        return call.resized(axes, _MAX_BATCH_SIZE)
    return call


def stateful_modules(root: nn.Module, call: Call) -> list[str]:
    """The paths of the modules whose attributes a second call changes again. A cache does not count as state."""

    def snapshot() -> dict[str, list[Any]]:
        return {
            path: [
                leaf.clone() if isinstance(leaf, Tensor) else leaf
                for leaf in leaves([own_attributes(module), dict(module.named_buffers(recurse=False))])
                if isinstance(leaf, (Tensor, *LITERALS)) and not isinstance(leaf, nn.Parameter)
            ]
            for path, module in root.named_modules()
            if not is_scripted(module) and not isinstance(module, torch.fx.GraphModule)
        }

    def changed_by(second: Call) -> list[str] | None:
        """None if the module fails on the second call."""
        with preserved(root.modules()), torch.no_grad():
            call.on(root)
            before = snapshot()
            try:
                second.on(root)
            except Exception:
                return None
            return [path for path, state in snapshot().items() if difference(before.get(path), state, 0)]

    with isolated(seed=0):
        other = call.perturbed()
        changed = changed_by(other)
        if changed is None and not other.is_accepted_by(root):  # The values were at fault, and not the state.
            changed = changed_by(call)
    return [""] if changed is None else changed
