"""A deep copy of a model, also where `copy.deepcopy` would fail or would share too much."""

import copy
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, summary
from fxquant.graph.state import MANY_WEIGHTS, AnyModule, own_attributes
from fxquant.graph.trees import tensors_in
from fxquant.internals.torch import (
    CODE_FIELDS,
    forward_hooks,
    forward_pre_hooks,
    is_scripted,
    lazy_clone,
)


def clone(model: AnyModule) -> AnyModule:
    """A deep copy whose hooks refer to the copy. Attributes that cannot be copied, such as locks, are shared."""
    tensors = (*model.parameters(), *model.buffers())
    memo: dict[int, Any] = {id(x): _copy_on_write(x) for x in tensors if _suits_copy_on_write(x)}
    for module in model.modules():
        if is_scripted(module):
            continue
        # Each module has a dozen empty dicts of hooks, over which `deepcopy` would take half of its time.
        memo |= {id(x): OrderedDict() for x in vars(module).values() if type(x) is OrderedDict and not (x or vars(x))}
        for name, value in own_attributes(module).items():
            if name in CODE_FIELDS:  # A graph has an entry there for each line, and its copy gets new code anyway.
                continue
            for tensor in tensors_in(value):
                if not tensor.is_leaf:  # `deepcopy` refuses a tensor that autograd computed.
                    memo[id(tensor)] = tensor.detach().clone()
            if not _is_copyable(value):
                memo[id(value)] = value
    try:
        with torch.no_grad():  # Otherwise the parameters of a TorchScript module would come back as non-leaves.
            result = copy.deepcopy(model, memo)
    except Exception as error:
        raise ModelError(
            f"the model cannot be copied ({summary(error)}), and fxquant only works on a copy; "
            "remove the attribute that copy.deepcopy refuses"
        ) from error
    for module in result.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants the weights in one buffer, and copying has parted them.
        holders: list[dict[Any, Any]] = [vars(module), forward_hooks(module), forward_pre_hooks(module)]
        for holder in holders:
            for key, value in list(holder.items()):
                if isinstance(value, types.FunctionType) and value.__closure__:
                    holder[key] = _closed_over_copies(value, memo)
    return result


def _suits_copy_on_write(x: Tensor) -> bool:
    """Whether `x` is a large matrix in torch's own memory. Memory that NumPy can write to is not resizable."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided and x.is_leaf
    if not is_plain or x.dim() != 2 or x.numel() < MANY_WEIGHTS or x.is_quantized:
        return False
    storage = x.untyped_storage()
    return storage.resizable() and not storage.is_shared() and storage.nbytes() == x.nbytes


def _copy_on_write(x: Tensor) -> Tensor:
    result = lazy_clone(x.detach())
    if isinstance(x, nn.Parameter):
        return nn.Parameter(result, x.requires_grad)
    return result.requires_grad_(x.requires_grad)


def _is_copyable(value: Any) -> bool:
    if isinstance(value, (Tensor, nn.Module, type, types.FunctionType)) or hasattr(value, "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)  # `deepcopy` asks for this protocol.
    except TypeError:
        return False
    return True


def _closed_over_copies(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """`deepcopy` shares functions, so a closure over the model would go on writing to the original."""
    cells = function.__closure__ or ()
    if not any(id(cell.cell_contents) in copies for cell in cells):
        return function
    closure = tuple(
        types.CellType(copies[id(cell.cell_contents)]) if id(cell.cell_contents) in copies else cell for cell in cells
    )
    result = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
