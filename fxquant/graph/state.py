"""Running a model while leaving no trace on it or on the process."""

import copy
import os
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

from fxquant.errors import ModelError
from fxquant.graph.branches import as_if_statement, conditions_as
from fxquant.graph.cuda_settings import without_tf32
from fxquant.graph.nodes import Observer
from fxquant.integrations.ultralytics.wrapper import without_wrapper
from fxquant.internals.patching import holding
from fxquant.internals.torch import (
    child_dict,
    forward_hooks,
    forward_pre_hooks,
    is_scripted,
    module_inside_compiled,
    mps_generator,
)

AnyModule = TypeVar("AnyModule", bound=nn.Module)
LIFTED_FROM = "_fxquant_lifted_from"
"""On a BatchNorm that stands for function calls: the path of the module that made those calls."""

ORIGIN = "_fxquant_origin"
"""The attribute of a module that came from the model, which holds its `Origin`."""
ONE_AT_A_TIME = threading.RLock()
"""A thread holds this lock while it changes what belongs to the process, such as a seed or a patch of torch."""
WHY_NOT_ONNX = (
    "an ONNX file is not taken as a model: fxquant runs and differentiates the model in torch, and ONNX is only what "
    "it writes. Give the torch model that the file was made from, or a .pt2 from torch.export.save"
)
CACHE = "_fxquant_cache"
"""The attribute in which a module keeps results between calls. It is no part of the module's state."""
_MODULE_FIELDS = frozenset(vars(nn.Module())) | {CACHE}
MANY_WEIGHTS = 1 << 16
"""From this many weights on, saving a copy of a tensor is worth some bookkeeping."""
ROUNDED: ContextVar[dict[nn.Module, dict[Any, Any]] | None] = ContextVar("rounded", default=None)
"""Inside `rounding_once`, what each layer has rounded. Each thread has its own, since threads share the layers."""
_IS_ISOLATED: ContextVar[bool] = ContextVar("is_isolated", default=False)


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
    """Put every global random generator back afterwards, and set aside the caller's inference mode, autocast and TF32.

    Those generators, and what capture and export patch, belong to the process. So one thread is inside at a time.
    """
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        generators.append(mps_generator())
    with ONE_AT_A_TIME, ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.cuda.is_initialized():
            stack.enter_context(without_tf32())
        stack.callback(_IS_ISOLATED.reset, _IS_ISOLATED.set(True))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        if seed is not None:
            seed %= 2**32  # NumPy takes no other seeds.
            random.seed(seed)
            np.random.seed(seed)
            for generator in generators:
                generator.manual_seed(seed)
        with torch.inference_mode(False), conditions_as(as_if_statement):
            yield


def is_isolated() -> bool:
    """Whether this thread is inside `isolated`, as it is during each of fxquant's own jobs."""
    return _IS_ISOLATED.get()


@contextmanager
def preserved(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put the modules' own attributes and buffers back afterwards, and what the objects of their hooks hold."""
    modules = list(modules)
    containers = _containers_of(modules)
    contents = [copy.copy(container) if container else () for container in containers]  # Most are empty dicts of hooks.
    tensors = _writable_tensors_of(modules)
    values = [tensor.detach().clone() for tensor in tensors]
    script_modes = [(module, module.training) for module in modules if is_scripted(module)]
    try:
        yield
    finally:
        for module, training in script_modes:  # TorchScript keeps the flag outside the Python object.
            module.training = training
        for container, content in zip(containers, contents, strict=True):
            if container or content:
                _refill(container, content)
        for tensor, value in zip(tensors, values, strict=True):
            if not torch.equal(tensor, value):
                tensor.data = value


def _containers_of(modules: list[nn.Module]) -> list[Any]:
    """The `vars` of the modules and of their hooks' objects, and each list or dict that lies directly in those."""
    hooks = [hook for module in modules for hook in _hooks_of(module)]
    hook_objects = [getattr(hook, "__self__", hook) for hook in hooks if not isinstance(hook, types.FunctionType)]
    namespaces = [vars(item) for item in (*modules, *hook_objects) if type(getattr(item, "__dict__", None)) is dict]
    inner = [value for namespace in namespaces for value in namespace.values() if isinstance(value, (list, dict))]
    return [*namespaces, *inner]


def _hooks_of(module: nn.Module) -> list[Any]:
    hooks = [*forward_pre_hooks(module).values(), *forward_hooks(module).values()]
    if isinstance(module, Observer):
        hooks.append(module.watch[0])
    return hooks


def _writable_tensors_of(modules: list[nn.Module]) -> list[Tensor]:
    """The buffers, and the tensors in plain attributes, that a call may write to."""
    writers = [module for module in modules if not _never_writes_buffers(module)]
    held = [value for module in writers for value in (*module.buffers(recurse=False), *vars(module).values())]
    return [value for value in held if isinstance(value, Tensor)]


def _never_writes_buffers(module: nn.Module) -> bool:
    return vars(module).get("never_writes_buffers", getattr(type(module), "never_writes_buffers", False))


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(content)
    else:
        container.update(content)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Inside, no parameter wants a gradient."""
    with ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


@contextmanager
def rounding_once(model: nn.Module) -> Iterator[None]:
    """Inside, a layer rounds its weights once, and not on every call. So no weight may change there."""
    with holding(ROUNDED, {module: {} for module in model.modules()} | (ROUNDED.get() or {})):
        yield


def is_onnx(model: Any) -> bool:
    """Whether `model` is the path of an ONNX file, or such a file as `onnx` or ONNX Runtime has loaded it."""
    if isinstance(model, (str, os.PathLike)):
        return str(model).lower().endswith(".onnx")
    return type(model).__name__ in ("ModelProto", "InferenceSession", "ONNXProgram")


def require_module(model: Any) -> None:
    model = without_wrapper(model)
    if isinstance(model, torch.export.ExportedProgram):  # Capture makes a module of it.
        return
    if is_onnx(model):
        raise ModelError(WHY_NOT_ONNX)
    if isinstance(model, (str, os.PathLike)) and str(model).endswith(".pt2"):
        raise ModelError(f"the model must be a torch.nn.Module or a program; pass torch.export.load({str(model)!r})")
    if not isinstance(model, nn.Module):
        raise ModelError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if is_scripted(model):
        raise ModelError("the model is TorchScript, which cannot be traced; pass the module that it was made from")
    if getattr(model.forward, "__func__", None) is nn.Module.forward:
        children = list(child_dict(model))
        hint = f", such as its `{children[0]}`" if children else ""
        raise ModelError(f"this {type(model).__name__} has no `forward`; pass the module that computes{hint}")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any wrappers of DDP, DataParallel, torch.compile and Ultralytics."""
    model = without_wrapper(model)
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap(model.module)
    inner = module_inside_compiled(model) if isinstance(model, nn.Module) else None
    return model if inner is None else unwrap(inner)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides the fields that every module has."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
