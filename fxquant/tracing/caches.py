"""Tensors that a module keeps for one input size, as a detector's head keeps its grid.

A trace would take a full cache for constants, under a guard on that size. An empty one is filled within the graph.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.info import info_of
from fxquant.graph.nodes import Leaf
from fxquant.graph.state import isolated, own_attributes, preserved
from fxquant.graph.trees import difference, leaves, map_leaves, map_tensors, tensors_in

Sizes = dict[tuple[nn.Module, str], list[Any]]


def forget_caches(model: nn.Module, example: Call, axes: BatchAxes | None) -> None:
    """Give each attribute that follows the input's size a value that fits no size, if the results stay the same."""
    holders = [module for module in model.modules() if _may_cache(module)]
    stale: dict[tuple[nn.Module, str], Any] = {}
    calls = [example.first(axes, 1) if axes else example]
    for other in _at_other_sizes(calls[0], axes) if holders else ():
        with unless_out_of_memory(), isolated(seed=0), preserved(model.modules()), torch.no_grad():
            first, again, resized = (_sizes_after(call, model, holders) for call in (calls[0], calls[0], other))
            stale |= {key: None for key in first if first[key] == again.get(key) != resized.get(key)}
            calls.append(other)
    stale = {(module, name): vars(module)[name] for module, name in stale if name in vars(module)}
    expected, is_same = [call.dry_run(model) for call in calls if stale], False
    for (module, name), value in stale.items():
        vars(module)[name] = map_leaves(_fitting_no_size, value)
    with unless_out_of_memory():
        is_same = not any(difference(y, call.dry_run(model)) for y, call in zip(expected, calls, strict=False))
    for (module, name), value in () if is_same else stale.items():
        vars(module)[name] = value


def _may_cache(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if isinstance(module, fx.GraphModule):
        return info_of(module).stands_for is not None and bool(tensors_in(_attributes(module)))
    is_stock = type(module).__module__.startswith(("torch.nn.", "fxquant.")) or isinstance(module, Leaf)
    return not is_stock and bool(tensors_in(_attributes(module)) or module._non_persistent_buffers_set)


def _attributes(module: nn.Module) -> dict[str, Any]:
    kinds = (Tensor, int, tuple, list)
    return {name: value for name, value in own_attributes(module).items() if isinstance(value, kinds)}


def _at_other_sizes(call: Call, axes: BatchAxes | None) -> Iterator[Call]:
    """Another batch, pictures twice as large, and sequences twice as long."""
    yield from [call.resized(axes, 2)] if axes else []
    yield map_tensors(lambda x: x.tile(2, 2) if x.dim() > 2 else x.tile(2), call)
    yield map_tensors(lambda x: torch.cat([x, x], 1) if x.dim() > 1 else x, call)


def _sizes_after(call: Call, model: nn.Module, holders: list[nn.Module]) -> Sizes:
    call.on(model)
    return {
        (module, name): [x.shape if isinstance(x, Tensor) else x for x in leaves(value) if isinstance(x, (Tensor, int))]
        for module in holders
        for name, value in _attributes(module).items()
    }


def _fitting_no_size(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return torch.empty([0] * leaf.dim(), dtype=leaf.dtype, device=leaf.device).zero_()
    return -1 if type(leaf) is int else leaf
