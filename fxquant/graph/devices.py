"""Devices as models name them, and as ranks can reach them."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxquant.errors import ConfigError, summary
from fxquant.graph.copying import clone
from fxquant.graph.state import AnyModule, own_attributes
from fxquant.graph.train_mode import set_mode
from fxquant.graph.trees import leaves, map_leaves


def names_device(value: Any, device: torch.device) -> bool:
    """Whether `value` is `device`, as an object or as text, with or without its index."""
    return isinstance(value, (torch.device, str)) and str(value) in (device.type, f"{device.type}:{device.index or 0}")


def own_device(name: str) -> torch.device:
    """The device that this process works on. Under `torchrun`, a plain `"cuda"` is the GPU of the local rank.

    A GPU also becomes the current one, or NCCL and each `.cuda()` in a model would still go to the first.
    """
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ConfigError(f"`{name}` is not a device: {summary(error)}") from None
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if count <= (device.index or 0):
        raise ConfigError(f"there is no device `{name}`: torch {torch.__version__} finds {count} CUDA devices")
    if device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % count)
    torch.cuda.set_device(device)
    return device


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on a CUDA device. Any other device counts as full."""
    if device.type != "cuda":
        return 0
    unclaimed, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(unclaimed + torch.cuda.memory_reserved(device), allowed)
    return max(reachable - torch.cuda.memory_allocated(device), 0)


def copy_on_cpu(model: AnyModule) -> AnyModule:
    """A copy in eval mode. Unlike `.cpu()`, this also moves plain attributes that hold a tensor or name the device."""
    devices = {x.device for x in (*model.parameters(), *model.buffers()) if not x.is_cpu}
    result = set_mode(clone(model), False).cpu()
    if not devices:
        return result

    def moved(value: Any) -> Any:
        if any(names_device(value, device) for device in devices):
            return type(value)("cpu")
        return value.cpu() if isinstance(value, Tensor) else value

    for module in result.modules():
        for name, value in own_attributes(module).items():
            if name != "meta" and any(moved(leaf) is not leaf for leaf in leaves(value)):
                vars(module)[name] = map_leaves(moved, value)
    return result


def reduce_over_ranks(tensor: Tensor, op: Any = None) -> None:
    """`all_reduce`, a sum by default, by way of another device if the process group has no backend for the tensor's."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    if tensor.device.type in served:
        device = tensor.device
    elif "cpu" in served:
        device = torch.device("cpu")
    else:
        device = torch.device(served[0])
    carrier = tensor.to(device).contiguous()
    dist.all_reduce(carrier, op or dist.ReduceOp.SUM)
    tensor.copy_(carrier)
