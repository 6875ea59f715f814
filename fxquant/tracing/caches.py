"""Tensors that a module keeps for one input size, as a detector's head keeps its grid.

A trace would take a full cache for constants, under a guard on that size. An empty one is filled within the graph.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.errors import unless_out_of_memory
from fxquant.graph.calls import BatchAxes, Call
from fxquant.graph.comparing import difference
from fxquant.graph.info import info_of
from fxquant.graph.nodes import Leaf
from fxquant.graph.state import isolated, own_attributes, preserved
from fxquant.graph.trees import leaves, map_leaves, map_tensors, tensors_in
from fxquant.internals.torch import is_scripted, non_persistent_names

Attribute = tuple[nn.Module, str]


def forget_caches(model: nn.Module, example: Call, axes: BatchAxes | None) -> None:
    """Give each attribute that follows the input's size a value that fits no size, if the results stay the same."""
    holders = [module for module in model.modules() if _may_cache(module)]
    if not holders:
        return
    found, calls = _find_caches(model, holders, example.first(axes, 1) if axes else example, axes)
    caches = {(module, name): vars(module)[name] for module, name in found if name in vars(module)}
    if not caches:
        return
    expected = [call.dry_run(model) for call in calls]
    for (module, name), value in caches.items():
        vars(module)[name] = map_leaves(_fitting_no_size, value)
    with unless_out_of_memory():
        if not any(difference(result, call.dry_run(model)) for result, call in zip(expected, calls, strict=True)):
            return
    for (module, name), value in caches.items():
        vars(module)[name] = value


def _find_caches(
    model: nn.Module, holders: list[nn.Module], call: Call, axes: BatchAxes | None
) -> tuple[list[Attribute], list[Call]]:
    """The attributes that change with the input's size, and the calls at other sizes that the model took."""
    found: list[Attribute] = []
    accepted = [call]
    with unless_out_of_memory(), isolated(seed=0), preserved(model.modules()), torch.no_grad():
        first = _sizes_after(call, model, holders)
        second = _sizes_after(call, model, holders)  # A counter changes on every call, but a cache does not.
        steady = [attribute for attribute in first if first[attribute] == second.get(attribute)]
        for other in _at_other_sizes(call, axes):
            with unless_out_of_memory(), isolated(), preserved(model.modules()):
                resized = _sizes_after(other, model, holders)
                found += [attribute for attribute in steady if resized.get(attribute) != first[attribute]]
                accepted.append(other)
    return found, accepted


def _may_cache(module: nn.Module) -> bool:
    if is_scripted(module):
        return False
    if isinstance(module, fx.GraphModule):
        return info_of(module).stands_for is not None and bool(tensors_in(_attributes(module)))
    is_stock = type(module).__module__.startswith(("torch.nn.", "fxquant.")) or isinstance(module, Leaf)
    return not is_stock and bool(tensors_in(_attributes(module)) or non_persistent_names(module))


def _attributes(module: nn.Module) -> dict[str, Any]:
    kinds = (Tensor, int, tuple, list)
    return {name: value for name, value in own_attributes(module).items() if isinstance(value, kinds)}


def _at_other_sizes(call: Call, axes: BatchAxes | None) -> Iterator[Call]:
    """Another batch, pictures twice as large, and sequences twice as long."""
    if axes:
        yield call.resized(axes, 2)
    yield map_tensors(lambda x: x.tile(2, 2) if x.dim() > 2 else x.tile(2), call)
    yield map_tensors(lambda x: torch.cat([x, x], 1) if x.dim() > 1 else x, call)


def _sizes_after(call: Call, model: nn.Module, holders: list[nn.Module]) -> dict[Attribute, list[Any]]:
    """The shapes and the integers that each attribute holds after the call."""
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
