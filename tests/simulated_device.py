"""A device called "sim" that computes on the CPU. Like Apple's GPUs it has no float64, and it refuses mixed devices.

Importing this registers the device for the whole process, so tests use it in a process of their own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
DEVICE = torch.device("sim", 0)
aten = torch.ops.aten
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        result = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        result._values_on_cpu = values
        return result

    def tolist(self):
        return self._values_on_cpu.tolist()

    def __repr__(self):
        return f"OnDevice({self._values_on_cpu})"

    def __reduce_ex__(self, _):
        return OnDevice, (self._values_on_cpu,)

    def __deepcopy__(self, memo):
        result = OnDevice(self._values_on_cpu.clone()).requires_grad_(self.requires_grad)
        result._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), result)

    @classmethod
    def __torch_dispatch__(cls, function, _, args=(), kwargs=None):
        return run(function, *args, **(kwargs or {}))


def run(function, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if function not in MAY_MIX and any(x.dim() and not isinstance(x, OnDevice) for x in tensors):
        raise RuntimeError(f"{function} was given tensors on two devices")

    def unwrap(x):
        return torch.device("cpu") if isinstance(x, torch.device) else getattr(x, "_values_on_cpu", x)

    if function is aten.convolution_overrideable.default:
        function = aten.convolution.default
    if function is aten.convolution_backward_overrideable.default:
        function, args = aten.convolution_backward.default, (*args[:3], [args[0].shape[1]], *args[3:])
    result = function(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if kwargs.get("device") == torch.device("cpu") or (function is aten.copy_.default and args[0].is_cpu):
        return result
    result = tree_map(lambda y: OnDevice(y) if isinstance(y, torch.Tensor) else y, result)
    return result if result is None else return_and_correct_aliasing(function, args, kwargs, result)


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    library.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
library.impl("_copy_from", lambda source, destination, *_: run(aten.copy_.default, destination, source), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    library.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
