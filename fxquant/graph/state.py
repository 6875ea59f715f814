"""Copying and running a model while leaving no trace on it or on the process."""

import copy
import random
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.errors import ModelError, summary
from fxquant.graph.branches import as_if_statement, conditions_as
from fxquant.graph.nodes import Observer
from fxquant.graph.trees import tensors_in

AnyModule = TypeVar("AnyModule", bound=nn.Module)
ORIGIN = "_fxquant_origin"
"""The attribute of a module that came from the model, which holds its `Origin`."""
ONE_AT_A_TIME = threading.RLock()
_MODULE_FIELDS = frozenset(vars(nn.Module()))
MANY_WEIGHTS = 1 << 16
ROUNDED: ContextVar[dict[nn.Module, dict[Any, Any]] | None] = ContextVar("rounded", default=None)
"""Inside `rounding_once`, what each layer has rounded. It belongs to one thread, since others share the layers."""


class Origin:
    """Where a module stood in the model, the shapes of its own matrices and filters, and its class."""

    class_name = ""

    def __init__(self, path: str, weight_shapes: list[list[int]], class_name: str = "") -> None:
        self.path, self.weight_shapes, self.class_name = path, weight_shapes, class_name

    @staticmethod
    def of(path: str, module: nn.Module) -> "Origin":
        shapes = [list(x.shape) for x in module.parameters(recurse=False) if x.dim() > 1]
        return Origin(path, shapes, f"{type(module).__module__}.{type(module).__name__}")


@contextmanager
def isolated(seed: int | None = None) -> Iterator[None]:
    """Put every global random generator back afterwards, and set aside the caller's inference mode and autocast.

    Those generators, and what capture and export patch, belong to the process. So one thread is inside at a time.
    """
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    generators += [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []
    with ONE_AT_A_TIME, ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        if seed is not None:
            for set_seed in (random.seed, np.random.seed, *(generator.manual_seed for generator in generators)):
                set_seed(seed % 2**32)
        with torch.inference_mode(False), conditions_as(as_if_statement):
            yield


@contextmanager
def in_full_precision() -> Iterator[None]:
    """cuDNN computes float32 in TF32 by default, which parts equal graphs by more than a check may allow.

    It is turned off as a whole, since torch's two sets of TF32 switches raise errors once both have been touched.
    """
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def preserved(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put the modules' own attributes and buffers back afterwards, and what the objects of their hooks hold."""
    modules = list(modules)
    hooks = [hook for module in modules for hook in _hooks_of(module)]
    holders = [getattr(hook, "__self__", hook) for hook in hooks if not isinstance(hook, types.FunctionType)]
    changeable = [module for module in modules if not getattr(type(module), "never_writes_buffers", False)]
    containers: list[Any] = [vars(item) for item in (*modules, *holders) if type(getattr(item, "__dict__", 0)) is dict]
    containers += [value for fields in containers for value in fields.values() if isinstance(value, (list, dict))]
    contents = [copy.copy(container) if container else () for container in containers]  # most hold no hooks
    states = [value for module in changeable for value in (*module.buffers(recurse=False), *vars(module).values())]
    values = [(state, state.detach().clone()) for state in states if isinstance(state, Tensor)]
    scripted = [(module, module.training) for module in modules if isinstance(module, torch.jit.ScriptModule)]
    try:
        yield
    finally:
        for module, training in scripted:  # TorchScript keeps the flag outside the Python object
            module.training = training
        for container, content in zip(containers, contents, strict=True):
            if container or content:
                container.clear()
                container.extend(content) if isinstance(container, list) else container.update(content)
        for state, value in values:
            if not torch.equal(state, value):
                state.data = value


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """No parameter wants a gradient."""
    with ExitStack() as stack:
        for parameter in (each for each in model.parameters() if each.requires_grad):
            stack.callback(parameter.requires_grad_, True)
            parameter.requires_grad_(False)
        yield


@contextmanager
def rounding_once(model: nn.Module) -> Iterator[None]:
    """For many calls between which no weight changes. A layer otherwise rounds its weights on every call."""
    token = ROUNDED.set({module: {} for module in model.modules()} | (ROUNDED.get() or {}))
    try:
        yield
    finally:
        ROUNDED.reset(token)


def _hooks_of(module: nn.Module) -> list[Any]:
    watching = module.watch[:1] if isinstance(module, Observer) else ()
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *watching]


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise ModelError("the model is TorchScript, which cannot be traced; pass the module that it was made from")
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        inner = "".join(f", such as its `{name}`" for name in list(model._modules)[:1])
        raise ModelError(f"this {type(model).__name__} has no `forward`; pass the module that computes{inner}")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP, DataParallel and torch.compile wrappers."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap(model.module)
    return unwrap(model._modules["_orig_mod"] or model) if "_orig_mod" in model._modules else model


def clone(model: AnyModule) -> AnyModule:
    """A deep copy whose hooks refer to the copy. Attributes that cannot be copied, such as locks, are shared."""
    memo: dict[int, Any] = {id(x): _on_write(x) for x in (*model.parameters(), *model.buffers()) if _can_wait(x)}
    for module in model.modules():
        for name, value in vars(module).items():
            if name in _MODULE_FIELDS or isinstance(module, torch.jit.ScriptModule):
                continue
            computed = [tensor for tensor in tensors_in(value) if not tensor.is_leaf]
            memo.update({id(tensor): tensor.detach().clone() for tensor in computed})
            if not _is_copyable(value):
                memo[id(value)] = value
    try:
        with torch.no_grad():  # or the parameters of a TorchScript module would come back as non-leaves
            result = copy.deepcopy(model, memo)
    except Exception as error:
        raise ModelError(f"the model cannot be copied ({summary(error)}), and fxquant only works on a copy") from error
    for module in result.modules():
        holders: list[dict[Any, Any]] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for holder in holders:
            for key, value in list(holder.items()):
                if isinstance(value, types.FunctionType) and value.__closure__:
                    holder[key] = _rebound(value, memo)
    return result


def _can_wait(x: Tensor) -> bool:
    """A large matrix in torch's own memory. One that NumPy or another process can write to is not resizable."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided and x.is_leaf
    if not is_plain or x.dim() != 2 or x.numel() < MANY_WEIGHTS or x.is_quantized:
        return False
    storage = x.untyped_storage()
    return storage.resizable() and not storage.is_shared() and storage.nbytes() == x.nbytes


def _on_write(x: Tensor) -> Tensor:
    """A copy that takes no memory until either side is written to."""
    twin = torch._lazy_clone(x.detach())
    return nn.Parameter(twin, x.requires_grad) if isinstance(x, nn.Parameter) else twin.requires_grad_(x.requires_grad)


def _is_copyable(value: Any) -> bool:
    if not isinstance(value, (Tensor, nn.Module, type, types.FunctionType)) and not hasattr(value, "__deepcopy__"):
        try:
            value.__reduce_ex__(4)
        except TypeError:
            return False
    return True


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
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


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides the fields that every module has."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
