"""The settings of cuDNN and cuBLAS that fxquant's work needs. They belong to the process, and so are put back."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import fx, nn

_RECURRENT_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def without_tf32() -> Iterator[None]:
    """Inside, CUDA computes float32 with all its bits. TF32 keeps ten, which moves values to other codes.

    torch has an older and a newer set of switches, and reading an older one raises while the two disagree. So both
    are set. The older ones go back first, since they also write to the newer.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    if all(switch.fp32_precision != "tf32" for switch in newer):
        yield
        return
    with ExitStack() as stack:
        for switch in (*newer, backends.mkldnn.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield


def differentiable_in_eval_mode(model: nn.Module) -> AbstractContextManager[None]:
    """cuDNN has no backward pass for an RNN that ran in eval mode, so it is off inside if `model` has an RNN."""
    if torch.is_grad_enabled() and any(map(_is_recurrent, model.modules())):
        return _without_cudnn()
    return nullcontext()


def _is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, fx.GraphModule):
        return any(module.graph.find_nodes(op="call_function", target=each) for each in _RECURRENT_FUNCTIONS)
    return isinstance(module, nn.RNNBase)
